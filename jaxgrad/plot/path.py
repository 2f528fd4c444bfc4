"""`path`: the coefficients of a cross-validated fit against its penalty."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgrad.plot.canvas import INK, add_legend, name_axes, open_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# As many as the default cycle has colours.
_NAMED = 10
# More lines only fill the same band around zero.
_MOST_LINES = 2000


def path(cv: Any, *, ax: Axes | None = None) -> Axes:
    """Draw each coefficient against `alpha`, with a dashed line at the one chosen.

    The ten that are largest at `alpha_` are coloured and named, and the others are grey.

    Args:
        cv: A fitted `LogisticRegressionCV`.
        ax: The axes to draw on. By default, those of a new figure.
    """
    if not hasattr(cv, "coef_path_"):
        raise TypeError(
            f"cv is a {type(cv).__name__} with no coef_path_. Pass a LogisticRegressionCV after "
            "its fit, and fit one stored by 0.1.0 again; of a pipeline, pass pipeline[-1]."
        )
    names, curves = list(cv.coef_names_), cv.coef_path_.reshape(len(cv.alphas_), -1)
    if len(cv.classes_) > 2:
        names = [f"{label}: {name}" for label in cv.classes_ for name in names]
    # Ties, such as the zeros of a lasso, go by their size anywhere on the path.
    order = np.lexsort((-np.abs(curves).max(axis=0), -np.abs(cv.coef_).ravel()))
    axes, marker = open_axes(ax), "o" if len(curves) == 1 else None
    lines = {
        names[j]: axes.plot(cv.alphas_, curves[:, j], marker=marker)[0]
        for j in np.sort(order[:_NAMED])
    }
    if len(others := order[_NAMED:_MOST_LINES]):
        axes.plot(cv.alphas_, curves[:, others], color="0.8", lw=0.8, marker=marker, zorder=1)
    chosen = axes.axvline(cv.alpha_, color=INK, linestyle="--", linewidth=1)
    axes.set_xscale("log")
    name_axes(axes, ["alpha", "coefficient"])
    add_legend(axes, lines | {f"alpha_ = {cv.alpha_:.3g}": chosen})
    return axes
