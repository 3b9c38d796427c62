"""softmax and log_softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_metal_ops._src import arguments, compat, dtypes
from jax_metal_ops._src.arguments import Axes, Axis
from jax_metal_ops._src.backends import Choice, check_implementation
from jax_metal_ops._src.core import shards, transfers
from jax_metal_ops._src.core.choice import Work
from jax_metal_ops._src.core.derivatives import is_zero
from jax_metal_ops._src.core.numerics import keep
from jax_metal_ops._src.core.op import Op
from jax_metal_ops._src.core.primitive import bind
from jax_metal_ops._src.core.rounding import less_peak, widened
from jax_metal_ops._src.ops.softmax import family
from jax_metal_ops._src.ops.softmax.family import Modifiers
from jax_metal_ops._src.ops.softmax.tangents import LOG_SOFTMAX_JVP, SOFTMAX_TANGENT, TangentMap


def _causal_lengths(name: str, shape: tuple[int, ...], axes: Axes) -> Array:
    if len(shape) < 2:
        raise ValueError(f"{name}: is_causal needs at least two dimensions; got shape {shape}")
    if axes != (len(shape) - 1,):
        raise ValueError(f"{name}: is_causal needs the last axis; got axes {axes} of shape {shape}")
    rows = (1,) * (len(shape) - 2) + (shape[-2], 1)
    return lax.broadcasted_iota(np.int32, rows, len(shape) - 2) + 1


def _scale_operand(name: str, scale: Array, ndim: int, dtype: np.dtype) -> Array:
    if scale.shape != ():
        raise ValueError(f"{name}: scale must be a scalar; got shape {scale.shape}")
    if dtypes.is_complex(scale.dtype):
        raise TypeError(f"{name}: scale must be real; got dtype {scale.dtype}")
    return lax.broadcast_to_rank(scale.astype(jnp.finfo(dtypes.arithmetic(dtype)).dtype), ndim)


def _below_peak(x: Array, live: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Subtracts the peak in integers, whose differences a float might not hold."""
    peak = jnp.max(x, axes, keepdims=True, initial=np.iinfo(x.dtype).min, where=live)
    return -lax.bitcast_convert_type(peak - x, np.dtype(f"u{x.dtype.itemsize}")).astype(dtype)


def _from_likeliest(x: Array, modifiers: Modifiers, axes: Axes) -> Array:
    """Each entry less the likeliest in its line, since softmax would only cancel that part.

    One that is masked or -inf has no weight, and gives 0 to keep NaN out of the scale's gradient.
    """
    counts = keep(modifiers.live(x.shape), jnp.isfinite(x), False)
    sign = jnp.where(modifiers.scale < 0, -1, 1).astype(x.dtype)
    lowest = jnp.finfo(x.dtype).min
    signed = keep(counts, x * sign, lowest)
    peak = jnp.max(lax.stop_gradient(signed), axes, keepdims=True, initial=lowest)
    return keep(counts, jnp.maximum(less_peak(signed, peak), lowest) * sign)


class Normalization(Op):
    target = "jax_metal_ops_softmax"
    log: bool
    tangent_map: TangentMap

    @transfers.of_numbers_allowed
    def apply(
        self, x: Any, axis: Axis, where: Any, scale: Any, is_causal: bool, implementation: Choice
    ) -> Array:
        """Checks the public function's arguments."""
        check_implementation(implementation)
        arrays = (
            arguments.array(self.name, x),
            arguments.optional_array(self.name, where),
            arguments.optional_array(self.name, arguments.real(scale)),
        )
        return self._apply(arguments.static_axis(axis), bool(is_causal), implementation, *arrays)

    @functools.partial(jax.jit, static_argnums=range(4), inline=compat.INLINE_EARLY)
    def _apply(self, axis: Any, is_causal: bool, implementation: Choice, *arrays: Any) -> Array:
        x, where, scale = jax.tree.map(jnp.asarray, arrays)
        if x.dtype == np.bool_:
            raise TypeError(f"{self.name} does not accept dtype bool")
        x, mask = arguments.with_mask(self.name, x, where)
        axes = arguments.resolve_axes(axis, x.ndim)
        dtype = dtypes.inexact(x.dtype)
        modifiers = Modifiers(
            mask,
            None if scale is None else _scale_operand(self.name, scale, x.ndim, dtype),
            _causal_lengths(self.name, x.shape, axes) if is_causal else None,
        )
        if x.dtype != dtype and x.dtype.itemsize >= 4 and scale is None:
            x = _below_peak(x, modifiers.live(x.shape), axes, dtype)
        return bind(self, x.astype(dtype), *modifiers, axes=axes, implementation=implementation)[0]

    def result_types(self, x: Any, *_: Any, **__: Any) -> list[Any]:
        return [x.update(weak_type=False)]

    def work(self, *types: Any, is_reread: bool = False, **params: Any) -> Work:
        work = super().work(*types, **params)._replace(is_reread=is_reread)
        return work if Modifiers(*types[1:]).lengths is None else work._replace(kind="causal")

    def may_overwrite(
        self, is_computed: bool, x: Any, *modifiers: Any, is_reread: bool = False, **_: Any
    ) -> bool:
        """Scaled or masked scores are seldom used again. A matrix product's logits often are."""
        return not is_reread and (is_computed or any(each is not None for each in modifiers))

    def portable(self, x: Array, *rest: Any, axes: Axes, **_: Any) -> list[Array]:
        return [family.plain(x, Modifiers(*rest), axes, self.log).astype(x.dtype)]

    def cuda_form(self, x: Any, *rest: Any, axes: Axes, **_: Any) -> Any:
        def form(x: Array, *rest: Any, **_: Any) -> list[Array]:
            return [family.in_two_passes(x, Modifiers(*rest), axes, self.log).astype(x.dtype)]

        return form if family.suits_two_passes(x, Modifiers(*rest), axes) else None

    def mps_form(self, x: Any, *rest: Any, axes: Axes, **_: Any) -> Any:
        """The plugin matches the steps of JAX's own softmax along one axis, and no others."""

        def form(x: Array, *rest: Any, **_: Any) -> list[Array]:
            live = Modifiers(*rest).live(x.shape)
            z = keep(live, x.astype(dtypes.arithmetic(x.dtype)), -np.inf)
            return [keep(live, jax.nn.softmax(z, axes)).astype(x.dtype)]

        is_plain = not self.log and Modifiers(*rest).scale is None and dtypes.is_float(x.dtype)
        return form if is_plain and len(axes) == 1 else None

    def across_shards(
        self, shard: shards.Shard, x: Array, *rest: Any, **params: Any
    ) -> list[Array]:
        own = Modifiers(*rest).within(shard)
        return [family.merged(shard, x, own, log=self.log, **params).astype(x.dtype)]

    def jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[list[Array], list[Array]]:
        (x, *rest), (x_dot, _, scale_dot, _) = operands, tangents
        modifiers, at_logits = Modifiers(*rest), self.tangent_map.at_logits
        reread = {"is_reread": True} if at_logits else {}  # by the tangent map
        [y] = bind(self, *operands, **params | reread)
        if is_zero(scale_dot):
            x_dot = ad.instantiate_zeros(x_dot)
            return [y], bind(self.tangent_map, x if at_logits else y, x_dot, *modifiers, **params)

        # The tangent of x * scale, in f32 at least.
        x = widened(x)
        wide = x.dtype
        scale = modifiers.scale.astype(wide)
        offsets = _from_likeliest(x, modifiers, params["axes"])
        z_dot = offsets * scale_dot.astype(wide)
        if not is_zero(x_dot):
            z_dot += x_dot.astype(wide) * scale
        if at_logits:
            at = jnp.where(jnp.isfinite(x), offsets * scale, lax.stop_gradient(x * scale))
        else:
            # Weights rounded to a half dtype do not sum to 1, so x's offset would not cancel.
            [at] = [y] if wide == y.dtype else bind(self, x, *modifiers, **params)
        [y_dot] = bind(self.tangent_map, at, z_dot, *modifiers._replace(scale=None), **params)
        return [y], [y_dot.astype(y.dtype)]


SOFTMAX = Normalization("softmax", log=False, costs_like="softmax", tangent_map=SOFTMAX_TANGENT)
LOG_SOFTMAX = Normalization(
    "log_softmax", log=True, costs_like="log_softmax", tangent_map=LOG_SOFTMAX_JVP
)
