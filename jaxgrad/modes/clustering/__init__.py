"""From shifted points to clusters: basins of attraction, merged by their persistence."""
