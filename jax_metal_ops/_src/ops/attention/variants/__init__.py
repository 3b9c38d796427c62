"""What a call needs for score and mask functions, and for dropout."""

from . import dropout, tracing
from .dropout import Dropout
from .functions import GROUPS, OF_KEY, POSITIONS, Fields, Functions, compiled
