"""Selection of the largest entries of each row."""

from .selection import top_k
