"""Each library's ways of computing a case. The fastest of a library's ways counts."""

from collections.abc import Iterable
from typing import Any

from jax_metal_ops._src.tools.bench import arrays, fills, tokens
from jax_metal_ops._src.tools.bench.calls import Call
from jax_metal_ops._src.tools.bench.cases import Case

_OURS = {"ours": None, "cpu": "cpu", "metal": "metal"}


def ways(case: Case, names: Iterable[str]) -> dict[str, list[Call]]:
    """Leaves out a peer that has no way. "cpu" and "metal" are ours, with that implementation."""
    family: Any = {"array": arrays, "fill": fills, "tokens": tokens}[case.family]
    operand = family.operand(case)
    found = {}
    for name in names:
        if name in _OURS:
            found[name] = family.ours(case, operand, _OURS[name])
        elif name in family.PEERS:
            found[name] = family.PEERS[name](case, operand)
    return found
