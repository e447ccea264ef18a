"""Measure Tapewire and its peers on the CPU. A full run rewrites those tables and their chart."""

import argparse
import itertools
import os
import platform
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import goals, processes, report, runner

_LIBRARIES = ("numpy", "jax", "torch", "tensorflow-cpu")


def _run(suite, contender, workload, caches):
    if workload in goals.TAPEWIRE_ALONE and contender != "tapewire":
        return {}
    if contender == "tensorflow" and not processes.isolating():
        print("TensorFlow is left out: it needs a network namespace, and unshare was refused")
        return {}
    try:
        return runner.run(suite, contender, workload, environment=runner.environment(caches))
    except runner.Failed as error:
        sys.exit(str(error))


def _round(suite, workloads, losses, norms):
    """Each contender's figures. They take turns, so that a slow spell is shared between them.

    `losses` and `norms` collect those of every round, which must all agree with the first.
    """
    figures = {name: {} for name in goals.CONTENDERS[suite]}
    with tempfile.TemporaryDirectory() as caches:
        for workload, name in itertools.product(workloads, figures):
            own = str(Path(caches, workload.partition("-")[0]))  # so `gpt2-cold` finds it empty
            found = _run(suite, name, workload, own)
            if "losses" in found:
                losses.append(mine := found.pop("losses"))
                np.testing.assert_allclose(mine, losses[0][: len(mine)], rtol=1e-4)
            if "norms" in found:  # rounding flips a few ReLUs, so gradients agree less closely
                norms.append(found.pop("norms"))
                np.testing.assert_allclose(norms[-1], norms[0], rtol=1e-2)
            figures[name] |= found
            for figure, value in found.items():
                print(f"{suite} {figure}: {name} {value:.4g}", flush=True)
    return figures


def _machine(rounds):
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    vectors = " (AVX-512)" if "avx512f" in processor else " (AVX2)" if "avx2" in processor else ""
    versions = ", ".join(f"{x} {metadata.version(x).partition('+')[0]}" for x in _LIBRARIES)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
        f"{vectors}, with `cpu:0` as the device. Rounds: {rounds}.\n"
        f"Python {platform.python_version()}, {versions}."
    )


def main():
    known = {suite: goals.workloads(suite) for suite in ("wire", "device")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="such as wire, wire:call or device:softmax")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    names = [*known, *(f"{suite}:{x}" for suite in known for x in known[suite])]
    if given.rounds < 1 or not set(given.only) <= set(names):
        parser.error(f"give at least one round, and names from: {' '.join(names)}")
    only, results = set(given.only or known), {}
    for suite, workloads in known.items():
        chosen = [x for x in workloads if only & {suite, f"{suite}:{x}"}]
        if any(x.startswith("gpt2") for x in chosen):  # the runs themselves have no network
            from examples import gpt2

            gpt2.load()
        if chosen:
            losses, norms = [], []
            results[suite] = [_round(suite, chosen, losses, norms) for _ in range(given.rounds)]
    tables = {suite: report.table(suite, rounds) for suite, rounds in results.items()}
    print("", *tables.values(), sep="\n\n")
    for suite, rounds in results.items():
        print("", *report.shortfalls(suite, rounds), sep="\n")
    if not given.only:
        for section, text in {"machine": _machine(given.rounds), **tables}.items():
            report.fill(runner.PAGE, section, text)
        report.chart(results, runner.PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
