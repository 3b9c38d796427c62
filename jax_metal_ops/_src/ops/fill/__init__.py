"""The fills, which write each element as a function of its index."""

from . import fields
from .family import Fill, FillParams, Operands, Output, checked_output, first_line_axis
from .fields import ELEMENTWISE, Words, is_elementwise
from .full import full
from .patterns import SPARSIFY, TRIG
from .sequence import SEQUENCE
