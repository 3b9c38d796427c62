"""What all our primitives have in common: eager evaluation, batching and lowering.

Each takes its data, then its sides, and gives a list of results. Its parameters include `op`,
`axes`, `sides` and `implementation`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_metal_ops._src.core import compat, in_place, partitioning, placement, shards, targets
from jax_metal_ops._src.core.arguments import Axes
from jax_metal_ops._src.core.custom_call import emit_custom_call
from jax_metal_ops._src.core.implementations import uses_kernel
from jax_metal_ops._src.lowering import nibbles
from jax_metal_ops._src.sides import Sides, split

# At import, so that a saved program finds its targets.
if _reason := targets.register():
    warnings.warn(f"jax_metal_ops will run no kernels: {_reason}", RuntimeWarning, stacklevel=2)


class Rules(NamedTuple):
    # `portable(*data, sides, **params)` computes the same in plain JAX.
    portable: Callable[..., Sequence[Array]]
    # `attributes(**params)` gives those of the custom call's attributes that not every target has.
    attributes: Callable[..., dict[str, Any]]
    # `on_shard(kernel, shard, *data, sides, **params)` gives one device's results, and may call
    # `kernel(data, sides, **changed_params)`. Without it, each device gets whole lines.
    on_shard: Callable[..., list[Array]] | None
    reduces: bool


def define(target: str, abstract_eval: Callable[..., Sequence[Any]], rules: Rules) -> Primitive:
    """Makes the primitive for an FFI target."""
    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(
        lambda first, *rest, **params: abstract_eval(
            compat.on_the_mesh_of(first, rest), *rest, **params
        )
    )
    primitive.def_impl(functools.partial(_evaluate, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive, rules.reduces)
    compat.register_for_shard_map(primitive)
    for platform in ("cpu", "cuda", None):
        rule = shards.pinning_results(functools.partial(_lower, primitive, rules, platform))
        # A cached rule would see a placeholder, not the operand that in_place.py looks at.
        compat.register_uncached_lowering(primitive, rule, platform)
    return primitive


def bind(primitive: Primitive, data: Sequence[Array], sides: Sides, **params: Any) -> list[Array]:
    """Applies a primitive, once the data has the sharding and varying axes of all the operands."""
    others = sides._replace(settings=None).operands()
    if sides.settings is not None and any(compat.explicit_spec(compat.typeof(sides.settings))):
        others = (sides.settings[..., :1],)
    operands = compat.varying_alike(*placement.sharded_alike(data, others), *sides.operands())
    return primitive.bind(*operands, sides=sides.names(), **params)


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, **params))


def _evaluate(primitive: Primitive, *operands: Array, **params: Any) -> list[Array]:
    sought = [kind for kind in ("nan", "inf") if getattr(jax.config, f"jax_debug_{kind}s")]
    # On finding a NaN, jit would evaluate the primitive again to locate it, and so without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(primitive, **params)(*operands)
        checked = results[-1] if params["op"] == "sample" else results[0]
        for kind in sought:
            if getattr(jnp, f"is{kind}")(checked).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in {params['op']}")
    return results


def _batch(
    primitive: Primitive,
    reduces: bool,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    axes: Axes,
    sides: tuple[str, ...],
    **params: Any,
) -> tuple[list[Array], list[int]]:
    size, dim = next((x.shape[d], d) for x, d in zip(operands, dims, strict=True) if d is not None)
    # The kernels take any axis, so the batch stays where it is, with no transpose. But a scale and
    # settings may vary only along leading axes, and lengths need theirs to stay last.
    if split(dims, sides)[1].scale is not None or {"lengths", "settings"} & set(sides):
        dim = 0

    data, side_operands = split(
        [
            jnp.expand_dims(x, dim) if d is None else jnp.moveaxis(x, d, dim)
            for x, d in zip(operands, dims, strict=True)
        ],
        sides,
    )
    shape = (*data[0].shape[:dim], size, *data[0].shape[dim + 1 :])
    data = [x if x.shape == shape else jnp.broadcast_to(x, shape) for x in data]
    batched_axes = tuple(axis + (axis >= dim) for axis in axes)
    results = bind(primitive, data, side_operands, axes=batched_axes, **params)
    if reduces:
        dim -= sum(axis < dim for axis in axes)
    return results, [dim] * len(results)


def _lower(
    primitive: Primitive,
    rules: Rules,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    sides: tuple[str, ...],
    fresh: bool = False,
    **params: Any,
) -> Sequence[Any]:
    """`fresh` is for a shard: it tells what in_place.py found for the whole array."""
    fresh = fresh or in_place.is_fresh(operands[0])
    implementation, axes = params["implementation"], params["axes"]
    avals: list[Any] = [ctx.avals_in[0], *ctx.avals_out]
    main = avals[0] if len(operands) > len(sides) else avals[1]
    empty = any(0 in aval.shape for aval in avals)
    packs = params["op"] == "randint4"
    dtypes = [np.dtype(np.uint8) if packs else aval.dtype for aval in avals]
    if not uses_kernel(implementation, platform, dtypes) or empty:
        return _lower_portable(rules, ctx, operands, sides, **params)

    if partitioning.may_be_partitioned(ctx):
        if compat.PARTITIONS and partitioning.is_static(main.shape):
            call = _describe(primitive, rules, ctx, main, sides, fresh, params)
            if results := shards.lower(ctx, operands, call):
                return results
        # XLA can split the plain form along any axis, where it would gather for the kernel.
        if implementation is None and not partitioning.suits(main.shape, axes):
            return _lower_portable(rules, ctx, operands, sides, **params)

    if packs and not nibbles.can_pack(main.shape, avals[0].shape, axes):
        return _lower_through_bytes(primitive, ctx, operands, sides=sides, **params)

    common = {"op": params["op"], "axes": axes, "implementation": implementation or "auto"}
    own = rules.attributes(sides=sides, **params)
    return emit_custom_call(ctx, operands, primitive.name, platform, sides, fresh, **common, **own)


def _lower_portable(
    rules: Rules,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    sides: tuple[str, ...],
    *,
    implementation: str | None,
    **params: Any,
) -> Sequence[Any]:
    def compute(*operands: Array) -> Sequence[Array]:
        data, side_operands = split(operands, sides)
        return rules.portable(*data, side_operands, **params)

    rule = mlir.lower_fun(placement.untyped(compute, ctx.avals_in, ctx.avals_out))
    if "settings" not in sides:
        return rule(ctx, *operands)
    # Settings are 64 bits wide.
    with compat.enable_x64(True):
        return rule(compat.with_long_sizes(ctx), *operands)


def _lower_through_bytes(
    primitive: Primitive, ctx: mlir.LoweringRuleContext, operands: Sequence[Any], **params: Any
) -> Sequence[Any]:
    def compute(settings: Array) -> list[Array]:
        [draws] = primitive.bind(settings, **params | {"op": "randint", "dtype": np.dtype(np.int8)})
        return [draws.astype(params["dtype"])]

    return mlir.lower_fun(placement.untyped(compute, ctx.avals_in, ctx.avals_out))(ctx, *operands)


def _describe(
    primitive: Primitive,
    rules: Rules,
    ctx: mlir.LoweringRuleContext,
    main: Any,
    sides: tuple[str, ...],
    fresh: bool,
    params: dict[str, Any],
) -> shards.Call:
    shape = main.shape
    kept = [axis for axis in range(len(shape)) if axis not in params["axes"]]
    splittable = range(len(shape)) if rules.on_shard else kept

    def tied(aval: Any) -> shards.Ties:
        return tuple(
            i if i in splittable and n == shape[i] else None for i, n in enumerate(aval.shape)
        )

    def reduced(aval: Any) -> shards.Ties:
        return (*kept, None)[: aval.ndim]

    def kernel(data: Sequence[Array], side_operands: Sides, **changes: Any) -> list[Array]:
        return bind(primitive, data, side_operands, fresh=fresh, **(params | changes))

    def on_shard(shard: shards.Shard, *operands: Array) -> list[Array]:
        data, side_operands = split(operands, sides)
        if rules.on_shard is None:
            return kernel(data, side_operands)
        return rules.on_shard(kernel, shard, *data, side_operands, **params)

    operands = [*map(tied, ctx.avals_in)]
    if "settings" in sides:
        operands[-1] = (*operands[-1][:-1], None)
    results = [*map(reduced if rules.reduces else tied, ctx.avals_out)]
    on_whole = functools.partial(primitive.bind, sides=sides, **params)
    description = repr((sides, fresh, sorted(params.items())))
    return shards.Call(
        description, main, len(operands) > len(sides), operands, results, on_whole, on_shard
    )
