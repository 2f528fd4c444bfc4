"""The methods that choose where to evaluate next: one algorithm a file."""
