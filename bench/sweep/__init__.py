"""Every public call at a tiny, a usual and a tenfold size, beside its nearest peer.

Peers run at their own defaults, or as noted, so this finds slow corners. The other benchmarks
compare at equal accuracy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Pair(NamedTuple):
    """jaxgrad's call, and the peer's, which does a `share` of the work if it is slow."""

    ours: Callable[[], Any]
    peer: Callable[[], Any] | None = None
    share: float = 1.0


class Row(NamedTuple):
    """A call's name with its peer's, its three sizes, and how to make both at one size."""

    name: str
    sizes: tuple[int, int, int]
    make: Callable[[int], Pair]
