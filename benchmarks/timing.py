"""Timing work that runs behind its caller's back."""

import statistics
import time

_REPEATS = 5


def seconds_per_run(run, wait, seconds=0.3):
    """The median of several timings, each of about `seconds` of runs in a row, after a warm-up.

    `wait(results)` returns once the device has finished the run that gave these results.
    """

    def timed(n):
        began = time.perf_counter()
        for _ in range(n - 1):
            run()
        wait(run())
        return (time.perf_counter() - began) / n

    timed(1)
    n = int(seconds / min(timed(1), timed(1)))
    return statistics.median(timed(n or 1) for _ in range(_REPEATS if n else 3))
