"""Cut a compiled loop into calls that return to Python often enough for Ctrl-C and a bar."""

import functools
import time
from collections.abc import Hashable, Iterator

# Longer calls cost less in all, and keep the user waiting longer.
_SECONDS = 0.1
_MOST_TURNS = 1 << 24
# The same work may be slower on other values, so its last pace is trusted for no more turns.
_TRUSTED_TURNS = 256


def paced(turns: int, work: Hashable = None) -> Iterator[int]:
    """Yield how many turns to take next, from how long the caller took over the last.

    The first call has `turns`, unless the same `work` has been timed before.
    """
    first = [turns] if work is None else _first_turns(work, turns)
    turns = first[0]
    while True:
        began = time.perf_counter()
        yield turns
        pace = turns / (time.perf_counter() - began)
        turns = min(max(int(pace * _SECONDS), 1), _MOST_TURNS)
        first[0] = min(turns, _TRUSTED_TURNS)


@functools.lru_cache(256)
def _first_turns(work: Hashable, turns: int) -> list[int]:
    return [turns]
