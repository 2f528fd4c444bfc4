"""Generated data with known clusters. Each family returns rows and labels, with -1 for noise."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

Labelled = tuple[np.ndarray, np.ndarray]


def _labels(rng: Generator, rows: int, count: int, evenness: float) -> np.ndarray:
    return rng.choice(count, rows, p=rng.dirichlet(np.full(count, evenness)))


def _with_noise(rng: Generator, X: np.ndarray, y: np.ndarray, share: float) -> Labelled:
    margin = 0.05 * np.ptp(X, axis=0)
    shape = int(share * len(X)), X.shape[1]
    noise = rng.uniform(X.min(axis=0) - margin, X.max(axis=0) + margin, shape)
    return np.vstack([X, noise]), np.concatenate([y, np.full(len(noise), -1)])


def blobs(rng: Generator) -> Labelled:
    """Blobs of unequal size and spread, round or tilted, with normal, heavy or no tails."""
    columns, count = rng.choice([2, 2, 2, 3, 5]), rng.choice([2, 3, 5, 8, 15, 30])
    y = _labels(rng, count * rng.choice([50, 120, 300, 1000 if count < 9 else 100]), count, 5)
    spreads = np.exp(rng.normal(0, rng.choice([0, 0.4]), count))
    centres, gap = np.zeros((count, columns)), rng.uniform(1.8, 3.2)
    for j in range(1, count):
        step = rng.normal(0, 0.3, columns)
        while (
            np.linalg.norm(centres[:j] - centres[j], axis=1) < gap * (spreads[:j] + spreads[j])
        ).any():
            centres[j] += step
    X, tails, tilt = rng.normal(size=(len(y), columns)), rng.integers(4), rng.choice([0, 0.4])
    if tails == 0:
        X /= np.sqrt(rng.chisquare(4, (len(y), 1)) / 3)
    elif tails == 1:
        X *= 1.7 * rng.random((len(y), 1)) ** (1 / columns) / np.linalg.norm(X, axis=1)[:, None]
    for j in range(count):
        turn = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
        X[y == j] = X[y == j] * np.exp(tilt * rng.uniform(-1.5, 0.7, columns)) @ turn
    return _with_noise(rng, X * spreads[y, None] + centres[y], y, rng.choice([0, 0, 0.1]))


def tables(rng: Generator) -> Labelled:
    """A few hundred rows of skewed, correlated measurements in unequal units."""
    columns, count = rng.choice([4, 7, 13, 30]), rng.choice([2, 2, 3, 3, 5])
    y = _labels(rng, rng.choice([150, 250, 600]), count, 8)
    factors = rng.normal(size=(len(y), columns)) * np.arange(1, columns + 1) ** -rng.uniform(0.3, 1)
    factors *= np.exp(rng.normal(0, 0.25, count))[y, None]
    centres = rng.normal(size=(count, columns)) / np.arange(1, columns + 1)
    nearest = np.sort(np.linalg.norm(centres[:, None] - centres, axis=2), axis=1)[:, 1]
    X = factors + centres[y] * rng.uniform(3, 4.5) / np.median(nearest)
    X = X @ np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    return np.exp(0.25 * X / X.std()) * np.exp(rng.normal(0, rng.choice([0, 0.7]), columns)), y


def _thin(rng: Generator, rows: int, noise: float, even: bool = False) -> Labelled:
    kind, count = rng.integers(5), rng.integers(2, 5)
    y, t = rng.integers(2 if kind == 4 else count, size=rows), rng.random(rows)
    for shape in range(count * even):
        t[y == shape] = np.linspace(0, 1, (y == shape).sum(), endpoint=False)
    if kind == 0:  # Rings.
        z = (1 + y) * np.exp(2j * np.pi * t)
    elif kind == 1:  # Spirals.
        angle = 2 + 7 * t ** rng.choice([0.5, 1])
        z = angle * count / (2 * np.pi) * np.exp(1j * (angle + 2 * np.pi * y / count))
    elif kind == 2:  # Stripes.
        z = 10 * t + 1j * y
    elif kind == 3:  # Tracks.
        z = 10 * t + 1j * (1.6 * y + np.sin(rng.uniform(6, 16) * t + 0.2 * y))
    else:  # Moons.
        z = 2 * (np.cos(np.pi * t) + y + 1j * (-1.0) ** y * (np.sin(np.pi * t) - 0.25))
    X = np.column_stack([z.real, z.imag]) + rng.normal(0, rng.uniform(0.02, 0.12), (rows, 2))
    return _with_noise(rng, X, y, noise)


def thin(rng: Generator) -> Labelled:
    """Rings, spirals, stripes, tracks or moons, of 1,000 to 10,000 rows."""
    return _thin(rng, int(10 ** rng.uniform(3, 4)), 0)


def thin_in_noise(rng: Generator) -> Labelled:
    """The same in a uniform background."""
    return _thin(rng, int(10 ** rng.uniform(3, 4)), rng.uniform(0.05, 0.3))


def thin_and_few(rng: Generator) -> Labelled:
    """The same shapes, of 300 to 1,000 rows."""
    return _thin(rng, int(10 ** rng.uniform(2.5, 3)), 0)


def thin_and_even(rng: Generator) -> Labelled:
    """The same again, with the rows evenly spaced along each shape."""
    return _thin(rng, int(10 ** rng.uniform(2.5, 3)), 0, even=True)


def crescents(rng: Generator) -> Labelled:
    """A thick crescent, with a blob or a sparser crescent in its hollow: a few hundred rows."""
    rows, width = int(10 ** rng.uniform(2.4, 2.9)), rng.uniform(0.1, 0.2)
    y = (rng.random(rows) < rng.uniform(0.2, 0.5)).astype(int)
    z = np.exp(1j * np.pi * rng.random(rows)) * (1 + width * rng.uniform(-1.5, 1.5, rows))
    if rng.integers(2):
        z = np.where(y, 1 + 1j * (0.85 - 3 * width) - z, z)
    else:
        disc = np.sqrt(rng.random(rows)) * np.exp(2j * np.pi * rng.random(rows))
        z = np.where(y, 0.5 * disc + 1j * (0.4 - 1.5 * width - rng.uniform(0, 0.15)), z)
    return np.column_stack([z.real, z.imag]), y


def _strokes(
    rng: Generator, y: np.ndarray, points: int, wobble: float, style: np.ndarray | float = 0.0
) -> np.ndarray:
    """Curves in the plane: a class has a shape, and a row its own slant, size and wobble."""
    waves = np.cos(np.pi * np.arange(1, 6)[:, None] * np.linspace(0, 1, points))
    decay = np.array([1, 1, 0.7, 0.4, 0.3])
    shapes = rng.normal(size=(4, 2, 5))[np.arange(y.max() + 1) % 4]
    shapes += 0.7 * rng.normal(size=shapes.shape)
    amounts = wobble * np.exp(rng.normal(0, 0.25, (len(y), 1, 1)))
    curves = (shapes[y] + style + amounts * rng.normal(size=(len(y), 2, 5))) * decay @ waves
    curves = (np.eye(2) + rng.normal(0, 0.17, (len(y), 2, 2))) @ curves
    return curves / np.sqrt(np.square(curves).mean(axis=(1, 2), keepdims=True))


def _inked(curves: np.ndarray, pixels: int, pen: float) -> np.ndarray:
    ink = np.exp(-np.square((curves[..., None] - np.linspace(-2.2, 2.2, pixels)) / pen))
    return np.tanh(ink[:, 0].transpose(0, 2, 1) @ ink[:, 1]).reshape(len(curves), -1)


def glyphs(rng: Generator, pixels: int = 12, pen: float = 0.35) -> Labelled:
    """Pictures of strokes, of 12 × 12 pixels: curved manifolds in many columns."""
    y = _labels(rng, rng.choice([1500, 4000]), rng.choice([6, 10, 20]), 30)
    curves = _strokes(rng, y, 30, rng.uniform(0.2, 0.4))
    return _inked(curves, pixels, pen), y


def fine_glyphs(rng: Generator) -> Labelled:
    """The same with a fine pen on 24 × 24 pixels, so that the manifolds curve more."""
    return glyphs(rng, 24, 0.22)


def pens(rng: Generator) -> Labelled:
    """Eight points along such strokes."""
    y = _labels(rng, rng.choice([1000, 6000]), rng.choice([5, 10, 25]), 30)
    return _strokes(rng, y, 8, rng.uniform(0.25, 0.45)).reshape(len(y), -1), y


def embeddings(rng: Generator) -> Labelled:
    """Unit vectors about topics that come in related groups, each with directions of its own."""
    count, columns = rng.choice([8, 20, 60]), 96
    y = _labels(rng, count * rng.choice([60, 120]), count, 6)
    centres = rng.normal(size=(count // 4, columns))[np.arange(count) % (count // 4)]
    centres += rng.uniform(0.4, 0.9, (count, 1)) * rng.normal(size=(count, columns))
    own = np.einsum(
        "ij,ijk->ik", rng.normal(size=(len(y), 5)), rng.normal(size=(count, 5, columns))[y]
    )
    shared = rng.normal(size=(len(y), 8)) @ rng.normal(size=(8, columns))
    spread = rng.uniform(0.8, 1.3) * np.exp(rng.normal(0, 0.25, (len(y), 1)))
    X = centres[y] + spread * (0.25 * own + 0.2 * shared + 0.6 * rng.normal(size=own.shape))
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def cells(rng: Generator) -> Labelled:
    """Thirty principal components of log counts, for cell types of very unequal number."""
    count, genes = rng.choice([5, 10]), 300
    y = _labels(rng, rng.choice([700, 2500]), count, 2)
    types = rng.normal(0, 0.5, (3, genes))[np.arange(count) % 3]
    types += rng.uniform(0.15, 0.35, (count, 1)) * rng.normal(size=(count, genes))
    states = rng.normal(size=(len(y), 4)) @ rng.normal(0, 0.1, (4, genes))
    counts = rng.poisson(np.exp(types[y] + states + rng.normal(-0.5, 0.3, (len(y), 1))))
    logs = np.log1p(genes * counts / counts.sum(axis=1, keepdims=True))
    logs -= logs.mean(axis=0)
    return logs @ np.linalg.eigh(logs.T @ logs)[1][:, -30:], y


def manifolds(rng: Generator) -> Labelled:
    """Curved sheets of 2 to 8 dimensions in 60 columns, of unequal size and density, that touch."""
    count, columns = rng.choice([4, 8, 16]), 60
    y = _labels(rng, count * rng.choice([80, 300]), count, 3)
    X, gap = rng.normal(0, 0.5, (len(y), columns)), rng.uniform(0.4, 0.65)
    shared = rng.normal(size=(8, columns))
    for j in range(count):
        places = rng.normal(size=((y == j).sum(), rng.integers(2, 9)))
        axes = rng.normal(size=(8, columns)) + shared
        bends = np.sin(places @ rng.normal(0, 0.4, (places.shape[1], 8)) + rng.uniform(0, 7, 8))
        X[y == j] += np.exp(rng.normal(-0.9, 0.25)) * (bends - bends.mean(axis=0)) @ axes
        X[y == j] += gap * rng.normal(size=columns)
    return X, y


def styles(rng: Generator) -> Labelled:
    """Pictures of ten classes, each written in a few related styles, which are modes too."""
    y = _labels(rng, rng.choice([2000, 5000]), 10, 30)
    variants = rng.normal(0, rng.uniform(0.15, 0.3), (10, 4, 2, 5))
    curves = _strokes(rng, y, 30, rng.uniform(0.17, 0.3), variants[y, _labels(rng, len(y), 4, 2)])
    return _inked(curves, 12, 0.35), y


def flanks(rng: Generator) -> Labelled:
    """A few hundred rows, of which a third are a sparser group on the flank of the others."""
    columns, y = rng.choice([2, 2, 5, 30]), (rng.random(rng.choice([250, 600])) < 0.35).astype(int)
    X, spread = rng.normal(size=(len(y), columns)), rng.uniform(1.2, 2.5)
    X *= np.arange(1, columns + 1) ** -rng.uniform(0.2, 0.8) * np.where(y, spread, 1)[:, None]
    X[:, 0] += y * (1 + spread) * rng.uniform(1.4, 2.2)
    return X, y


def single(rng: Generator) -> Labelled:
    """One Gaussian, cube, tilted Gaussian or Student's t, in 1 to 200 columns."""
    shape = int(10 ** rng.uniform(2, 3.7)), rng.choice([1, 2, 2, 3, 5, 8, 15, 50, 200])
    kind = rng.integers(6)
    X = rng.uniform(size=shape) if kind < 2 else rng.normal(size=shape)
    if kind == 4:
        X *= np.arange(1, shape[1] + 1) ** -rng.uniform(0.5, 1.5)
    elif kind == 5:
        X /= np.sqrt(rng.chisquare(4, (len(X), 1)))
    return X, np.zeros(len(X), int)


FAMILIES: dict[str, Callable[[Generator], Labelled]] = {
    each.__name__: each
    for each in (
        blobs,
        tables,
        thin,
        thin_in_noise,
        thin_and_few,
        thin_and_even,
        crescents,
        glyphs,
        fine_glyphs,
        pens,
        embeddings,
        cells,
        manifolds,
        styles,
        flanks,
        single,
    )
}


def draws(name: str, count: int, seed: int) -> Iterator[Labelled]:
    """Yield `count` sets of a family, in float32."""
    for draw in range(count):
        X, y = FAMILIES[name](np.random.default_rng([seed, draw, *name.encode()]))
        yield X.astype(np.float32), y
