"""Decides which implementation runs a call, and says why."""

from jax_metal_ops._src.dispatch import crossovers, producers, settings
from jax_metal_ops._src.dispatch.candidates import KERNELS, NAMED, judge_kernel, mps, xla
from jax_metal_ops._src.dispatch.crossovers import Crossovers, Verdict, Work
from jax_metal_ops._src.dispatch.decision import Candidate, Request, decide
from jax_metal_ops._src.dispatch.records import MARK, Record, record, recording

__all__ = [
    "KERNELS",
    "MARK",
    "NAMED",
    "Candidate",
    "Crossovers",
    "Record",
    "Request",
    "Verdict",
    "Work",
    "crossovers",
    "decide",
    "judge_kernel",
    "mps",
    "producers",
    "record",
    "recording",
    "settings",
    "xla",
]
