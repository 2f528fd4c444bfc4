"""Benchmarks: jaxgrad beside textbook NumPy and the installed peers. Run `python -m bench`."""
