"""The methods that choose where to evaluate next: one algorithm a file."""

# These accept every step, so they can go uphill. The others search for a lower point.
FIXED_RATE_METHODS = ("fixed_gd", "optax")
