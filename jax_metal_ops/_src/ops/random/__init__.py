"""The fills that draw from a random key."""

from . import keys
from .floats import NORMAL, UNIFORM, unusual_mode
from .integers import randint
from .unique import unique
