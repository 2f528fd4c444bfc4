"""Turn a Python function into a pytree, so that compiled code is reused with new values.

`jax.jit` knows a function by its identity: a new lambda compiles again, and an old one answers
from the values that it closed over when it was first traced. Here a function is traced on every
call. Its arrays and numbers become operands, and only the structure of what is left picks the
compiled program. What JAX caches inside the function, such as the trace of a jitted callee, stays
as stale as under a new `jax.jit`.

A custom derivative is Python that may close over anything, so it is known by what it computes:

1. each rule is traced alone, with all its inputs varied;
2. if one cannot be, the whole function's derivative by its first argument is traced;
3. if that cannot be either, the function itself is called, and compiles again on every call.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

# Of the parameters of a custom derivative only this one says the same on every trace.
_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
_CUSTOM_BODY = "call_jaxpr"
# A JAX array inside a jitted callee is known by its entries up to this size, as libraries make
# their small constants anew on each trace.
_READ_ENTRIES = 1024

# The names of the rules that are being described, as one may call its own function. With None,
# rules are left out.
_Rules = tuple[str, ...] | None

# JAX keeps the jaxprs of jitted functions, its own among them, so each is described only once:
# with its rules, and without.
_described: dict[bool, weakref.WeakKeyDictionary[Any, "_Key"]] = {
    has_rules: weakref.WeakKeyDictionary() for has_rules in (False, True)
}
_notes: weakref.WeakKeyDictionary["_Key", dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class _UntraceableRuleError(Exception):
    """A custom derivative cannot be traced apart from the function that calls it."""


class _Trace(NamedTuple):
    jaxpr: core.Jaxpr  # Of the arrays, and then the arguments.
    outputs: Any
    first: slice  # Where the first argument's leaves are among its inputs.
    function: Callable[..., Any] | None = None  # To be called, if the jaxpr cannot stand for it.


class _Key:
    """A description that is hashed once, and an `item` that it stands for."""

    def __init__(self, description: Hashable, item: Any = None) -> None:
        self.description, self.item, self._hash = description, item, hash(description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, _Key) and self.description == other.description
        except (TypeError, ValueError):  # Some object in it compares as an array does.
            return False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of arguments with fixed shapes, whose leaves are the values that it uses."""

    arrays: list[Array]
    # One vector for each type: a transfer costs the same for one number as for many.
    numbers: dict[str, Array]
    program: _Key = dataclasses.field(metadata={"static": True})

    @property
    def jaxpr(self) -> core.Jaxpr:
        """What it computes."""
        return self.program.item.jaxpr

    @property
    def first_inputs(self) -> list[core.Var]:
        """The variables of `jaxpr` that hold its first argument."""
        return self.jaxpr.invars[self.program.item.first]

    @property
    def notes(self) -> dict[Hashable, Any]:
        """A place for what is learned of its structure, which lasts as its programs do."""
        return _notes.setdefault(self.program, {})

    def constants(self) -> list[Any]:
        """Return the arrays that it closes over, with those of the jitted functions in it."""
        if "constants" not in self.notes:
            parameters = (each for line in equations(self.jaxpr) for each in line.params.values())
            self.notes["constants"] = [
                array for each in parameters for array in getattr(each, "consts", ())
            ]
        return [*self.arrays, *self.notes["constants"]]

    def __call__(self, *args: Any) -> Any:
        jaxpr, outputs, _, function = self.program.item
        if function:
            _unvaried(
                self.arrays
            )  # It reads them from its closure, so a change here would be lost.
            return jax.tree.map(jnp.asarray, function(*args))
        numbers = {dtype: iter(vector) for dtype, vector in self.numbers.items()}
        names, values, equations = [], [], []
        for equation in jaxpr.eqns:
            inputs = list(equation.invars)
            for index, atom in enumerate(inputs):
                if _is_operand(atom, equation, index):
                    inputs[index] = core.Var(atom.aval)
                    names.append(inputs[index])
                    values.append(next(numbers[atom.aval.dtype.name]))
            equations.append(equation.replace(invars=inputs))
        jaxpr = jaxpr.replace(invars=[*jaxpr.invars, *names], eqns=equations)
        results = jax.core.eval_jaxpr(jaxpr, [], *self.arrays, *jax.tree.leaves(args), *values)
        return jax.tree.unflatten(outputs, map(jnp.asarray, results))


@jax.custom_jvp
def _unvaried(arrays: list[Array]) -> None:
    pass


@_unvaried.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "A custom derivative in this function closes over a traced value, so no derivative can be "
        "taken by what the function itself closes over. Pass that in args."
    )


def capture(
    function: Callable[..., Any], *args: Any, is_differentiated: bool = True
) -> tuple[Captured, Any]:
    """Trace `function` for arguments shaped like `args`; also return the shapes of its result."""
    # The wrapper is new each time, or JAX would answer from its own cache of traces.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    # JAX reuses its float32 copy of a NumPy array, stale or not, for as long as that copy lives.
    # So neither the program, which is cached, nor the arrays may keep it alive.
    bare = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    arrays: Any = [np.array(one) if isinstance(one, np.ndarray) else one for one in closed.consts]
    first = slice(len(arrays), len(arrays) + len(jax.tree.leaves(args[0])))
    trace = _Trace(bare, jax.tree.structure(shapes), first)

    def described(rules: _Rules) -> Captured:
        numbers: dict[str, list[Any]] = {}
        description = _describe_jaxpr(bare, rules, numbers), trace.outputs, first.start, first.stop
        vectors: Any = {dtype: np.array(values, dtype) for dtype, values in numbers.items()}
        return Captured(arrays, vectors, _Key(description, trace))

    with contextlib.suppress(_UntraceableRuleError):
        return described(() if is_differentiated else None), shapes
    captured = described(None)
    for derivative in _pull_back, _push_forward:
        with contextlib.suppress(Exception):
            description = (
                captured.program,
                _describe(_trace_whole(derivative, captured, args), None),
            )
            return dataclasses.replace(captured, program=_Key(description, trace)), shapes
    # As when a rule closes over a value of the trace above, which has ended.
    return Captured(arrays, {}, _Key(object(), trace._replace(function=function))), shapes


def jaxpr_of(function: Callable[..., Any], *args: Any) -> core.ClosedJaxpr:
    """Trace `function` by the leaves of `args`. JAX would keep their structure, and all in it."""
    leaves, structure = jax.tree.flatten(args)
    return jax.make_jaxpr(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))(*leaves)


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yield the equations of `jaxpr` and of all that it calls, each once."""
    pending = [jaxpr]
    seen: set[core.Jaxpr] = set()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            inner = {*core.jaxprs_in_params(equation.params)} - seen
            pending.extend(inner)
            seen |= inner


def _is_operand(atom: Any, equation: core.JaxprEqn, index: int) -> bool:
    # A constant exponent stays one: XLA turns it into a product or a root, many times faster.
    is_exponent = equation.primitive.name == "pow" and index == 1
    is_scalar = isinstance(atom, core.Literal) and not np.ndim(atom.val)
    return is_scalar and not is_exponent and atom.aval.dtype != jax.dtypes.float0


def _describe_jaxpr(
    jaxpr: core.Jaxpr, rules: _Rules, numbers: dict[str, list[Any]] | None = None
) -> Hashable:
    """Describe `jaxpr`. Its literals go to `numbers` if that is given, else in the description."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    places = {var: place for place, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (
            (atom.aval, _describe_array(atom.val))
            if isinstance(atom, core.Literal)
            else places[atom]
        )

    lines: list[Hashable] = [tuple(var.aval for var in inputs)]
    for equation in jaxpr.eqns:
        lines.append((equation.primitive, _describe_parameters(equation, rules)))
        for index, atom in enumerate(equation.invars):
            if numbers is not None and _is_operand(atom, equation, index):
                numbers.setdefault(atom.aval.dtype.name, []).append(atom.val)  # type: ignore
                lines.append(atom.aval)
            else:
                lines.append(name(atom))
        for var in equation.outvars:
            places[var] = len(places)
    return (*lines, tuple(map(name, jaxpr.outvars)))


def _describe_parameters(equation: core.JaxprEqn, rules: _Rules) -> Hashable:
    if equation.primitive.name not in _CUSTOM_RULES:
        return tuple((key, _describe(value, rules)) for key, value in equation.params.items())
    body = equation.params[_CUSTOM_BODY]
    name = body.jaxpr.debug_info.func_src_info
    if rules is None or name in rules:
        return _describe(body, rules)
    return _describe(body, rules), _describe(_trace_rule(equation), (*rules, name))


def _trace_rule(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """Return what a custom rule computes."""
    if equation.params["symbolic_zeros"]:  # What it does depends on which inputs vary.
        raise _UntraceableRuleError
    inputs: list[Any] = [core.Var(atom.aval) for atom in equation.invars]
    info = equation.params[_CUSTOM_BODY].jaxpr.debug_info
    alone = core.Jaxpr(
        [], inputs, equation.outvars, [equation.replace(invars=inputs)], equation.effects, info
    )
    fixed = equation.params["num_consts"]

    def derivative(*values: Array) -> Any:
        return _pull_back(
            lambda varied: _floats(jax.core.eval_jaxpr(alone, [], *values[:fixed], *varied)),
            values[fixed:],
        )

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]  # type: ignore
    try:
        return _without_leaks(jax.make_jaxpr(derivative)(*shapes))
    except Exception as error:
        raise _UntraceableRuleError from error


def _trace_whole(
    derivative: Callable[..., Any], captured: Captured, args: tuple[Any, ...]
) -> core.ClosedJaxpr:
    def of_first(captured: Captured, first: Any, *rest: Any) -> Any:
        return derivative(lambda first: _floats(captured(first, *rest)), first)

    return _without_leaks(jaxpr_of(of_first, captured, *args))


def _without_leaks(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    if any(isinstance(each, jax.core.Tracer) for each in closed.consts):
        raise _UntraceableRuleError
    return closed


def _pull_back(function: Callable[[Any], Any], point: Any) -> list[Array]:
    results, backward = jax.vjp(function, point)
    return _floats(backward(results))


def _push_forward(function: Callable[[Any], Any], point: Any) -> list[Array]:
    # Without `vmap`, a function that has only a reverse rule would fail later, when it is compiled.
    return jax.vmap(lambda rate: jax.jvp(function, (point,), (rate,))[1])(
        jax.tree.map(lambda leaf: leaf[None], point)
    )


def _floats(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _describe(value: Any, rules: _Rules) -> Hashable:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        known = _described[rules is not None]
        if value not in known:
            jaxpr: Any = getattr(value, "jaxpr", value)
            constants = tuple(map(_describe_array, getattr(value, "consts", ())))
            known[value] = _Key((_describe_jaxpr(jaxpr, rules), constants))
        return known[value]
    if isinstance(value, tuple | list):
        return tuple(_describe(each, rules) for each in value)
    if type(value).__name__ == "Flatten" and type(value).__module__.startswith("equinox."):
        # New in each of Equinox's primitives, where it only notes the structure of the result.
        return _describe(getattr(value, "treedef_out", object()), rules)
    try:
        hash(value)
    except Exception:
        return object()  # Equal to nothing, so it costs a compilation and is never stale.
    return value


def _describe_array(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        return np.asarray(value).tobytes()
    is_known = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if is_known and value.size <= _READ_ENTRIES and value.is_fully_addressable:
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        with jax.core.eval_context():
            return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    return _Key(id(value), value)  # It cannot change, and is kept so that its id stays its own.
