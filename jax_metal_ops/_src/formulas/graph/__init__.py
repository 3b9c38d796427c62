"""A traced function as a graph of JAX's primitives, which can be compared, cut up and run again."""

from .formula import Formula, Node, Type, expansion
from .linearity import is_linear
