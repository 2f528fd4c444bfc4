"""`python -m bench.sweep [text]`: time the calls, and print a table."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from bench import sweep
from bench.sweep import logistic, modes, optimize, plots
from bench.timing import PAUSE_SECONDS, clock, duration

# A call this slow is not repeated, and such a peer is not run at the next size.
_SLOW_SECONDS = 0.7
_SECONDS_EACH = 0.15
# A first call this slow is nearly all work, and stands for the later ones too.
_ALL_WORK_SECONDS = 20


def _later(call: Callable[[], Any]) -> float:
    # The idle threads of the other contender's BLAS would take the cores.
    time.sleep(PAUSE_SECONDS)
    seconds = [clock(call)[0]]
    while sum(seconds) < _SECONDS_EACH or (len(seconds) < 3 and sum(seconds) < _SLOW_SECONDS):
        seconds.append(clock(call)[0])
    return statistics.median(seconds)


def _line(row: sweep.Row) -> str:
    cells, laters, theirs = [], [], 0.0
    for size in row.sizes:
        ours, peer, share = row.make(size)
        first = clock(ours)[0]
        laters.append(first if first > _ALL_WORK_SECONDS else _later(ours))
        cells.append(f"{first:.1f} s, {duration(laters[-1])}")
        if peer and theirs < _SLOW_SECONDS:
            theirs = clock(peer)[0]
            theirs = _later(peer) if theirs < 2 * _SLOW_SECONDS else theirs
            ratio = theirs / share / laters[-1]
            cells[-1] += f", {ratio:,.0f}×" if ratio >= 10 else f", {ratio:.2g}×"
    sizes = "; ".join(f"{size:,}" for size in row.sizes)
    return f"| {row.name} | {sizes} | {' | '.join(cells)} | {laters[2] / laters[1]:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=sweep.__doc__)
    parser.add_argument("texts", nargs="*", help="run the calls whose name has one of these")
    texts = parser.parse_args().texts or [""]
    warnings.simplefilter("ignore")
    print("Each cell has the first call, a later call, and the peer's time over that.\n")
    print("| call; peer | sizes | tiny | usual | tenfold | growth |\n|" + "---|" * 6)
    for job in (optimize, logistic, modes, plots):
        for row in job.rows():
            if any(text in row.name for text in texts):
                print(_line(row), flush=True)


if __name__ == "__main__":
    main()
