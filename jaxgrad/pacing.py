"""Cut a compiled loop into calls that return to Python often enough for Ctrl-C and a bar."""

import time
from collections.abc import Iterator

# Longer calls cost less in all, and keep the user waiting longer.
_SECONDS = 0.1
_MOST_TURNS = 1 << 24


def paced(turns: int) -> Iterator[int]:
    """Yield how many turns to take next, from how long the caller took over the last."""
    while True:
        began = time.perf_counter()
        yield turns
        pace = turns / (time.perf_counter() - began)
        turns = min(max(int(pace * _SECONDS), 1), _MOST_TURNS)
