"""Measure Tapewire and its peers on a card. A full run rewrites the card's tables in docs/."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import goals, report, runner
from benchmarks.card import nvidia_smi, oracle, workloads

_OWN_ENVIRONMENT = ("tapewire", "cupy")
_EXPECTED = "expected.npz"


def _sample(contender, workload, given, card, folder):
    """One contender's figures. The caches in `folder` are not used where a first result counts."""
    python = sys.executable if contender in _OWN_ENVIRONMENT else given.peers
    size_name = "small" if given.small else "full"
    with tempfile.TemporaryDirectory() as empty:
        environment = runner.environment(empty if workload == "gpt2" else folder, card)
        if workload in workloads.ROUNDED:
            del environment["NVIDIA_TF32_OVERRIDE"]
        arguments = "card", contender, workload, size_name, str(Path(folder, _EXPECTED))
        return runner.run(*arguments, environment=environment, python=python)


def _measure(workload, given, card, folder):
    """The median of each figure by contender, and who failed. The others go on without them."""
    samples = {x: defaultdict(list) for x in goals.CONTENDERS["card"] if goals.runs(x, workload)}
    size = workloads.SMALL if given.small else workloads.FULL
    failed, first_losses = [], None
    np.savez(Path(folder, _EXPECTED), *oracle.expected(workload, size))
    for contender in [*samples] * given.rounds:
        if contender in failed:
            continue
        try:
            found = _sample(contender, workload, given, card, folder)
            if losses := found.pop("losses", None):
                first_losses = first_losses or losses
                if not np.allclose(losses, first_losses, rtol=workloads.loss_tolerance(workload)):
                    raise runner.Failed(f"{contender}'s losses {losses} are not {first_losses}")
        except runner.Failed as error:
            print(error, file=sys.stderr, flush=True)
            failed.append(contender)
            del samples[contender]
            continue
        for figure, value in found.items():
            samples[contender][figure].append(value)
            print(f"card {figure}: {contender} {value:.4g}", flush=True)
    medians = {x: {k: statistics.median(v) for k, v in y.items()} for x, y in samples.items()}
    return medians, failed


def _machine(given):
    def version(python, module):
        command = [python, "-c", f"import {module}; print({module}.__version__)"]
        printed = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        return f"{module} {printed or 'missing'}"

    libraries = (given.peers, "jax"), (given.peers, "torch"), (sys.executable, "cupy")
    return (
        f"{nvidia_smi.query('name')}, driver {nvidia_smi.query('driver_version')}; "
        f"{given.rounds} round(s). {', '.join(version(*x) for x in libraries)}."
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="such as softmax, softmax-gradient or decode")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--small", action="store_true", help="try it out on the CPU, at small sizes"
    )
    parser.add_argument("--peers", default=sys.executable, help="the Python with JAX and PyTorch")
    given = parser.parse_args(arguments)
    if given.rounds < 1 or not set(given.only) <= set(workloads.NAMES):
        parser.error(f"give at least one round, and names from: {' '.join(workloads.NAMES)}")
    try:
        card = None if given.small else nvidia_smi.query("uuid")
    except (OSError, subprocess.CalledProcessError):
        parser.error("nvidia-smi finds no card; --small runs without one")
    sys.path.append(str(runner.ROOT / "examples"))
    chosen = given.only or workloads.NAMES
    if not given.small and {"gpt2", "gpt2_autocast", "decode"} & {*chosen}:
        workloads.gpt2_on(np).load()  # the runs themselves have no network

    figures, failures = {x: {} for x in goals.CONTENDERS["card"]}, []
    with tempfile.TemporaryDirectory() as folder:
        for workload in chosen:
            medians, failed = _measure(workload, given, card, folder)
            for contender, found in medians.items():
                figures[contender] |= found
            failures += [f"{goals.CONTENDERS['card'][x]} at `{workload}`" for x in failed]
    text = report.card_tables(figures, failures)
    print("", text, *report.shortfalls("card", [figures]), sep="\n")
    if not given.only and not given.small:
        report.fill(runner.PAGE, "card", f"{_machine(given)}\n\n{text}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
