"""Selection of the largest entries of each row."""

from .selection import check_k, top_k
