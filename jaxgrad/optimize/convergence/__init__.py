"""When a run ends: the stop test, divergence, and what counts as a root."""
