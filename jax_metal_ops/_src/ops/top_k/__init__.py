"""The largest entries of each line."""
