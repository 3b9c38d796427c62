"""Defines a primitive with its rules. The kernel families use this, and so do the small primitives
that exist only to give some plain JAX a rule of our own."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_metal_ops._src import compat

Rule = Callable[..., object]
PREFIX = "jax_metal_ops_"
# In an eager gradient, a rule sends its constants to the device. The user did not ask for that, so
# their transfer guard should not object to it.
_unguarded = jax.transfer_guard("allow")


def define_primitive(
    name: str,
    function: Rule,
    result_type: Rule,
    batch: Rule | None = None,
    transpose: Rule | None = None,
    *,
    lower: Rule | None = None,
    multiple_results: bool = False,
) -> Primitive:
    """Defines a primitive that runs as `function`, unless it has a lowering rule of its own.

    Without a batching rule, it must have one operand and work on each element by itself.
    """
    primitive = Primitive(PREFIX + name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(function)
    primitive.def_abstract_eval(result_type)

    def elementwise(xs: Sequence[Array], dims: Sequence[int], **params: object) -> object:
        return primitive.bind(*xs, **params), dims[0]

    compat.register_uncached_lowering(
        primitive, lower or mlir.lower_fun(function, multiple_results)
    )
    compat.register_batching(primitive, batch or elementwise)
    compat.register_for_shard_map(primitive)
    if transpose:
        ad.primitive_transposes[primitive] = _unguarded(transpose)
    return primitive


def define_jvp(primitive: Primitive, rule: Rule) -> None:
    """Registers a JVP rule, which may send its constants to the device under any transfer guard."""
    ad.primitive_jvps[primitive] = _unguarded(rule)


def run_eagerly(
    jitted: Callable[..., list[Array]], arrays: Sequence[Array], name: str, debugged: int
) -> list[Array]:
    """Evaluates a primitive under jit. JAX's debug settings look in the result `debugged`."""
    sought = [kind for kind in ("nan", "inf") if getattr(jax.config, f"jax_debug_{kind}s")]
    # If jit found a NaN, it would evaluate the primitive again to locate it, and so on without end.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jitted(*arrays)
        for kind in sought:
            if getattr(jnp, f"is{kind}")(results[debugged]).any():
                raise FloatingPointError(f"invalid value ({kind}) encountered in {name}")
    return results


def first_operand(x: object, *_: object, **__: object) -> object:
    return x


def identity_primitive(name: str, transpose: Rule, lower: Rule | None = None) -> Primitive:
    """Defines a primitive that marks a place in a program, and the same place in its tangent."""
    lower = lower or (lambda ctx, x, **_: [x])
    primitive = define_primitive(name, first_operand, first_operand, None, transpose, lower=lower)
    ad.defjvp(primitive, lambda tangent, _, **params: primitive.bind(tangent, **params))
    return primitive
