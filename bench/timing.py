"""Time several ways of doing one piece of work, interleaved, and print them as a table."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

# A contender gets no more turns once it has had this long, so slow baselines run once or twice.
_SECONDS_EACH = 2.0
# Its turns are short, each after a pause: the idle threads of a BLAS spin for a while
# after its last call, and would take the cores from the next contender.
_ROUNDS, _TURN_SECONDS, PAUSE_SECONDS = 4, 0.15, 0.15
# A first call this slow is mostly work, not warm-up, so a peer's is kept as its time.
_SLOW_SECONDS = 10.0


class Contender(NamedTuple):
    """One way to do the work. `run` returns once its answer is ready, or returns JAX arrays."""

    name: str
    run: Callable[[], Any]
    # Distance of an answer from the truth, in the unit that `Case.accuracy` names.
    error: Callable[[Any], float] | None = None
    # The least that this contender's time over jaxgrad's should be.
    target: float | None = None
    # For a contender too slow to do all of the work: the share that `run` does.
    share: float = 1.0
    # Whether the first call compiles, and so never stands for a warm one.
    compiles: bool = False


class Case(NamedTuple):
    """A piece of work and its contenders, jaxgrad first."""

    title: str
    accuracy: str
    # A generator can put off costly set-up, which a first call's process then skips.
    contenders: Iterable[Contender]


def clock(run: Callable[[], Any]) -> tuple[float, Any]:
    """Return the seconds that one call takes, and its answer."""
    start = time.perf_counter()
    answer = jax.block_until_ready(run())
    return time.perf_counter() - start, answer


def race(case: Case, first_call: float | None = None) -> None:
    """Time `case` and print its table. `first_call` is jaxgrad's, from a new process."""
    contenders, firsts, answers = zip(
        *((each, *clock(each.run)) for each in case.contenders), strict=True
    )
    times = [
        [first] if first > _SLOW_SECONDS and index and not each.compiles else []
        for index, (each, first) in enumerate(zip(contenders, firsts, strict=True))
    ]
    for _ in range(_ROUNDS):
        for each, seconds in zip(contenders, times, strict=True):
            if sum(seconds) < _SECONDS_EACH:
                seconds.extend(_turn(each.run))

    print(f"\n### {case.title}\n")
    print(f"| | warm time | over jaxgrad's | target | {case.accuracy} |\n|---|---|---|---|---|")
    ours = statistics.median(times[0])
    for each, seconds, answer in zip(contenders, times, answers, strict=True):
        warm = statistics.median(seconds) / each.share
        name = each.name + (f" (scaled from {each.share:.2%})" if each.share < 1 else "")
        verdict = "met" if warm / ours >= (each.target or 0) else "MISSED"
        target = f"{each.target:.3g}×, {verdict}" if each.target else ""
        error = f"{each.error(answer):.2g}" if each.error else ""
        print(f"| {name} | {duration(warm)} | {_figure(warm / ours)}× | {target} | {error} |")
    print(f"\njaxgrad's first call: {duration(first_call or firsts[0])}.", flush=True)


def _turn(run: Callable[[], Any]) -> list[float]:
    time.sleep(PAUSE_SECONDS)
    end, seconds = time.perf_counter() + _TURN_SECONDS, []
    while time.perf_counter() < end:
        seconds.append(clock(run)[0])
    return seconds


def duration(seconds: float) -> str:
    return f"{_figure(seconds)} s" if seconds >= 1 else f"{_figure(seconds * 1e3)} ms"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
