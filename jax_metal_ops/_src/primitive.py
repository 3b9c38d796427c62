"""What all our primitives have in common: eager evaluation, batching and lowering.

Each takes its data, then its sides, and gives a list of results. Its parameters include `op`,
`axes`, `sides` and `implementation`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_metal_ops._src import compat, targets
from jax_metal_ops._src.arguments import Axes
from jax_metal_ops._src.custom_call import emit_custom_call
from jax_metal_ops._src.implementations import uses_kernel
from jax_metal_ops._src.sides import Sides, split

# At import, so that a saved program finds its targets.
if _reason := targets.register():
    warnings.warn(f"jax_metal_ops will run no kernels: {_reason}", RuntimeWarning, stacklevel=2)


def define(
    target: str,
    abstract_eval: Callable[..., Sequence[Any]],
    portable: Callable[..., Sequence[Array]],
    attributes: Callable[..., dict[str, Any]],
    *,
    reduces: bool,
) -> Primitive:
    """Makes the primitive for an FFI target.

    `portable(*data, sides, **params)` computes the same in plain JAX. `attributes(**params)` gives
    those of the custom call's attributes that not every target has.
    """
    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(functools.partial(_evaluate, primitive))
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive, reduces)
    for platform in ("cpu", "cuda", None):
        rule = functools.partial(_lower, target, portable, attributes, platform)
        # A cached rule would see a placeholder, not the operand that in_place.py looks at.
        compat.register_uncached_lowering(primitive, rule, platform)
    return primitive


def _sharded_like_all(data: Sequence[Array], sides: Sides) -> Sequence[Array]:
    """On an explicit mesh: what an elementwise op on all the operands would give, or raise."""
    operands = [*data, *sides.operands()]
    specs = {compat.explicit_spec(compat.typeof(x)) for x in operands}
    if len(specs) == 1 or sides.settings is not None or not any(map(any, specs)):
        return data
    together = jax.eval_shape(lambda *xs: sum(x != x for x in xs), *operands).sharding
    return [compat.reshard(x, together) for x in data]


def bind(primitive: Primitive, data: Sequence[Array], sides: Sides, **params: Any) -> list[Array]:
    """Applies a primitive, once the data has the sharding and varying axes of all the operands."""
    operands = [*_sharded_like_all(data, sides), *sides.operands()]
    varying = [compat.varying_axes(x) for x in operands]
    for i, own in enumerate(varying):
        if missing := frozenset().union(*varying) - own:
            operands[i] = compat.vary(operands[i], tuple(sorted(missing)))
    return primitive.bind(*operands, sides=sides.names(), **params)


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, **params))


def _evaluate(primitive: Primitive, *operands: Array, **params: Any) -> list[Array]:
    # On finding a NaN, jit would evaluate the primitive again to locate it, and so without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(primitive, **params)(*operands)
    checked = results[-1] if params["op"] == "sample" else results[0]
    for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if getattr(jax.config, f"jax_debug_{kind}s") and test(checked).any():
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
    target: str,
    portable: Callable[..., Sequence[Array]],
    attributes: Callable[..., dict[str, Any]],
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    sides: tuple[str, ...],
    implementation: str | None,
    **params: Any,
) -> Sequence[Any]:
    avals: list[Any] = [ctx.avals_in[0], *ctx.avals_out]
    empty = any(0 in aval.shape for aval in avals)
    if uses_kernel(implementation, platform, [aval.dtype for aval in avals]) and not empty:
        common = {
            "op": params["op"],
            "axes": params["axes"],
            "implementation": implementation or "auto",
        }
        own = attributes(sides=sides, **params)
        return emit_custom_call(ctx, operands, target, platform, sides, **common, **own)

    def compute(*operands: Array) -> Sequence[Array]:
        data, side_operands = split(operands, sides)
        return portable(*data, side_operands, **params)

    rule = mlir.lower_fun(compute, multiple_results=True)
    if "settings" not in sides:
        return rule(ctx, *operands)
    # Settings are 64 bits wide.
    with compat.enable_x64(True):
        return rule(compat.with_long_sizes(ctx), *operands)
