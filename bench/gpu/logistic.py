"""Logistic regression on data already on the device, beside PyTorch and the card's limit."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad as jg
from bench import logistic, tables
from bench.logistic_peers import EQUAL
from bench.timing import Case, Contender

_COLUMNS, _BATCH, _BLOCKS = 128, 4096, 40
# PyTorch's L-BFGS gets this many steps. If it is still short, its ratio is a lower bound.
_TORCH_STEPS = 300
_HAS_TORCH = importlib.util.find_spec("torch") is not None


@functools.partial(jax.jit, static_argnums=0)
def _generate(rows: int) -> tuple[jax.Array, jax.Array]:
    coef = jax.random.normal(jax.random.key(0), (_COLUMNS,)) * 2 / _COLUMNS**0.5

    def block(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        cells, noise = jax.random.split(key)
        X = jax.random.normal(cells, (rows // _BLOCKS, _COLUMNS)) @ tables.mixing(_COLUMNS)
        return X, (X * coef).sum(axis=1) - 0.5 > jax.random.logistic(noise, (len(X),))

    X, y = jax.lax.map(block, jax.random.split(jax.random.key(1), _BLOCKS))
    return X.reshape(-1, _COLUMNS), y.ravel().astype(jnp.int32)


def _data(scale: float) -> tuple[jax.Array, jax.Array, str]:
    X, y = _generate(max(int(20_000_000 * scale), 2 * _BATCH))
    return X, y, f"{len(X):,} × {_COLUMNS} float32"


@jax.jit
def _in_float64(X: jax.Array, y: jax.Array, coef: jax.Array, intercept: jax.Array) -> Any:
    """The loss and its gradient by `coef`, written out plainly."""

    def block(rows: tuple[jax.Array, jax.Array]) -> Any:
        X, y = rows[0].astype(jnp.float64), rows[1]
        margins = X @ coef + intercept
        return (jnp.logaddexp(0, margins) - y * margins).sum(), (jax.nn.sigmoid(margins) - y) @ X

    losses, gradients = jax.lax.map(
        block, (X.reshape(_BLOCKS, -1, _COLUMNS), y.reshape(_BLOCKS, -1))
    )
    return losses.sum(), gradients.sum(axis=0)


def _objective(X: jax.Array, y: jax.Array, model: Any) -> float:
    coef, intercept = model if isinstance(model, tuple) else (model.coef_[0], model.intercept_[0])
    coef = np.asarray(coef, np.float64)
    with jax.enable_x64(True):
        return float(_in_float64(X, y, coef, np.float64(intercept))[0]) + coef @ coef / 2


def _excess(X: jax.Array, y: jax.Array) -> Callable[[Any], float]:
    @functools.cache
    def optimum() -> float:
        return _objective(X, y, jg.LogisticRegression(tol=1e-11).fit(X, y))

    return lambda model: _objective(X, y, model) / optimum() - 1


class _TorchModel:
    """The same objective in PyTorch, on the same memory."""

    def __init__(self, X: jax.Array, y: jax.Array) -> None:
        import torch

        self.X, self.y = torch.from_dlpack(X), torch.from_dlpack(y).float()
        self.coef = torch.zeros(_COLUMNS, device=self.X.device, requires_grad=True)
        self.intercept = torch.zeros((), device=self.X.device, requires_grad=True)
        self.parameters = [self.coef, self.intercept]

    def backward(self, rows: Any = slice(None)) -> Any:
        from torch.nn.functional import binary_cross_entropy_with_logits

        self.coef.grad = self.intercept.grad = None
        loss = binary_cross_entropy_with_logits(
            self.X[rows] @ self.coef + self.intercept, self.y[rows]
        ) + self.coef @ self.coef / (2 * len(self.X))
        loss.backward()
        return loss.detach()

    def answer(self) -> tuple[np.ndarray, float]:
        return self.coef.detach().cpu().numpy(), self.intercept.item()


def gradient_case(scale: float) -> Case:
    X, y, shape = _data(scale)
    coef, half = np.linspace(-0.1, 0.1, _COLUMNS), X[: len(X) // 2]
    with jax.enable_x64(True):
        truth = np.asarray(_in_float64(X, y, coef, np.float64(0))[1])

    def error(grad: np.ndarray) -> float:
        return np.linalg.norm(grad - truth) / np.linalg.norm(truth)

    def plain(coef: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        return -len(X) * jg.logistic.log_likelihood(coef, 0.0, X, y)

    plain_gradient, on_device = jax.jit(jax.grad(plain)), jnp.asarray(coef, jnp.float32)
    contenders = [
        Contender("jaxgrad", logistic.one_pass(X, y, coef), error),
        Contender(
            "a copy that moves as many bytes",
            functools.partial(jax.jit(jnp.negative), half),
            target=0.8,
        ),
        Contender("the sum of `X`", functools.partial(jax.jit(jnp.sum), X), target=0.8),
        Contender("plain `jax.grad`", lambda: plain_gradient(on_device, X, y), error),
    ]
    return Case(
        f"Logistic value and gradient, {shape}", "relative error of the gradient", contenders
    )


def fit_case(scale: float) -> Case:
    X, y, shape = _data(scale)
    error = _excess(X, y)

    def lbfgs(steps: int) -> Any:
        import torch

        model = _TorchModel(X, y)
        options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS(model.parameters, max_iter=steps, **options).step(model.backward)
        return model.answer()

    def contenders() -> Iterator[Contender]:
        yield Contender("jaxgrad", lambda: jg.LogisticRegression().fit(X, y), error)
        if _HAS_TORCH:
            steps = 16
            while error(lbfgs(steps)) > EQUAL and steps < _TORCH_STEPS:
                steps += steps // 4
            yield Contender(
                f"PyTorch L-BFGS, {steps} steps", functools.partial(lbfgs, steps), error, 5
            )

    return Case(f"A whole logistic fit, {shape}, correlated", logistic.EXCESS, contenders())


def epoch_case(scale: float) -> Case:
    X, y, shape = _data(scale)
    error = _excess(X, y)

    def loop() -> Any:
        import torch

        model = _TorchModel(X, y)
        optimiser = torch.optim.SGD(model.parameters, lr=0.1)
        for rows in torch.randperm(len(X), device=model.X.device).split(_BATCH):
            model.backward(rows)
            optimiser.step()
        return model.answer()

    ours = jg.LogisticRegression(solver="sgd", batch_size=_BATCH, max_iter=1, random_state=0)
    contenders = [Contender("jaxgrad", lambda: ours.fit(X, y), error)]
    contenders += [Contender("a PyTorch loop", loop, error, 5)] * _HAS_TORCH
    return Case(f"An epoch of batches of {_BATCH:,}, {shape}", logistic.EXCESS, contenders)


CASES = {
    "logistic-gradient": gradient_case,
    "logistic-fit": fit_case,
    "logistic-epoch": epoch_case,
    "logistic-upload": logistic.ascent_case,
}
