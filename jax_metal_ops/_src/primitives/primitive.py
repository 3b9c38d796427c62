"""Defines a JAX primitive for each kernel family. Its rules call those of the given op."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_metal_ops._src import backends, compat
from jax_metal_ops._src.typing import Array, Aval, Dims, Tangent, Tangents

from . import lowering, operands
from .auxiliary import PREFIX, define_jvp, define_primitive, run_eagerly
from .derivatives import nonzero, zero_tangent
from .equation import Equation
from .op import Arrays, Op, P, Types

# This happens at import, so that an exported program finds its targets.
if _reason := backends.register():
    warnings.warn(f"jax_metal_ops will run no kernels: {_reason}", RuntimeWarning, stacklevel=2)


def bind(op: Op[Arrays, Types, P], x: Arrays, params: P) -> list[Array]:
    """Applies an op to its operands, and gives its results."""
    eqn = Equation.of(op, x, params)
    arrays = compat.varying_alike(*operands.sharded_together(eqn, jax.tree.leaves(x)))
    return _primitive_for(op.target).bind(*arrays, eqn=eqn)


def _abstract_eval(first: Aval, *rest: Aval, eqn: Equation) -> list[Aval]:
    types = eqn.operands([compat.on_the_mesh_of(first, rest), *rest])
    return list(eqn.op.result_types(types, eqn.params))


@functools.lru_cache(maxsize=1024)
def _jitted(eqn: Equation) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(_primitive_for(eqn.op.target).bind, eqn=eqn))


def _evaluate(*arrays: Array, eqn: Equation) -> list[Array]:
    return run_eagerly(_jitted(eqn), arrays, eqn.op.name, eqn.op.debugged_result)


def _batch(arrays: Sequence[Array], dims: Dims, *, eqn: Equation) -> tuple[list[Array], list[int]]:
    size = next(x.shape[d] for x, d in zip(arrays, dims, strict=True) if d is not None)
    arrays, dim, _ = operands.with_batch_axis(eqn.patterns(), eqn.axes or (), arrays, dims)
    eqn = dataclasses.replace(eqn, params=eqn.params.batched(dim, size))
    results = bind(eqn.op, eqn.operands(arrays), eqn.params)
    named = eqn.named_axes([x.ndim for x in (*arrays, *results)])
    labels = [[axis.label for axis in own] for own in named]
    return results, [own.index(labels[0][dim]) for own in labels[len(arrays) :]]


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, eqn: Equation
) -> tuple[Sequence[Array], list[Tangent]]:
    x = eqn.operands(primals)
    named = zip(eqn.names, map(nonzero, tangents), strict=True)
    dots = {name: dot for name, dot in named if dot is not None}
    results, given = eqn.op.jvp(x, dots, eqn.params) if dots else (bind(eqn.op, x, eqn.params), ())
    return results, [*given, *map(zero_tangent, results[len(given) :])]


def _transpose(
    cotangents: Tangents, *arrays: Array | ad.UndefinedPrimal, eqn: Equation
) -> list[Array | None]:
    named = zip(eqn.names, arrays, strict=True)
    linear = {name: x.aval for name, x in named if isinstance(x, ad.UndefinedPrimal)}
    pulled = eqn.op.transpose(cotangents, eqn.operands(arrays), linear, eqn.params)
    return [pulled.get(name) if name in linear else None for name in eqn.names]


@functools.cache
def _primitive_for(target: str) -> Primitive:
    name, rules = target.removeprefix(PREFIX), (_evaluate, _abstract_eval, _batch, _transpose)
    primitive = define_primitive(name, *rules, lower=lowering.lower, multiple_results=True)
    define_jvp(primitive, _jvp)
    return primitive
