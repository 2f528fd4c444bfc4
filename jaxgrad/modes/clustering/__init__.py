"""From rows to clusters: basins in the neighbour graph, joined unless a valley parts them."""
