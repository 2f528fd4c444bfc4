"""The device and its tuning, compiled programs and their cache, users' functions, and threads."""
