"""Timing one contender on one workload, and checking all that it returns."""

import importlib
import os
import statistics
import time

import numpy as np

from benchmarks import processes
from benchmarks.wire.workloads import LARGE, Expected

_REPEATS, _SECONDS = 5, 1


def _transfer_rate(contender, upward):
    rates = []
    for fill in range(1, _REPEATS + 1):
        array = np.full(LARGE, fill, np.float32) if upward else contender.make_large(fill)
        began = time.perf_counter()
        found = contender.upload(array) if upward else contender.download()
        rates.append(4 * LARGE / 1e9 / (time.perf_counter() - began))
        assert found.size == (1 if upward else LARGE) and np.all(found == fill)
        del array, found
        if len(rates) >= 3 and max(rates) < 0.25:  # each takes over a second
            break
    return statistics.median(rates)


def _memory(contender):
    """How much the server grows, in tensors, while one goes up and comes down."""
    contender.call(10)
    before = processes.resident(contender.server)
    contender.upload(np.ones(LARGE, np.float32))
    assert np.all(contender.download() == 1)
    return (processes.resident(contender.server, peak=True) - before) / (4 * LARGE)


def _rate(contender, workload):
    run, results = getattr(contender, workload), []

    def timed(n):
        began = time.perf_counter()
        results.append((n, run(n)))
        return n / (time.perf_counter() - began)

    timed(10)
    n = max(int(timed(50) * _SECONDS), 20)
    rates = [timed(n) for _ in range(_REPEATS)]
    expected = getattr(Expected(), workload)  # only now, so that its threads disturb nothing
    for n, found in results:
        tolerance = 0.02 if workload in ("train", "tape") else 0  # rounding adds up over training
        np.testing.assert_allclose(found, expected(n), rtol=tolerance)
    return statistics.median(rates)


def measure(stack, name, workload):
    """The figure, by name; none if this contender cannot do the workload."""
    kind = importlib.import_module(f"benchmarks.wire.on_{name}").Contender
    if workload in kind.lacks:
        return {}
    method = "train" if workload in ("distant", "loaded") else workload
    contender = kind(stack, method, 0.02 if workload == "distant" else 0)
    for _ in os.sched_getaffinity(0) if workload == "loaded" else ():
        processes.start(stack, processes.spin)
    if workload in ("upload", "download"):
        return {workload: _transfer_rate(contender, workload == "upload")}
    if workload == "memory":
        return {workload: _memory(contender)}
    rate = _rate(contender, method)
    return {workload: 1e6 / rate if workload == "call" else rate}
