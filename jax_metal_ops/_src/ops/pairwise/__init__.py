"""Reductions of a user's formula over all pairs of two sets of points.

A call goes through these files in order. `array.py` traces the formula. `reductions.py` and
`normalizers.py` write each public function in terms of the four ops in `ops.py`. `primitive.py`
gives those their batching and derivatives. `lowering.py` then splits a call over the devices,
gives it a better grid with `regrouping.py`, and chooses between `kernels.py` and the XLA form in
`blocks.py`.
"""

from .array import PairwiseArray, pairwise
from .normalizers import softmax
from .reductions import suiting, top_k
