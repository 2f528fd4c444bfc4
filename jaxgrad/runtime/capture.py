"""Turn a Python function into a pytree, so that compiled code is reused with new values.

`jax.jit` knows a function by its identity: a new lambda compiles again, and an old one answers
from the values that it closed over when it was first traced. Here a function is traced on every
call. Its arrays and numbers become operands, and only the structure of what is left picks the
compiled program. What JAX caches inside the function, such as the trace of a jitted callee, stays
as stale as under a new `jax.jit`.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

# Of the parameters of a custom derivative only this one says the same on every trace.
_CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
_CUSTOM_BODY = "call_jaxpr"

# JAX keeps the jaxprs of jitted functions, its own among them, so each is described only once.
_described: weakref.WeakKeyDictionary[Any, "_Key"] = weakref.WeakKeyDictionary()


class _Key:
    """A description that is hashed once, and an `item` that it stands for."""

    def __init__(self, description: Hashable, item: Any = None) -> None:
        self.description, self.item, self._hash = description, item, hash(description)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.description == other.description


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of arguments with fixed shapes, whose leaves are the values that it uses."""

    arrays: list[Array]
    # One vector for each type: a transfer costs the same for one number as for many.
    numbers: dict[str, Array]
    program: _Key = dataclasses.field(metadata={"static": True})

    @property
    def reverse_only(self) -> bool:
        """Whether it calls a `jax.custom_vjp` function, which forward mode cannot pass."""
        return _has_custom_vjp(self.program.item[0])

    def __call__(self, *args: Any) -> Any:
        jaxpr, outputs = self.program.item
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


def capture(function: Callable[..., Any], *args: Any) -> tuple[Captured, Any]:
    """Trace `function` for arguments shaped like `args`; also return the shapes of its result."""
    # The wrapper is new each time, or JAX would answer from its own cache of traces.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    numbers: dict[str, list[Any]] = {}
    outputs = jax.tree.structure(shapes)
    description = _describe_jaxpr(closed.jaxpr, (), numbers), outputs
    vectors = {dtype: np.array(values, dtype) for dtype, values in numbers.items()}
    # JAX reuses its float32 copy of a NumPy array, stale or not, for as long as that copy lives.
    # So neither the program, which is cached, nor the arrays may keep it alive.
    bare = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    arrays = [np.array(each) if isinstance(each, np.ndarray) else each for each in closed.consts]
    program = _Key(description, (bare, outputs))
    return Captured(arrays, vectors, program), shapes  # type: ignore[arg-type]


def _has_custom_vjp(jaxpr: core.Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        # Under `jax_custom_vjp3` and its like, the rule is an object that holds its own trace.
        rule: Any = equation.params.get("_prim")
        inner = [rule.traced.jaxpr] if hasattr(rule, "traced") else []
        if (
            equation.primitive.name == "custom_vjp_call"
            or type(rule).__name__.startswith("CustomVJP")
            or any(map(_has_custom_vjp, [*inner, *core.jaxprs_in_params(equation.params)]))
        ):
            return True
    return False


def _is_operand(atom: Any, equation: core.JaxprEqn, index: int) -> bool:
    # A constant exponent stays one: XLA turns it into a product or a root, many times faster.
    is_exponent = equation.primitive.name == "pow" and index == 1
    return isinstance(atom, core.Literal) and not np.ndim(atom.val) and not is_exponent


def _describe_jaxpr(
    jaxpr: core.Jaxpr, rules: tuple[str, ...], numbers: dict[str, list[Any]] | None = None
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


def _describe_parameters(equation: core.JaxprEqn, rules: tuple[str, ...]) -> Hashable:
    """`rules` names the custom derivatives being described, as a rule may call its own function."""
    if equation.primitive.name not in _CUSTOM_RULES:
        return tuple((key, _describe(value, rules)) for key, value in equation.params.items())
    body = equation.params[_CUSTOM_BODY]
    name = body.jaxpr.debug_info.func_src_info
    if name in rules:
        return _describe(body, rules)
    return _describe(body, rules), _describe(_trace_derivative(equation), (*rules, name))


def _trace_derivative(equation: core.JaxprEqn) -> core.ClosedJaxpr:
    """Return what a custom rule computes: the rule is Python, and may close over anything."""
    inputs: list[Any] = [core.Var(atom.aval) for atom in equation.invars]
    info = equation.params[_CUSTOM_BODY].jaxpr.debug_info
    alone = core.Jaxpr(
        [], inputs, equation.outvars, [equation.replace(invars=inputs)], equation.effects, info
    )
    fixed = equation.params["num_consts"]

    def pull_back(*values: Array) -> Any:
        def outputs(*varied: Array) -> list[Array]:
            results = jax.core.eval_jaxpr(alone, [], *values[:fixed], *varied)
            return [each for each in results if jnp.issubdtype(each.dtype, jnp.inexact)]

        results, backward = jax.vjp(outputs, *values[fixed:])
        return [each for each in backward(results) if each.dtype != jax.dtypes.float0]

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in inputs]  # type: ignore
    return jax.make_jaxpr(pull_back)(*shapes)


def _describe(value: Any, rules: tuple[str, ...]) -> Hashable:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        if value not in _described:
            jaxpr: Any = getattr(value, "jaxpr", value)
            constants = tuple(map(_describe_array, getattr(value, "consts", ())))
            _described[value] = _Key((_describe_jaxpr(jaxpr, rules), constants))
        return _described[value]
    if isinstance(value, tuple | list):
        return tuple(_describe(each, rules) for each in value)
    try:
        hash(value)
    except TypeError:
        return object()  # Equal to nothing, so it costs a compilation and is never stale.
    return value


def _describe_array(value: Any) -> Hashable:
    if isinstance(value, jax.Array):
        return _Key(id(value), value)  # It cannot change, and is kept so that its id stays its own.
    return np.asarray(value).tobytes()
