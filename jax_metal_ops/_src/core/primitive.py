"""A primitive for each kernel family. Its rules follow from the op and from its operands' roles."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_metal_ops._src.core import compat, lowering, placement, shards, targets
from jax_metal_ops._src.core.equation import Equation, declared_operands
from jax_metal_ops._src.core.op import Op

# At import, so that a saved program finds its targets.
if _reason := targets.register():
    warnings.warn(f"jax_metal_ops will run no kernels: {_reason}", RuntimeWarning, stacklevel=2)


def bind(op: Op, *operands: Array | None, **params: Any) -> list[Array]:
    """Applies an op, once its data has the sharding and varying axes of all the operands.

    The operands are those that its family declares, with None for any that is absent. The
    parameters include `axes` and `implementation`, and `shape` if the family can do without data.
    """
    roles = declared_operands(op.target)
    given = {name: x for name, x in zip(roles, operands, strict=True) if x is not None}
    data = {name: x for name, x in given.items() if roles[name].is_data}
    others = []
    for name, x in given.items():
        if not (roles[name].is_data or roles[name].holds_fields):
            others.append(x)
        elif roles[name].holds_fields and any(compat.explicit_spec(compat.typeof(x))):
            others.append(x[..., :1])
    given.update(zip(data, placement.sharded_alike([*data.values()], others), strict=True))
    arrays = compat.varying_alike(*given.values())
    return _PRIMITIVES[op.target].bind(*arrays, op=op, present=tuple(given), **params)


def _abstract_eval(first: Any, *rest: Any, **params: Any) -> list[Any]:
    eqn = Equation(**params)
    return eqn.op.result_types(
        *eqn.spread([compat.on_the_mesh_of(first, rest), *rest]), **eqn.params
    )


@functools.lru_cache(maxsize=1024)
def _jitted(op: Op, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(_PRIMITIVES[op.target].bind, op=op, **params))


def _evaluate(*operands: Array, op: Op, **params: Any) -> list[Array]:
    sought = [kind for kind in ("nan", "inf") if getattr(jax.config, f"jax_debug_{kind}s")]
    # On finding a NaN, jit would evaluate the primitive again to locate it, and so without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(op, **params)(*operands)
        for kind in sought:
            if getattr(jnp, f"is{kind}")(results[op.debugged_result]).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in {op.name}")
    return results


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    eqn, axes = Equation(**params), params["axes"]
    mapped = list(zip(operands, dims, eqn.roles, strict=True))
    size, dim = next((x.shape[d], d) for x, d, _ in mapped if d is not None)
    # The kernels take any axis, so the batch stays where it is if it can, with no transpose.
    if any(role.owns_last_axis or (role.is_per_line and d is not None) for _, d, role in mapped):
        dim = 0

    def batched(shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*shape[:dim], size, *shape[dim:])

    arrays = [
        jnp.expand_dims(x, dim) if d is None else jnp.moveaxis(x, d, dim) for x, d, _ in mapped
    ]
    for i, (x, d, role) in enumerate(mapped):
        if role.is_data and d is None:
            arrays[i] = jnp.broadcast_to(arrays[i], batched(x.shape))
    changes = {"axes": tuple(axis + (axis >= dim) for axis in axes)}
    if "shape" in params:
        changes["shape"] = batched(params["shape"])
    results = bind(eqn.op, *eqn.spread(arrays), **eqn.params | changes)
    lost = sum(axis < dim for axis in axes)
    return results, [dim - lost if reduced else dim for _, reduced in eqn.with_reduced(results)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    eqn = Equation(**params)
    return eqn.op.jvp(eqn.spread(primals), eqn.spread(tangents), **eqn.params)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    eqn = Equation(**params)
    spread = eqn.spread(operands)
    pulled = zip(spread, eqn.op.transpose(cotangents, *spread, **eqn.params), strict=True)
    return [cotangent for operand, cotangent in pulled if operand is not None]


def _define(target: str) -> Primitive:
    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_abstract_eval)
    primitive.def_impl(_evaluate)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    compat.register_for_shard_map(primitive)
    for platform in ("cpu", "cuda", None):
        rule = shards.pinning_results(functools.partial(lowering.lower, platform))
        # A cached rule would see a placeholder, not the operand that in_place.py looks at.
        compat.register_uncached_lowering(primitive, rule, platform)
    return primitive


_PRIMITIVES = {target: _define(target) for target in native.handlers()}


def linear_primitive(name: str, function: Any, type_of: Any, batch: Any, transpose: Any) -> Any:
    """One that runs as `function`, and exists to give that a transpose of our own."""
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(type_of)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.primitive_batchers[primitive] = batch
    ad.primitive_transposes[primitive] = transpose
    compat.register_for_shard_map(primitive)
    return primitive
