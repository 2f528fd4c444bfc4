"""The solvers "auto", "gd" and "sgd", and the parts that they share."""
