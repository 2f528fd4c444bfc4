"""Textbook NumPy for each job: the baselines that are timed, and the oracles of the tests."""
