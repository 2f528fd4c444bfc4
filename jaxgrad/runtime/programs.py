"""`jax.jit` for jaxgrad's own functions, with a bounded cache of their programs.

JAX keeps a function's programs for as long as the function lives, and each holds megabytes and
dozens of the 65,530 memory maps that Linux allows a process. So here every shape of arguments gets
a function of its own, and the least recently used are dropped. JAX then frees what belongs to them,
and nothing of the user's.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxgrad.runtime import backend, memory

CompilerOptions = dict[str, str | int]

# On so little data, the time to compile is all that counts.
_FEW_CELLS = 8192
# Measured on a CPU: what an equation costs once it is traced, lowered and compiled.
_EQUATION_BYTES = 15_000
# That is some 60 calls of different shapes. `bench/long_process.py` then counts 12,400 memory maps.
_CACHE_BYTES = 768 << 20
# More than one call of a solver uses, so that programs larger than the cache still compile once.
_LEAST_KEPT = 12
_STANDARD: list[tuple[Any, Any]] = [
    (jax.numpy_dtype_promotion, "standard"),
    (jax.numpy_rank_promotion, "allow"),
    (jax.debug_nans, False),
    (jax.debug_infs, False),
]


@dataclasses.dataclass
class _Program:
    """A jitted function of flat arguments, once it is made, and about how much memory it holds."""

    run: Any = None
    nbytes: int = 0
    used: int = 0  # When last, by the clock of its cache.
    making: Any = dataclasses.field(default_factory=threading.Lock)


class _Cache:
    """The most recently used programs, up to `_CACHE_BYTES`."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, _Program] = {}
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        """Return the function for `key`. If it is new, one thread makes it and the others wait."""
        with self._lock:
            program = self._programs.get(key) or self._programs.setdefault(key, _Program())
            program.used = next(self._clock)
        with program.making:
            if program.run is None:
                try:
                    program.run, program.nbytes = make()
                finally:
                    self._trim(key, program)
        return program.run

    def _trim(self, key: Hashable, newest: _Program) -> None:
        with self._lock:
            if newest.run is None:
                self._programs.pop(key, None)
            total = sum(each.nbytes for each in self._programs.values())
            for old in sorted(self._programs.items(), key=lambda item: item[1].used)[:-_LEAST_KEPT]:
                if total > _CACHE_BYTES:
                    total -= self._programs.pop(old[0]).nbytes


_cache = _Cache()
_private_cache: contextvars.ContextVar[_Cache | None] = contextvars.ContextVar(
    "cache", default=None
)


@contextlib.contextmanager
def unshared_programs() -> Iterator[None]:
    """Keep new programs only until the block ends: they hold data, and suit no later call."""
    token = _private_cache.set(_Cache())
    try:
        yield
    finally:
        _private_cache.reset(token)


_added_options: contextvars.ContextVar[CompilerOptions | None] = contextvars.ContextVar(
    "options", default=None
)


@contextlib.contextmanager
def added_options(options: CompilerOptions | None) -> Iterator[None]:
    """Give these options too to the outermost programs that the block compiles."""
    token = _added_options.set(options)
    try:
        yield
    finally:
        _added_options.reset(token)


def jitted(
    function: Callable[..., Any],
    static: Sequence[str] = (),
    options: Callable[[list[Any]], CompilerOptions] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """Return `function` jitted. It takes its arguments by position; those named are `static`.

    `options(leaves)` gives compiler options, and makes it an outermost program: one that is never
    called inside another trace, unless on tracers. The `settings` are those of `jax.jit`.
    """
    fixed = [[*inspect.signature(function).parameters].index(name) for name in static]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        traced, constants = list(args), tuple((place, args[place]) for place in fixed)
        for place in fixed:
            traced[place] = None
        leaves, structure = jax.tree.flatten(traced)
        is_traced = any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves)))
        shapes = tuple([getattr(each, "shape", ()) for each in leaves])
        # Outside `jit`, `vmap` compiles again for each size of its batch.
        batch = batch_size(leaves) if is_traced else None
        key = function, constants, structure, shapes, batch, _place_and_precision()

        def make() -> tuple[Any, int]:
            chosen = options(leaves) if options and not is_traced else None
            flat = _of_leaves(function, structure, constants)
            run = jax.jit(flat, compiler_options=chosen or None, **settings)
            trace = run.trace(*leaves)
            if chosen is not None:
                _check_fits(trace.lower().compile())
            return run, _size(trace.jaxpr, set())

        with standard_jax():
            return (_private_cache.get() or _cache).get(key, make)(*leaves)

    return call


def outermost(
    function: Callable[..., Any], static: Sequence[str] = (), *, is_foreign: bool = False
) -> Callable[..., Any]:
    """Return `function` jitted, with the options that suit a solver's loop on the current device.

    A function `is_foreign` if it calls the user's code, which the quickest compiler may not suit.
    """

    def options(leaves: list[Any]) -> CompilerOptions:
        cells = (math.prod(getattr(each, "shape", ())) for each in leaves)
        is_quick = not is_foreign or sum(cells) <= _FEW_CELLS
        usual = backend.tuning().loop_options | (backend.quick_options() if is_quick else {})
        return usual | (_added_options.get() or {})

    return jitted(function, static, options)


def host_or_device(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function to run in NumPy, or jitted if its first argument is a JAX array."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = jitted(function, static)

        @functools.wraps(function)
        def call(first: Any, *rest: Any) -> Any:
            return (compiled if isinstance(first, jax.Array) else function)(first, *rest)

        return call

    return decorate


@contextlib.contextmanager
def standard_jax() -> Iterator[None]:
    """Suspend JAX's strict checks, which are for the user's code and not for jaxgrad's.

    A solver broadcasts, mixes types, and meets NaN and infinity on trials that it then rejects.
    """
    strict = [setting(value) for setting, value in _STANDARD if setting.value != value]
    if not strict:  # As nearly always, and this is entered on every call of a program.
        yield
        return
    with contextlib.ExitStack() as stack:
        for suspended in strict:
            stack.enter_context(suspended)
        yield


def under_present_settings(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, bound to the precision and the strict checks that hold now."""
    present = [(setting, setting.value) for setting in (jax.enable_x64, *dict(_STANDARD))]

    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in present:
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*args)

    return call


def batch_size(tree: Any) -> int:
    """Return how many calls the `vmap`s around this one make of it, as far as `tree` shows."""
    sizes = {}
    for leaf in jax.tree.leaves(tree):
        while isinstance(leaf, jax.core.Tracer):
            if (axis := getattr(leaf, "batch_dim", None)) is None:
                leaf = getattr(leaf, "primal", None)
            else:
                level, leaf = leaf._trace, leaf.val  # type: ignore[attr-defined]
                sizes[id(level)] = leaf.shape[axis]
    return math.prod(sizes.values())


def _place_and_precision() -> Hashable:
    return jax.default_device.value, jax.enable_x64.value


def _of_leaves(
    function: Callable[..., Any], structure: Any, constants: tuple[tuple[int, Any], ...]
) -> Callable[..., Any]:
    """Return a new function of the arguments' leaves, with the static ones put in their places."""

    def flat(*leaves: Any) -> Any:
        args = jax.tree.unflatten(structure, leaves)
        for place, value in constants:
            args[place] = value
        return function(*args)

    flat.__name__ = function.__name__
    return flat


def _check_fits(compiled: jax.stages.Compiled) -> None:
    """Refuse a program by the compiler's own plan of its memory, which covers a user's function."""
    if plan := compiled.memory_analysis():
        memory.check_fits(
            plan.temp_size_in_bytes + plan.output_size_in_bytes,
            "The arrays that one step of this call computes",
            "Make the problem smaller. A function of your own can take its rows as data=, which "
            "is summed in blocks.",
        )


def _size(jaxpr: Any, seen: set[int]) -> int:
    """Return about how many bytes a program holds: its code, and the arrays built into it."""
    if isinstance(jaxpr, tuple | list):
        return sum(_size(each, seen) for each in jaxpr)
    if not isinstance(jaxpr, core.ClosedJaxpr | core.Jaxpr) or id(jaxpr) in seen:
        return 0
    seen.add(id(jaxpr))
    constants = sum(getattr(each, "nbytes", 0) for each in getattr(jaxpr, "consts", ()))
    inner = [each for equation in jaxpr.eqns for each in equation.params.values()]
    return constants + _EQUATION_BYTES * len(jaxpr.eqns) + _size(inner, seen)
