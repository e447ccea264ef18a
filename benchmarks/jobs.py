"""A job's small steps, against the same steps called from a client: `make bench-jobs`.

It rewrites the table in the docs.
"""

import statistics
import time

import numpy as np

import tapewire as tw
from benchmarks import report
from tests.support import servers

_ROUNDS = 3


def regression():
    """Least squares with 16 weights, on 32 fixed rows"""
    x = np.random.default_rng(0).standard_normal((32, 16), np.float32)
    x, y, w = tw.asarray(x), tw.asarray(x.sum(axis=1)), tw.Variable(np.zeros(16, np.float32))

    def step():
        loss, slope = tw.value_and_grad(lambda w: np.mean((x @ w - y) ** 2))(w)
        w.assign_sub(1e-4 * slope)
        return loss

    return step, [w], 10_000


def classifier():
    """A 16-32-4 MLP with momentum, on 32 rows drawn from 1,000"""
    host = np.random.default_rng(0)
    x = host.standard_normal((1000, 16), np.float32)
    x, labels, rng = tw.asarray(x), tw.asarray(x[:, :4].argmax(axis=1)), tw.random.Generator(0)
    shapes = (16, 32), (32,), (32, 4), (4,)
    weights = [tw.Variable(0.1 * host.standard_normal(shape, np.float32)) for shape in shapes]
    velocities = [tw.Variable(np.zeros(shape, np.float32)) for shape in shapes]

    def cross_entropy(p, rows):
        z = np.tanh(x[rows] @ p[0] + p[1]) @ p[2] + p[3]
        z = z - z.max(axis=1, keepdims=True)
        return np.mean(np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(rows)), labels[rows]])

    def step():
        loss, slopes = tw.value_and_grad(cross_entropy)(weights, rng.integers(len(x), size=32))
        for weight, velocity, slope in zip(weights, velocities, slopes, strict=True):
            weight.assign_sub(0.01 * velocity.assign(0.9 * velocity + slope))
        return loss

    return step, [*weights, *velocities, rng.state], 2_000


def _from_a_client(step, steps):
    began = time.perf_counter()
    losses = [step() for _ in range(steps)]
    tw.wait(losses[-1])
    return time.perf_counter() - began, np.array(tw.numpy(losses))


def _as_a_job(step, steps):
    began = time.perf_counter()
    (job := tw.submit("benchmark", step, steps=steps)).wait()
    seconds, losses = time.perf_counter() - began, job.metrics()["value"]
    job.delete()
    return seconds, losses


def _row(workload):
    step, variables, steps = workload()
    step, start = tw.function(step), tw.numpy(variables)
    rates = {_from_a_client: [], _as_a_job: []}
    for count in [10] + [steps] * _ROUNDS:  # the first round compiles
        results = []
        for way, found in rates.items():
            tw.wait([x.assign(value) * 1 for x, value in zip(variables, start, strict=True)])
            seconds, losses = way(step, count)
            found.append(count / seconds)
            results.append([x.tobytes() for x in (losses, *tw.numpy(variables))])
        assert results[0] == results[1], "the job's bits are not the client's"
    client, job = (statistics.median(x[1:]) for x in rates.values())
    rates = map(report.number, (client, job))
    return [workload.__doc__, f"{steps:,}", *rates, f"{job / client:.2f}"]


def main():
    rows = [["Step", "Steps", "From a client, steps/s", "As a job", "Lead"]]
    with servers.in_process() as server, tw.connect(server.url):
        rows += map(_row, (regression, classifier))
    report.publish("jobs", rows)


if __name__ == "__main__":
    main()
