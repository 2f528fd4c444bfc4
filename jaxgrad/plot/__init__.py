"""Pictures of results. Each function takes `ax=`, returns the axes and never calls `show`.

Matplotlib is loaded by the first call, so this package imports without it.
"""

from jaxgrad.plot.clusters import clusters
from jaxgrad.plot.convergence import convergence
from jaxgrad.plot.decision_boundary import decision_boundary
from jaxgrad.plot.descent import descent
from jaxgrad.plot.path import path
from jaxgrad.plot.shift import shift

__all__ = ["clusters", "convergence", "decision_boundary", "descent", "path", "shift"]
