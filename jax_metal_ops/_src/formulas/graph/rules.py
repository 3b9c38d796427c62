"""Holds the rule of a `custom_jvp` or `custom_vjp` function as a formula of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_metal_ops._src import compat, dtypes, primitives

if TYPE_CHECKING:
    from .formula import Formula

NAMES = {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
# A formula, and the tracers that it closes over, which are its last inputs.
Traced = tuple["Formula", list[Array]]


def _inexact(variables: Sequence[Any]) -> list[int]:
    return [i for i, each in enumerate(variables) if dtypes.is_inexact(each.aval.dtype)]


class Rule:
    """The derivative of one call of a `custom_jvp` or `custom_vjp` function.

    A `custom_jvp` rule takes the operands and their tangents, and gives the results and their
    tangents. A `custom_vjp` rule takes the operands and the results' cotangents, and gives the
    results and the operands' cotangents.

    A rule usually calls its own function, so it is not traced until it is needed.
    """

    def __init__(self, eqn: Any, trace: Callable[[Callable[..., list[Array]], list[Any]], Traced]):
        self._eqn, self._trace = eqn, trace
        self.is_forward = eqn.primitive.name == "custom_jvp_call"
        self.operand_count = len(eqn.invars)
        # These are the places of the operands and of the results that have derivatives.
        self.moved = [i for i in _inexact(eqn.invars) if i >= eqn.params["num_consts"]]
        self.inexact = _inexact(eqn.outvars)
        # A formula can stand in for a plain rule. If the function closes over arrays or takes
        # symbolic zeros, what JAX does depends on which operands are differentiated, so one trace
        # is not enough.
        self.is_plain = not (eqn.params["num_consts"] or eqn.params["symbolic_zeros"])

    def _untraced(self, *arrays: Array) -> list[Array]:
        xs, linear = arrays[: self.operand_count], list(arrays[self.operand_count :])

        def call(*operands: Array) -> list[Array]:
            return compat.rebind(self._eqn.primitive, operands, self._eqn.params)

        def of_moved(*values: Array) -> tuple[list[Array], list[Array]]:
            results = primitives.of_some(call, xs, self.moved)(*values)
            return [results[i] for i in self.inexact], results

        primals = [xs[i] for i in self.moved]
        if self.is_forward:
            _, tangents, results = jax.jvp(of_moved, primals, linear, has_aux=True)
            return [*results, *tangents]
        _, pull_back, results = jax.vjp(of_moved, *primals, has_aux=True)
        return [*results, *pull_back(linear)]

    def _linear_types(self) -> list[Any]:
        if self.is_forward:
            return [self._eqn.invars[i].aval for i in self.moved]
        return [self._eqn.outvars[i].aval for i in self.inexact]

    @functools.cached_property
    def traced(self) -> Traced | None:
        types = [*(each.aval for each in self._eqn.invars), *self._linear_types()]
        try:
            return self._trace(self._untraced, types)
        except Exception:  # A rule may refuse to run, which matters only if a derivative is taken.
            self.is_plain = False
            return None

    def __call__(
        self, xs: Sequence[Array], linear: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """If `xs` has more operands than the function, those replace the rule's tracers."""
        own, count = [*xs[: self.operand_count], *linear], len(self._eqn.outvars)
        if self.traced is None:
            outputs = self._untraced(*own)
        else:
            formula, tracers = self.traced
            outputs = formula(*own, *(xs[self.operand_count :] or tracers))
        return outputs[:count], outputs[count:]

    def results(self, xs: Sequence[Array]) -> list[Array]:
        """Gives the results of the rule's forward pass, which may differ from the function's
        own."""
        zeros = [jnp.zeros(each.shape, each.dtype) for each in self._linear_types()]
        return self(xs, zeros)[0]
