"""Whether the solvers' verdicts are true, on generated problems with known answers."""
