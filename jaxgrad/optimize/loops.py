"""The loops that turn the stepper: compiled in chunks, from the host, in NumPy, or in a trace.

The three that run outside `jit` start from a flat vector, or go on from an earlier `Run` to a total
of `max_steps`. Each returns the run and its trace: what `record(point)` gave at the start (of a
new run) and at each accepted step, stacked, or None without `record`. `record` is a static
argument, so pass the same function every time. A run that used up its steps has the status
`MAX_STEPS`.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgrad.data import distributed
from jaxgrad.optimize import packing
from jaxgrad.optimize.packing import Packed
from jaxgrad.optimize.stepper import (
    Evaluation,
    Method,
    MethodState,
    Point,
    Run,
    StepperLike,
    StopRule,
    absorb,
    is_running,
    start,
    start_like,
    turn,
)
from jaxgrad.runtime.pacing import paced
from jaxgrad.runtime.programs import jitted, outermost

Record = Callable[[Point], Any]
Report = Callable[[Run], None]

# The first chunk measures the pace, and has this many turns where each is known to be quick.
_QUICK_TURNS = 16
# Bounds on the part of a trace that one chunk holds on the device.
_TRACE_ROWS = 1024
_TRACE_BYTES = 16 << 20

_start = outermost(start)
_start_like = outermost(start_like)
_absorb = outermost(absorb)


def run_compiled(
    stepper: StepperLike,
    origin: Array | np.ndarray | Run,
    max_steps: int,
    record: Record | None = None,
    report: Report | None = None,
    foreign: Hashable = None,
) -> tuple[Run, Any]:
    """Run in a compiled loop, calling `report(run)` a few times a second.

    The loop is entered once a chunk, so large arrays in `stepper` should be on the device. If
    the evaluator calls a user's function, which may take any time, `foreign` names that work.
    """
    run = origin if isinstance(origin, Run) else _start(stepper, origin)
    chunk = _own_chunk if foreign is None else _foreign_chunk
    pieces, packed = [], packing.pack(run, np.array)
    points = _points(packed.unpack()) if record else 0
    for turns in chunk_lengths(foreign):
        packed, rows = chunk(stepper, packed, np.array([max_steps, turns], np.int32), record)
        run = packed.unpack()
        if record:
            filled, points = _points(run) - points, _points(run)
            pieces.append(jax.tree.map(lambda leaf, end=filled: np.asarray(leaf)[:end], rows))
        if report:
            report(run)
        if not is_running(run, max_steps):
            break
    return run, join_rows(pieces) if record else None


def chunk_lengths(foreign: Hashable) -> Iterator[int]:
    """Return the turns of each chunk, for work that is `foreign` as in `run_compiled`."""
    if distributed.are_joined():
        # Processes must launch the same programs, and their clocks differ.
        return itertools.repeat(_QUICK_TURNS)
    return paced(_QUICK_TURNS) if foreign is None else paced(1, foreign)


def join_rows(pieces: list[Any]) -> Any:
    """Return traces end to end."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


def run_on_host(
    stepper: StepperLike,
    origin: Array | np.ndarray | Run,
    max_steps: int,
    record: Record | None = None,
    report: Report | None = None,
) -> tuple[Run, Any]:
    """Run with an evaluator that is plain Python, calling `report(run)` after each step."""
    return _host_loop(stepper, origin, max_steps, record, report, _init, _start_like, _absorb)


def run_in_numpy(
    stepper: StepperLike,
    origin: np.ndarray | Run,
    max_steps: int,
    record: Record | None = None,
    report: Report | None = None,
) -> tuple[Run, Any]:
    """Run as `run_on_host` does, with the method and the rule in NumPy too. Nothing compiles."""
    with np.errstate(all="ignore"):  # Both sides of each choice are computed, as in a trace.
        return _host_loop(stepper, origin, max_steps, record, report, _new, start_like, absorb)


def _host_loop(
    stepper: StepperLike,
    origin: Any,
    max_steps: int,
    record: Record | None,
    report: Report | None,
    init: Callable[[Method, Array], MethodState],
    start_like: Callable[[Method, StopRule, Array, Evaluation], Run],
    absorb: Callable[[Method, StopRule, Run, Evaluation], Run],
) -> tuple[Run, Any]:
    evaluate, method, rule = stepper.evaluate, stepper.method, stepper.rule
    if isinstance(origin, Run):
        run, evaluation = origin, None
    else:
        evaluation = evaluate(init(method, origin), np.int32(0))  # type: ignore[arg-type]
        run = start_like(method, rule, origin, evaluation)
    rows = []
    while _is_running_on_host(run, max_steps):
        if evaluation is None:
            evaluation = evaluate(run.method, run.evaluations)
        run, evaluation = absorb(method, rule, run, evaluation), None
        if record and run.method.accepted:
            rows.append(record(run.point))
        if report and run.method.accepted:
            report(run)
    if not record:
        return run, None
    # The extra row gives an empty trace its shape.
    return run, jax.tree.map(lambda *parts: np.array(parts)[:-1], *rows, record(run.point))


def run_traced(
    stepper: StepperLike, run: Run, max_steps: Array | int, record: Record | None, rows: Any
) -> tuple[Run, Any]:
    """Run to the end in one loop, inside a caller's trace.

    Step i is recorded in row i of `rows`, which come from `blank_rows`.
    """
    packed, rows = _loop(
        stepper, packing.pack(run), lambda run: is_running(run, max_steps), record, rows, 0
    )
    return packed.unpack(), rows


def _chunk(
    stepper: StepperLike, packed: Packed[Run], limits: Array, record: Record | None
) -> tuple[Packed[Run], Any]:
    (max_steps, turns), run = limits, packed.unpack()
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(blank_rows(record, run, 1)))
    length = min(_TRACE_ROWS, _TRACE_BYTES // max(row_bytes, 1) + 1)
    first_row, first_turn = _points(run), run.evaluations

    def goes_on(run: Run) -> Array:
        in_chunk = is_running(run, max_steps) & (run.evaluations - first_turn < turns)
        return in_chunk & (_points(run) - first_row < length) if record else in_chunk

    return _loop(stepper, packed, goes_on, record, blank_rows(record, run, length), first_row)


_own_chunk = outermost(_chunk, ["record"])
_foreign_chunk = outermost(_chunk, ["record"], is_foreign=True)


def _loop(
    stepper: StepperLike,
    packed: Packed[Run],
    goes_on: Callable[[Run], Array],
    record: Record | None,
    rows: Any,
    first_row: Array | int,
) -> tuple[Packed[Run], Any]:
    def body(run: Run, rows: Any) -> tuple[Run, Any]:
        run = turn(stepper, run)
        # A rejected trial rewrites the current row, or falls outside a chunk that has none.
        return run, with_row(record, rows, run.steps - first_row, run)

    return packing.while_loop(goes_on, body, packed, rows)


def with_row(record: Record | None, rows: Any, row: Array, run: Run) -> Any:
    """Return `rows` with the record of `run` in `row`, if there is such a row."""
    return jax.tree.map(
        lambda old, new: old.at[row].set(new, mode="drop", wrap_negative_indices=False),
        rows,
        record(run.point) if record else None,
    )


def _points(run: Run) -> Array:
    """Return how many points have been accepted, the start among them."""
    return run.steps + (run.evaluations > 0)


def blank_rows(record: Record | None, run: Run, length: int) -> Any:
    """Return a trace of `length` rows of NaN."""
    row = record(run.point) if record else None
    return jax.tree.map(lambda leaf: jnp.full((length, *leaf.shape), jnp.nan, leaf.dtype), row)


def _is_running_on_host(run: Run, max_steps: int) -> bool:
    counters: Any = map(int, (run.steps, run.evaluations, run.status))
    return bool(is_running(Run(run.point, None, None, *counters), max_steps))


def _new(method: Method, x0: Array) -> MethodState:
    return method.init(x0)


_init = jitted(_new)
