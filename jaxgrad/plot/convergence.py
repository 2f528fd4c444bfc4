"""`convergence`: the value of a run against its steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxgrad.optimize.result import Result
from jaxgrad.plot.canvas import add_legend, name_axes, open_axes
from jaxgrad.plot.inputs import drawable, marker_for, named_runs, sample_steps, trace_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Values that differ by more than this factor would lie flat on a linear axis.
_WIDE_RANGE = 100


class _LossCurve(NamedTuple):
    values: np.ndarray
    unit: str
    measure: str


def convergence(result_or_model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the value at each step, on a log scale if it spans more than two decades.

    Args:
        result_or_model: A `Result` with a trace, or a fitted `LogisticRegression`, whose mean
            log-likelihood is drawn. A list or a dict of them gives a line each, and a legend.
        ax: The axes to draw on. By default, those of a new figure.
    """
    runs = named_runs("result_or_model", result_or_model)
    histories = {name: _history(run) for name, run in runs.items()}
    axes = open_axes(ax)
    lines = {}
    for name, (values, _, _) in histories.items():
        steps = sample_steps(len(values))
        (lines[name],) = axes.plot(steps, values[steps], marker=marker_for(len(steps)))
    values, units, measures = zip(*histories.values(), strict=True)
    _choose_scale(axes, values)
    axes.locator_params("x", integer=True)
    name_axes(axes, [" or ".join(dict.fromkeys(words)) for words in (units, measures)])
    add_legend(axes, {name: line for name, line in lines.items() if name})
    return axes


def _history(run: object) -> _LossCurve:
    if isinstance(run, Result):
        return _LossCurve(drawable(trace_of("result_or_model", run).value), "step", "value")
    if not hasattr(run, "log_likelihoods_"):
        raise TypeError(
            f"result_or_model is a {type(run).__name__} with no history. Pass the Result of a "
            "solver, or a LogisticRegression after its fit; of a pipeline, pass pipeline[-1]."
        )
    unit = "epoch" if getattr(run, "solver", None) == "sgd" else "step"
    return _LossCurve(drawable(run.log_likelihoods_), unit, "mean log-likelihood")


def _choose_scale(ax: Axes, runs: tuple[np.ndarray, ...]) -> None:
    values = np.concatenate(runs)
    sizes = np.abs(values[np.abs(values) > 0])
    if not sizes.size:
        return
    # Of all the lines on the axes, since a log scale would hide an earlier one that is negative.
    low, high = ax.dataLim.intervaly
    # A run that crosses zero passes small values by chance, so its start is the yardstick.
    small = sizes[0] if low < 0 < high else sizes.min()
    if low < 0 and (sizes.max() > _WIDE_RANGE * small or ax.get_yscale() == "log"):
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(small)))
        ax.locator_params("y", numticks=9)
    elif sizes.max() > _WIDE_RANGE * small:
        ax.set_yscale("log")
