"""`python -m bench.nist FOLDER`: solve NIST's nonlinear regression problems at default settings.

FOLDER holds the 27 `.dat` files of the Statistical Reference Datasets, each with two starts.
An unsolved run that claims success is "elsewhere" if it is at another stationary point.
"""

import argparse
import ast
import operator
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxgrad as jg

# A run is solved when every parameter has this many right digits. float32 holds 7 in all.
_DIGITS = {"float64": 4, "float32": 2}

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_NAMES = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}


class Dataset(NamedTuple):
    name: str
    residuals: Callable[[jax.Array], jax.Array]
    starts: np.ndarray
    certified: np.ndarray
    std_err: np.ndarray

    def squares(self, parameters: jax.Array) -> jax.Array:
        return jnp.square(self.residuals(parameters)).sum()


def read(path: Path) -> Dataset:
    """Read a problem, its model too, from the text of its file."""
    text = path.read_text()
    left, right = re.findall(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text, re.S | re.M)[0]
    formula = " ".join(f"({right}) - {left}".split()).replace("[", "(").replace("]", ")")
    tree = ast.parse(formula, mode="eval").body
    table = np.array([line.split() for line in re.findall(r"^\s*b\d+ =(.*)", text, re.M)], float)
    header, *lines = text.rsplit("Data:", 1)[1].strip().splitlines()
    columns = dict(zip(header.split(), np.loadtxt(lines).T, strict=True))

    def residuals(parameters: jax.Array) -> jax.Array:
        names = {f"b{index + 1}": value for index, value in enumerate(parameters)}
        data = {name: jnp.asarray(column, parameters.dtype) for name, column in columns.items()}
        return _calculate(tree, _NAMES | data | names)

    return Dataset(path.stem, residuals, table[:, :2].T, table[:, 2], table[:, 3])


def digits(found: Any, certified: np.ndarray) -> float:
    """Return how many digits of the worst entry are right."""
    error = np.abs(np.asarray(found, float) / certified - 1).max()
    return float(-np.log10(max(error, 1e-16))) if np.isfinite(error) else 0.0


def _calculate(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_calculate(operand, names))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_calculate(left, names), _calculate(right, names))
        case ast.Call(function, [argument]):
            return _calculate(function, names)(_calculate(argument, names))
    raise ValueError(f"The model has a term that cannot be read: {ast.unparse(node)}")


def _ours(result: jg.Result) -> tuple[Any, bool]:
    return result.x, bool(result.converged)


def _theirs(result: scipy.optimize.OptimizeResult) -> tuple[Any, bool]:
    return result.x, result.success


_SOLVERS: dict[str, Callable[[Dataset, np.ndarray], tuple[Any, bool]]] = {
    "jaxgrad least_squares": lambda data, x0: _ours(
        jg.least_squares(data.residuals, jnp.asarray(x0))
    ),
    "jaxgrad minimize": lambda data, x0: _ours(jg.minimize(data.squares, jnp.asarray(x0))),
    "SciPy least_squares, lm": lambda data, x0: _theirs(
        scipy.optimize.least_squares(
            jax.jit(data.residuals), x0, jax.jit(jax.jacfwd(data.residuals)), method="lm"
        )
    ),
    "SciPy BFGS": lambda data, x0: _theirs(
        scipy.optimize.minimize(jax.jit(jax.value_and_grad(data.squares)), x0, jac=True)
    ),
}


def _is_stationary(data: Dataset, x: Any, wanted: int) -> bool:
    """Whether a float64 polish of `x`, by a solver of SciPy's, finds nothing to improve."""
    with jax.enable_x64(True):
        x = np.asarray(x, float)
        residuals, jacobian = jax.jit(data.residuals), jax.jit(jax.jacfwd(data.residuals))
        polished = scipy.optimize.least_squares(
            residuals, x, jacobian, method="lm", xtol=1e-15, ftol=1e-15, gtol=1e-15, max_nfev=5000
        )
        return 2 * polished.cost >= (1 - 10.0**-wanted) * float(data.squares(jnp.asarray(x)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.nist", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=_DIGITS, default="float64")
    parser.add_argument("--only", default="", help="run the solvers whose name has this text")
    options = parser.parse_args()
    datasets = [read(path) for path in sorted(options.folder.glob("*.dat"))]
    if not datasets:
        parser.error(f"{options.folder} has no .dat files")
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    warnings.simplefilter("ignore")
    wanted = _DIGITS[options.dtype]

    print(f"{options.dtype}: {2 * len(datasets)} runs, solved at {wanted} digits\n")
    print(
        "| | solved | of those, not claimed | claimed elsewhere | claimed falsely |\n|" + "---|" * 5
    )
    for name, solver in _SOLVERS.items():
        if options.only not in name:
            continue
        solved, unclaimed, elsewhere, false = 0, 0, [], []
        for data in datasets:
            for number, x0 in enumerate(data.starts, 1):
                x, claimed = solver(data, x0)
                if digits(x, data.certified) >= wanted:
                    solved, unclaimed = solved + 1, unclaimed + (not claimed)
                elif claimed:
                    kind = elsewhere if _is_stationary(data, x, wanted) else false
                    kind.append(f"{data.name}/{number}")
        lists = (f"{len(runs)} {', '.join(runs)}".strip() for runs in (elsewhere, false))
        print(f"| {name} | {solved} | {unclaimed} | {' | '.join(lists)} |", flush=True)
    if options.only in "jaxgrad least_squares":
        fits = (
            jg.least_squares(each.residuals, jnp.asarray(each.starts[1]), covariance=True)
            for each in datasets
        )
        short = [
            f"{data.name} ({right:.1f})"
            for data, fit in zip(datasets, fits, strict=True)
            if (right := digits(fit.std_err, data.std_err)) < wanted
        ]
        print(f"\nStandard errors with fewer right digits: {', '.join(short) or 'none'}.")


if __name__ == "__main__":
    main()
