"""The ops behind `softmax` and `log_softmax`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_metal_ops._src import arguments, compat, dispatch, dtypes, sharding
from jax_metal_ops._src.numerics import masked, minus_max, widened
from jax_metal_ops._src.primitives import Candidates, LineParams, Op, bind
from jax_metal_ops._src.typing import ArrayLike, Axes, Axis, Choice, Dots, Jvp

from . import crossovers, xla_form
from .operands import Arrays, Operands, Types, live_entries, within
from .tangents import LOG_SOFTMAX_JVP, SOFTMAX_TANGENT, TangentMap, TangentOperands


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxParams(LineParams):
    is_reread: bool = False  # A tangent map will read the logits again.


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


def _below_max(x: Array, live: Array | None, axes: Axes, dtype: np.dtype) -> Array:
    """Subtracts each line's max from integers before the cast, which could round them."""
    line_max = jnp.max(x, axes, keepdims=True, initial=np.iinfo(x.dtype).min, where=live)
    return -lax.bitcast_convert_type(line_max - x, np.dtype(f"u{x.dtype.itemsize}")).astype(dtype)


def _from_likeliest(x: Array, live: Array | None, scale: Array, axes: Axes) -> Array:
    """Subtracts the likeliest entry of each line, since the softmax would only cancel that part.

    An entry that is masked or -inf has no weight. It gives 0, to keep NaN out of the scale's
    gradient.
    """
    counts = masked(live, jnp.isfinite(x), False)
    sign = jnp.where(scale < 0, -1, 1).astype(x.dtype)
    lowest = jnp.finfo(x.dtype).min
    signed = masked(counts, x * sign, lowest)
    line_max = jnp.max(lax.stop_gradient(signed), axes, keepdims=True, initial=lowest)
    return masked(counts, jnp.maximum(minus_max(signed, line_max), lowest) * sign)


class Softmax(Op[Arrays, Types, SoftmaxParams]):
    target = "jax_metal_ops_softmax"

    log: bool
    tangent_map: TangentMap

    @arguments.allows_scalar_transfers
    def apply(
        self,
        x: ArrayLike,
        axis: Axis,
        where: ArrayLike | None,
        scale: ArrayLike | None,
        is_causal: bool,
        implementation: Choice,
    ) -> Array:
        """Checks the public function's arguments, and applies the op."""
        arguments.check_implementation(implementation)
        x = arguments.array(self.name, x)
        rest = [arguments.optional_array(self.name, v) for v in (where, arguments.real(scale))]
        return self._apply(arguments.static_axis(axis), bool(is_causal), implementation, x, *rest)

    @compat.inlined_jit(static_argnums=range(4))
    def _apply(
        self, axis: Axes | None, is_causal: bool, implementation: Choice, *arrays: ArrayLike | None
    ) -> Array:
        x, where, scale = jax.tree.map(jnp.asarray, arrays)
        if x.dtype == np.bool_:
            raise TypeError(f"{self.name} does not accept dtype bool")
        x, mask = arguments.with_mask(self.name, x, where)
        axes = arguments.resolve_axes(axis, x.ndim)
        dtype = dtypes.inexact(x.dtype)
        scale = None if scale is None else _scale_operand(self.name, scale, x.ndim, dtype)
        lengths = _causal_lengths(self.name, x.shape, axes) if is_causal else None
        if x.dtype != dtype and x.dtype.itemsize >= 4 and scale is None:
            x = _below_max(x, live_entries(Operands(x, mask, scale, lengths)), axes, dtype)
        params = SoftmaxParams(axes=axes, implementation=implementation)
        return bind(self, Operands(x.astype(dtype), mask, scale, lengths), params)[0]

    def work(self, x: Types, params: SoftmaxParams) -> dispatch.Work:
        table = self.crossovers if x.lengths is None else crossovers.CAUSAL
        return super().work(x, params)._replace(crossovers=table, is_reread=params.is_reread)

    def may_overwrite(self, x: Types, params: SoftmaxParams, is_computed: bool) -> bool:
        """Scaled or masked scores are seldom used again. A matrix product's logits often are."""
        return not params.is_reread and (is_computed or any(each is not None for each in x[1:]))

    def candidates(self, x: Types, params: SoftmaxParams) -> Candidates[Arrays, SoftmaxParams]:
        usual = super().candidates(x, params)
        is_plain = not self.log and x.scale is None and dtypes.is_float(x.input.dtype)
        if is_plain and len(params.axes) == 1:
            return [dispatch.mps(self.as_jax_writes_it), *usual]
        return usual

    def xla_form(self, x: Arrays, params: SoftmaxParams) -> list[Array]:
        return [xla_form.softmax(x, params.axes, self.log).astype(x.input.dtype)]

    def xla_form_on_cuda(self, x: Arrays, params: SoftmaxParams) -> list[Array]:
        form: Callable[[Arrays, Axes, bool], Array] = xla_form.softmax
        if xla_form.suits_two_passes(x, params.axes):
            form = xla_form.in_two_passes
        elif xla_form.suits_early_max(x, params.axes):
            form = xla_form.with_early_max
        return [form(x, params.axes, self.log).astype(x.input.dtype)]

    def as_jax_writes_it(self, x: Arrays, params: SoftmaxParams) -> list[Array]:
        """The jax-mps plugin recognises only the steps of JAX's own softmax, along one axis."""
        live, dtype = live_entries(x), x.input.dtype
        z = masked(live, x.input.astype(dtypes.arithmetic(dtype)), -np.inf)
        return [masked(live, jax.nn.softmax(z, params.axes)).astype(dtype)]

    def across_shards(self, shard: sharding.Shard, x: Arrays, params: SoftmaxParams) -> list[Array]:
        return [xla_form.merged(shard, within(shard, x), params, self.log).astype(x.input.dtype)]

    def jvp(self, x: Arrays, dots: Dots, params: SoftmaxParams) -> Jvp:
        at_logits = self.tangent_map.at_logits
        [y] = bind(self, x, dataclasses.replace(params, is_reread=at_logits))
        if x.scale is None or "scale" not in dots:
            operands = TangentOperands(x.input if at_logits else y, dots["input"], *x[1:])
            return [y], bind(self.tangent_map, operands, params)

        # The scale moves too, so we map the tangent of `input * scale`, in f32 at least.
        logits = widened(x.input)
        wide = logits.dtype
        scale = x.scale.astype(wide)
        offsets = _from_likeliest(logits, live_entries(x), x.scale, params.axes)
        z_dot = offsets * dots["scale"].astype(wide)
        if "input" in dots:
            z_dot += dots["input"].astype(wide) * scale
        if at_logits:
            at = jnp.where(jnp.isfinite(logits), offsets * scale, lax.stop_gradient(logits * scale))
        else:
            # Weights rounded to half precision do not sum to 1, so the offsets would not cancel.
            [at] = [y] if wide == y.dtype else bind(self, x._replace(input=logits), params)
        operands = TangentOperands(at, z_dot, x.mask, None, x.lengths)
        return [y], [bind(self.tangent_map, operands, params)[0].astype(y.dtype)]


SOFTMAX = Softmax("softmax", crossovers.SOFTMAX, log=False, tangent_map=SOFTMAX_TANGENT)
LOG_SOFTMAX = Softmax("log_softmax", crossovers.LOG_SOFTMAX, log=True, tangent_map=LOG_SOFTMAX_JVP)
