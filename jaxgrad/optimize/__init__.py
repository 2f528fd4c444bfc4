"""The stepper, its methods and stop rules, and the public solvers that are built on it."""
