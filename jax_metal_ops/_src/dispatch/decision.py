"""The one function that decides what runs a call.

An op lists its candidates in order. Each has a test that accepts or refuses the call, and says
why. `decide` takes the first candidate that accepts, and `explain` prints the reasons.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jax_metal_ops._src.backends import CustomCall
from jax_metal_ops._src.typing import Choice

from .crossovers import Verdict, Work

Form = TypeVar("Form")


@dataclasses.dataclass(frozen=True)
class Request:
    """All that a candidate's test may know about a call, at the time that it is lowered."""

    implementation: Choice  # The caller names this one, or leaves the choice to us with None.
    platforms: tuple[str, ...]  # Only an exported program can have more than one.
    is_exported: bool
    is_for_one_device: bool
    would_gather: bool  # Devices would have to gather a sharded array to run a kernel on it.
    is_computed: bool  # XLA could fuse the op with its neighbour, and never store the array.
    is_empty: bool
    dtypes: Sequence[np.dtype]  # A device needs kernels for all of these.
    # Given whether the kernel would run on a GPU, this names anything that the kernel lacks.
    unsupported: Callable[[bool], str | None]
    # The last two need static sizes, which every program has unless it is exported.
    work: Callable[[], Work]
    custom_call: Callable[[], CustomCall]


class Candidate(NamedTuple, Generic[Form]):
    """One way to run an op."""

    # The name that `explain` gives. It is None for a form that only rewrites the call in terms of
    # other ops, since each of those makes its own decision.
    implementation: str | None
    # The test gives None if the candidate does not apply at all, as CUDA does not on a Mac.
    test: Callable[[Request], Verdict | None]
    # A function in JAX that computes the op, or None if the candidate is our own kernel.
    form: Form | None = None


def decide(candidates: Sequence[Candidate[Form]], request: Request) -> tuple[Candidate[Form], str]:
    """Gives the first candidate that accepts the call, and all the reasons given up to then."""
    reasons = []
    for candidate in candidates:
        if verdict := candidate.test(request):
            reasons.append(verdict.reason)
            if verdict.accepts:
                return candidate, "; ".join(dict.fromkeys(filter(None, reasons)))
    raise AssertionError(f"an op's last candidate must accept every call: {reasons}")
