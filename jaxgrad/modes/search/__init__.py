"""Exact neighbour search. A search only decides which reference rows a point must see."""
