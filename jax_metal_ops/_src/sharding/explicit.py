"""Keeps the shardings in JAX's types right. These do nothing unless the mesh has explicit axes."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jax_metal_ops._src import compat
from jax_metal_ops._src.compat import SpecEntry
from jax_metal_ops._src.typing import Array, Aval, Context, Dims, Values

from .shards import Labels, MeshAxes

Results = TypeVar("Results")


def mesh_axes(entry: SpecEntry) -> MeshAxes:
    """Lists the axes of the mesh in one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) if entry else ()


def sharded_elementwise(arrays: Sequence[Array], others: Sequence[Array]) -> Sequence[Array]:
    """Shards `arrays` as the result of an elementwise op on them and `others` would be sharded.

    It raises JAX's own error if the shardings conflict.
    """
    specs = {compat.explicit_spec(compat.typeof(x)) for x in (*arrays, *others)}
    if len(specs) == 1 or not any(map(any, specs)):
        return arrays
    elementwise = jax.make_jaxpr(lambda *xs: functools.reduce(operator.or_, (x != x for x in xs)))
    try:
        [together] = elementwise(*arrays, *others).out_avals
    except Exception as error:  # JAX's class for this error is private.
        error.add_note("jax_metal_ops needs operands whose shardings an elementwise op could join.")
        raise
    return [compat.reshard(x, together.sharding) for x in arrays]


def sharded_by_label(arrays: Sequence[Array], labels: Sequence[Labels]) -> list[Array]:
    """Splits each axis that is whole like the first split axis with its label, where it can."""
    avals = [compat.typeof(x) for x in arrays]
    splits: dict[str | None, SpecEntry] = {}
    for aval, own in zip(avals, labels, strict=True):
        for label, entry in zip(own, compat.explicit_spec(aval), strict=True):
            if entry and label:
                mesh = aval.sharding.mesh
                splits.setdefault(label, entry)
    if not splits:
        return list(arrays)

    def split(x: Array, aval: Aval, own: Labels) -> Array:
        spec = list(compat.explicit_spec(aval))
        for axis, label in enumerate(own):
            names = mesh_axes(splits.get(label))
            is_free = not spec[axis] and not any(set(names) & set(mesh_axes(e)) for e in spec)
            if names and is_free and x.shape[axis] % math.prod(mesh.shape[n] for n in names) == 0:
                spec[axis] = splits[label]
        if tuple(spec) == compat.explicit_spec(aval):
            return x
        return compat.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return list(map(split, arrays, avals, labels))


def sharded_as(x: Array, aval: Aval) -> Array:
    """Gives `x` the sharding of that type, except along the axes where `x` broadcasts."""
    own, axes = compat.typeof(x), zip(compat.explicit_spec(aval), x.shape, aval.shape, strict=True)
    spec = tuple(None if size == 1 != whole else entry for entry, size, whole in axes)
    if compat.explicit_spec(own) == spec:
        return x
    return compat.reshard(x, compat.retyped(compat.on_the_mesh_of(own, [aval]), spec).sharding)


def split_only(x: Array, axes: Collection[int]) -> Array:
    """Gathers every axis but these."""
    aval = compat.typeof(x)
    spec = compat.explicit_spec(aval)
    wanted = tuple(entry if axis in axes else None for axis, entry in enumerate(spec))
    return x if wanted == spec else compat.reshard(x, compat.retyped(aval, wanted).sharding)


def _repeated(x: Array, like: Array) -> Array:
    """Repeats `x` along a new first axis, with the size and the sharding of that axis of `like`."""
    x = jnp.broadcast_to(x, (like.shape[0], *x.shape))
    aval = compat.typeof(like)
    if (names := compat.explicit_spec(aval)[0]) is None:
        return x
    spec = PartitionSpec(names, *compat.explicit_spec(compat.typeof(x))[1:])
    return compat.reshard(x, NamedSharding(aval.sharding.mesh, spec))


def all_mapped(operands: Sequence[Array], dims: Dims) -> list[Array]:
    """For a batching rule, puts vmap's axis first in each operand. One that lacks it is
    repeated."""
    pairs = list(zip(operands, dims, strict=True))
    mapped = next(jnp.moveaxis(x, d, 0) for x, d in pairs if d is not None)
    return [_repeated(x, mapped) if d is None else jnp.moveaxis(x, d, 0) for x, d in pairs]


def reduced_type(
    aval: Aval, axes: Collection[int], values: tuple[int, ...] = (), **changes: object
) -> Aval:
    """Gives the type of a reduction's result. `values` is the shape that it gives for each line."""
    kept = [axis for axis in range(aval.ndim) if axis not in axes]
    spec, shape = compat.explicit_spec(aval), tuple(aval.shape[axis] for axis in kept) + values
    return compat.retyped(aval, [spec[i] for i in kept], shape=shape, weak_type=False, **changes)


def with_auto_sharding(
    function: Callable[..., Results], operands: Sequence[Aval], results: Sequence[Aval]
) -> Callable[..., Results]:
    """Leaves the shardings inside a function to XLA, because JAX cannot type all of its steps.

    The function takes operands and gives a list of results that have these types.
    """
    sharded = [aval for aval in (*operands, *results) if any(compat.explicit_spec(aval))]
    if not sharded:
        return function
    mesh = sharded[0].sharding.mesh
    shardings = [NamedSharding(mesh, aval.sharding.spec) for aval in results]
    return compat.with_auto_axes(function, mesh, shardings)


def pinned(ctx: Context, results: Values) -> Values:
    """Tells XLA the shardings in the types of a lowering rule's results, as JAX's own ops do.

    Otherwise a later `unreduced` axis spreads back to a result, and XLA adds its replicas together.
    """
    shardings = tuple(getattr(aval, "sharding", None) for aval in ctx.avals_out)
    if not shardings[0] or not compat.explicit_mesh(shardings[0]):
        return results
    pin = mlir.lower_fun(lambda *arrays: compat.reshard(arrays, shardings))
    return pin(ctx.replace(avals_in=ctx.avals_out, tokens_out=None), *results)
