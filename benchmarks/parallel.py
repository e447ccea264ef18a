"""What a second device gains, and what a call through Ray costs: `make bench-parallel`.

It rewrites the two tables in the docs.
"""

import os
import statistics
import time
from pathlib import Path

import numpy as np

import tapewire as tw
from benchmarks import report
from benchmarks.wire import workloads as w
from tests.support import cluster, servers

_BATCH, _ROUNDS = 4096, 3
_BARE = """
import statistics, time, numpy as np, ray
ray.init({address!r}, logging_level="error")

@ray.remote(num_cpus=0.5)
class Adder:
    def add(self, x):
        return x + 1

actor, x = Adder.remote(), np.zeros(4)

def timed(run):
    began = time.perf_counter()
    assert all(y[0] == 1 for y in run())
    return (time.perf_counter() - began) / 500

waiting = lambda: [ray.get(actor.add.remote(x)) for _ in range(500)]
pipelined = lambda: ray.get([actor.add.remote(x) for _ in range(500)])
print(*(statistics.median(timed(run) for _ in range({rounds})) for run in (waiting, pipelined)))
"""


def _trainer(names):
    """A function that takes some steps on a batch that is already there, and gives the loss."""
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((_BATCH, 784), np.float32), rng.integers(10, size=_BATCH)
    with tw.ParallelDevice(names) as device:
        weights = [tw.Variable(x) for x in w.WEIGHTS]
        x, labels = (device.pack(np.array_split(part, len(device))) for part in batch)

    def loss(weights):
        z = w.logits(weights, x)
        z = z - z.max(axis=1, keepdims=True)
        return np.mean(np.log(np.exp(z).sum(axis=1)) - z[np.arange(z.shape[0]), labels])

    @tw.function
    def step():
        value, slopes = tw.all_reduce(tw.value_and_grad(loss)(weights), "mean")
        for weight, slope in zip(weights, slopes, strict=True):
            weight.assign_sub(w.RATE * slope)
        return value

    return lambda steps: float(device.unpack([step() for _ in range(steps)][-1])[0])


def _seconds(run, count):
    began = time.perf_counter()
    return run(count), (time.perf_counter() - began) / count


def speed_up(label):
    runs, times = [_trainer(["cpu:0"]), _trainer(["cpu:0", "cpu:1"])], []
    for _ in range(1 + _ROUNDS):  # they take turns, and the first round compiles
        losses, seconds = zip(*(_seconds(run, 5) for run in runs), strict=True)
        np.testing.assert_allclose(*losses, rtol=1e-4)
        times.append(seconds)
    one, two = np.median(times[1:], axis=0)
    return [label, report.number(1e3 * one), report.number(1e3 * two), f"{one / two:.2f}"]


def _cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def call_costs(front):
    add, start = tw.function(lambda x: x + 1), tw.asarray(np.zeros(4))

    def waiting(count):
        return [add(start).numpy() for _ in range(count)][-1]

    def pipelined(count):
        x = start
        for _ in range(count):
            x = add(x)
        return x.numpy() / count

    code = _BARE.format(address=front.cluster.address, rounds=_ROUNDS)
    bare = map(
        float, servers.run_python(code, 300, "ignore", **front.cluster.environment).stdout.split()
    )
    runs = {"Read back each time": waiting, "Pipelined": pipelined}
    for (label, run), theirs in zip(runs.items(), bare, strict=True):
        before = _cpu_seconds(front)
        results, seconds = zip(*(_seconds(run, 500) for _ in range(_ROUNDS)), strict=True)
        ours, busy = statistics.median(seconds), (_cpu_seconds(front) - before) / (500 * _ROUNDS)
        np.testing.assert_array_equal(results, 1)
        times = [report.number(1e6 * x) for x in (ours, theirs, busy)]
        yield [label, *times[:2], f"{ours / theirs:.1f}", times[2]]


def main():
    steps = [["Devices", "One, ms a step", "Two", "Speed-up"]]
    calls = [["A small call through Ray", "Tapewire, µs", "A bare actor call", "Ratio"]]
    calls[0].append("The front's CPU, µs")
    local = servers.in_process("--devices", "cpu:0,cpu:1", OMP_NUM_THREADS="1")
    with local as server, tw.connect(server.url):
        steps.append(speed_up("Local"))
    with cluster.served() as front, tw.connect(front.url):
        steps.append(speed_up("Ray nodes"))
        calls += call_costs(front)
    report.publish("parallel", steps)
    report.publish("ray", calls)


if __name__ == "__main__":
    main()
