"""The reductions, which give a few numbers for each line of an array."""

from . import one_pass
from .accumulations import PROD, SUM
from .crossovers import FEW_WIDE_ROWS, NO_GAIN
from .extrema import ALL, ANY, MAX, MIN, check_has_identity
from .family import Lines, Reduction, with_initial
from .moments import MEAN, STD, VAR, choose_correction
from .normalizers import LOGSUMEXP, STATISTICS, STATISTICS_WITH_GAP, shift_for, statistics_across
from .positions import ARGMAX, ARGMIN, MAX_WITH_INDEX, MIN_WITH_INDEX, index_dtype
