"""Is cost linear in length? Each workload runs at 10,000 and at 100,000, in fresh processes.

Run it with `make bench-scaling`, on Linux. It rewrites the table in the docs.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tapewire as tw
from benchmarks import processes, report

START = np.array([0.5, 1.0])
_LENGTHS, _ROUNDS = (10_000, 100_000), 3


def step(x):
    """Eight nodes, counting the two constants and their broadcasts."""
    return np.sin(x) * 0.999 + x * 0.002


def repeated(x, steps):
    for _ in [None] * steps:  # a loop over a list is unrolled
        x = step(x)
    return x


def resident_peak():
    """The peak resident bytes of this process and of its embedded server."""
    return sum(processes.resident(pid, peak=True) for pid in ("self", *processes.children()))


def gradient_of_a_while_loop(steps):
    """Memory is the server's `peak_bytes`."""

    def total(x, count):
        _, x = tw.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1])), (0, x))
        return x.sum()

    with tw.connect() as session:
        run = tw.function(tw.value_and_grad(total))
        tw.wait(run(START, np.array(100)))  # enough for the loop to be compiled
        began = time.perf_counter()
        value, _ = tw.numpy(run(START, np.array(steps)))
        seconds = time.perf_counter() - began
        np.testing.assert_allclose(value, repeated(START, steps).sum())
        return seconds, session.stats()["peak_bytes"]


def first_call_of_an_unrolled_loop(nodes):
    """It is traced, registered, compiled and run. Memory is how much both processes grow."""
    with tw.connect():
        tw.wait(tw.asarray(START) + 1)
        before, began = resident_peak(), time.perf_counter()
        found = tw.function(repeated)(START, nodes // 8).numpy()
        seconds = time.perf_counter() - began
        np.testing.assert_allclose(found, repeated(START, nodes // 8))
        return seconds, resident_peak() - before


def _rows(workload, label, memory):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rounds = [[*pool.map(workload, _LENGTHS)] for _ in range(_ROUNDS)]
    seconds, sizes = np.median(rounds, axis=0).T
    return [
        [first, measure, *map(report.number, figures), f"{figures[1] / figures[0]:.1f}"]
        for first, measure, figures in ((label, "Time, s", seconds), ("", memory, sizes / 1e6))
    ]


def main():
    rows = [["Workload", "Measure", *(f"{x:,}" for x in _LENGTHS), "Ratio"]]
    rows += _rows(
        gradient_of_a_while_loop,
        "Value and gradient of a `while_loop`, by steps",
        "The server's `peak_bytes`, MB",
    )
    rows += _rows(
        first_call_of_an_unrolled_loop,
        "First call of an unrolled loop, by nodes",
        "Growth of both processes, MB",
    )
    report.publish("length", rows)


if __name__ == "__main__":
    main()
