"""Mode shift: gradient ascent on the density of a set of points."""

from jaxgrad.modes.shift import Shift, mode_shift

__all__ = ["Shift", "mode_shift"]
