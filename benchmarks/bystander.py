"""How long one tenant's small call takes beside each of another's loads: `make bench-bystander`.

The call updates a variable, so it passes through its session's thread and waits for its turn on the
device. Each load has a new server. Its client runs at a low priority, as it stands for another
machine. With no names of loads as arguments, this rewrites the table in the docs.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import tapewire as tw
from benchmarks import processes, report
from benchmarks.loads import LOADS
from tests.support import servers

_PAUSE = 0.004  # seconds between the bystander's calls
_ROUNDS = 3
_USUAL_FILE_LIMIT = ["prlimit", "--nofile=1024:"]


def _apply(load, url, tokens, is_ready):
    os.nice(19)
    for _ in load(SimpleNamespace(url=url), tokens):
        is_ready.set()


def _measure(load, directory):
    """The call's times in ms, and by how many bytes the server's process grew at the most."""
    tokens = {
        "full": servers.create_token(directory, "heavy"),
        "call": servers.create_token(directory, "app", "call", "heavy"),
        "poor": servers.create_token(directory, "poor", memory=10**7),
    }
    own, context = (
        servers.create_token(directory, "bystander"),
        multiprocessing.get_context("spawn"),
    )
    with (
        servers.in_process("--data-dir", directory, prefix=_USUAL_FILE_LIMIT) as server,
        tw.connect(server.url, token=own),
    ):
        count, x = tw.Variable(0), tw.asarray(np.eye(128))
        call = tw.function(lambda: np.tanh(x @ x).sum() * count.assign_add(1))
        np.testing.assert_allclose(call(), 128 * np.tanh(1))
        is_ready = context.Event()
        (other := context.Process(target=_apply, args=(load, server.url, tokens, is_ready))).start()
        servers.until(lambda: is_ready.is_set() or not other.is_alive(), 300)
        processes.forget_peak(server.pid)
        before, times = processes.resident(server.pid), []
        while other.is_alive():
            began = time.perf_counter()
            found = float(call())
            times.append(1e3 * (time.perf_counter() - began))
            np.testing.assert_allclose(found, 128 * np.tanh(1) * (len(times) + 1))
            time.sleep(_PAUSE)
        assert other.exitcode == 0, server.log()[-2000:]
        return times, processes.resident(server.pid, peak=True) - before


def _row(load):
    """The percentiles are of all the rounds' calls together, and the growth is the greatest."""
    times, growths = [], []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as directory:
            found, growth = _measure(load, Path(directory))
        times += found
        growths.append(growth)
    shown = [f"{x:.1f}" for x in np.percentile(times, [50, 99, 100])]
    return [load.__doc__, f"{len(times):,}", *shown, f"{max(growths) / 1e6:,.0f}"]


def main():
    rows = [
        ["Another tenant", "Calls", "Median, ms", "99%, ms", "Worst, ms", "Server's growth, MB"]
    ]
    for load in LOADS:
        if load.__name__ in sys.argv[1:] or not sys.argv[1:]:
            rows.append(_row(load))
            print(*rows[-1], sep=" | ", flush=True)
    if not sys.argv[1:]:
        report.publish("bystander", rows)


if __name__ == "__main__":
    main()
