"""The axes to draw on, and how the user's own words are written on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# Text properties under which "$5 - $10" is a price and not a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
INK = "0.15"

_LEGEND_ROWS = 12


def open_axes(ax: Axes | None, dimensions: int = 2) -> Any:
    """Return `ax` if it has that many dimensions, or for None the axes of a new figure."""
    try:
        import matplotlib.axes
    except ImportError as error:
        raise ImportError(
            "jaxgrad.plot needs matplotlib, which is in the plot extra. "
            'Install "jaxgrad[plot]", or run pip install matplotlib.'
        ) from error
    projection = "3d" if dimensions == 3 else None
    if ax is None:
        from matplotlib import pyplot

        return pyplot.figure(layout="constrained").add_subplot(projection=projection)
    if not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"ax is {type(ax).__name__}. Pass one matplotlib Axes, or leave it out.")
    if (ax.name == "3d") != (dimensions == 3):
        raise ValueError(
            f"ax is not {dimensions}-D, and this picture is. "
            f"Pass figure.add_subplot(projection={projection!r}), or leave ax out."
        )
    return ax


def name_axes(ax: Axes, names: Sequence[str]) -> None:
    """Label x, y and any z."""
    for axis, name in zip("xyz", names, strict=False):
        getattr(ax, f"set_{axis}label")(name, **LITERAL)


def add_legend(ax: Axes, artists: Mapping[str, Artist], title: str = "") -> None:
    """Add these entries to the legend of `ax`, each under exactly its name."""
    old = ax.get_legend()
    kept: Any = zip(old.get_texts(), old.legend_handles, strict=True) if old else ()
    entries: dict[str, Any] = {text.get_text(): handle for text, handle in kept} | dict(artists)
    if not entries:
        return
    # The names go in afterwards, because matplotlib drops one that starts with an underscore.
    legend = ax.legend(
        list(entries.values()),
        ["entry"] * len(entries),
        loc="best",
        title=title,
        fontsize="small",
        title_fontsize="small",
        ncols=-(-len(entries) // _LEGEND_ROWS),
    )
    for text, name in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **LITERAL)


def frame_around(points: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and high corners of a box round these rows, with a margin on every side."""
    low, high = points.min(axis=0), points.max(axis=0)
    spans = np.where(high > low, high - low, np.maximum(np.abs(low), 1))
    return low - margin * spans, high + margin * spans
