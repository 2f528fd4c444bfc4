"""One file for each type of data: its distance and its average."""
