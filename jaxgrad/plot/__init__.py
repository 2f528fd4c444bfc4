"""Pictures of results. Each function takes `ax=`, returns the axes and never calls `show`.

Matplotlib is loaded by the first call, so this package imports without it.
"""

from jaxgrad.plot.boundary import decision_boundary
from jaxgrad.plot.history import convergence
from jaxgrad.plot.paths import descent
from jaxgrad.plot.trails import shift

__all__ = ["convergence", "decision_boundary", "descent", "shift"]
