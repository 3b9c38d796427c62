"""The cross-entropy losses over a vocabulary."""

from .cross_entropy import cross_entropy
from .labels import Targets
from .linear import linear_cross_entropy
