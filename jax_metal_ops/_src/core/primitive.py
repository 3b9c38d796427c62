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
from jax.interpreters import ad, batching

from jax_metal_ops._src import compat
from jax_metal_ops._src.backends import registration
from jax_metal_ops._src.core import lowering, placement, shards
from jax_metal_ops._src.core.equation import FIELDS, Equation, Role, declared_operands
from jax_metal_ops._src.core.op import Op

# At import, so that a saved program finds its targets.
if _reason := registration.register():
    warnings.warn(f"jax_metal_ops will run no kernels: {_reason}", RuntimeWarning, stacklevel=2)


def bind(op: Op, *operands: Array | None, **params: Any) -> list[Array]:
    """Applies an op, once its data has the sharding and varying axes of all the operands.

    The operands are those that its family declares, with None for any that is absent. The
    parameters include `implementation`, `axes` if the family works along lines, and `shape` if it
    can do without data.
    """
    named = zip(declared_operands(op.target), operands, strict=True)
    given = {name: x for name, x in named if x is not None}
    eqn = Equation(op, tuple(given), **params)
    share = _sharded_as_lines if eqn.has_lines else placement.sharded_together
    arrays = compat.varying_alike(*share([*given.values()], eqn.roles))
    return _PRIMITIVES[op.target].bind(*arrays, op=op, present=eqn.present, **params)


def _sharded_as_lines(arrays: list[Array], roles: list[Role]) -> list[Array]:
    data, others = [], []
    for x, role in zip(arrays, roles, strict=True):
        if role.is_data:
            data.append(x)
        elif role != FIELDS:
            others.append(x)
        elif any(compat.explicit_spec(compat.typeof(x))):
            others.append(x[..., :1])
    sharded = iter(placement.sharded_alike(data, others))
    return [next(sharded) if role.is_data else x for x, role in zip(arrays, roles, strict=True)]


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


def with_batch_axis(
    operands: Sequence[Array], dims: Sequence[Any], roles: Sequence[Role]
) -> tuple[list[Array], int]:
    """For a batching rule: gives all the operands vmap's axis in one place, and tells which."""
    mapped = list(zip(operands, dims, roles, strict=True))
    size, dim = next((x.shape[d], d) for x, d, _ in mapped if d is not None)
    # The kernels take any axis, so the batch stays where it is if it can, with no transpose.
    if any(role.owns_last_axis or (role.is_per_line and d is not None) for _, d, role in mapped):
        dim = 0

    def batched(x: Array, d: int | None, role: Role) -> Array:
        if d is not None:
            return jnp.moveaxis(x, d, dim)
        shape, x = (*x.shape[:dim], size, *x.shape[dim:]), jnp.expand_dims(x, dim)
        return x if role.broadcasts else jnp.broadcast_to(x, shape)

    return [batched(*each) for each in mapped], dim


def _batch(operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    eqn, axes = Equation(**params), params.get("axes", ())
    roles = eqn.roles
    if any(role.owns_last_axis for role in eqn.result_roles):
        roles = [role._replace(owns_last_axis=True) for role in roles]
    arrays, dim = with_batch_axis(operands, dims, roles)
    changes = {"axes": tuple(axis + (axis >= dim) for axis in axes)} if eqn.has_lines else {}
    if "shape" in params:
        size = next(x.shape[d] for x, d in zip(operands, dims, strict=True) if d is not None)
        changes["shape"] = (*params["shape"][:dim], size, *params["shape"][dim:])
    results = bind(eqn.op, *eqn.spread(arrays), **eqn.params | changes)
    lost = sum(axis < dim for axis in axes)
    return results, [dim - lost if role.is_reduced else dim for _, role in eqn.with_roles(results)]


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
    # A cached rule would see a placeholder, not the operand whose origin it asks for.
    compat.register_by_platform(primitive, shards.pinning_results(lowering.lower))
    return primitive


_PRIMITIVES = {target: _define(target) for target in native.handlers()}
