"""How far each result may lie from the oracle's.

Roundings are taken as independent, so their sizes add in squares. A sum of absolute values would
allow bf16 gradients to be off by a third.
"""

import jax.numpy as jnp
import numpy as np

from jax_metal_ops._src.cases.attention import oracle

EPS = float(np.finfo(np.float32).eps)
MARGIN = 3  # This covers the worst case of up to nine roundings, and seven deviations of more.


def rounding(x, dtype):
    """The square of the most that storing `x` may change it."""
    info = jnp.finfo(dtype)
    step = float(info.smallest_subnormal if info.dtype == np.float16 else 2**-126)
    return (float(info.eps) / 2 * x) ** 2 + np.where(x == 0, 0, step**2)


@np.errstate(all="ignore")
def allowed_errors(
    cotangent, query, key, value, bias=None, *, tf32=False, exact_scores=False, **options
):
    """The error allowed in each result before it is rounded to its dtype, by the result's name.

    `tf32` says that products may use TF32, and that the inputs already fit it.
    """
    of_logsumexp = options.pop("residual_cotangent", None)
    t = oracle.terms(query, key, value, bias, **options)
    g = oracle.used(oracle.heads_first(cotangent), t.live, 3)
    q, k, v, p = t.query, t.key, t.value, np.nan_to_num(t.weights)

    def by_rows(a, b):
        return a @ b.swapaxes(2, 3)

    def by_columns(a, b):
        return a.swapaxes(2, 3) @ b

    def per_query(x):
        return x.sum(3, keepdims=True)

    def as_factor(x):
        return (32 * EPS * x) ** 2 + (2**-10 * x) ** 2 * tf32 + rounding(x, query.dtype)

    products = by_rows(q, k)
    sizes = t.scale**2 * by_rows(q**2, k**2)
    if bias is not None:
        # A bias is added to zero exactly.
        sizes += np.where(sizes > 0, np.asarray(bias, np.float64) ** 2 / 64, 0)
    of_scores = np.where(p > 0, sizes + (t.scale * products) ** 2, 0)
    of_scores *= 0 if exact_scores else (4 * EPS) ** 2
    of_total = per_query(p**2 * of_scores)
    of_weights = as_factor(p) + p**2 * (of_scores + of_total)

    output = p @ v
    # A total is summed in f32 too, and its error is the same for all its weights.
    of_output = of_weights @ v**2 + (32 * EPS * output) ** 2
    of_mean = per_query(g**2 * (of_output + rounding(output, query.dtype)))
    gaps = by_rows(g, v) - per_query(g * output)
    if of_logsumexp is not None:
        gaps += oracle.heads_first(of_logsumexp[..., None])
    of_slopes = of_weights * gaps**2 + p**2 * (8 * EPS) ** 2 * by_rows(g**2, v**2)
    of_slopes += rounding(p * gaps, query.dtype)
    of_unscaled = of_slopes @ k**2 + of_mean * (p @ k) ** 2
    of_scale = (of_unscaled * q**2).sum() + (of_mean * per_query(p * products) ** 2).sum()
    of_slopes += p**2 * of_mean

    logsumexp = np.nan_to_num(t.logsumexp, neginf=0, posinf=0)[..., None]
    of_residual = of_total + (32 * EPS) ** 2 + (EPS * logsumexp) ** 2
    squares = dict(
        output=oracle.laid_out_like(of_output, cotangent),
        residual=of_residual.swapaxes(1, 2).reshape(query.shape[:-1]),
        query=oracle.laid_out_like(t.scale**2 * of_unscaled, query),
        key=oracle.laid_out_like(t.scale**2 * by_columns(of_slopes, q**2), key),
        value=oracle.laid_out_like(by_columns(of_weights, g**2), value),
        bias=0 if bias is None else oracle.summed_like(of_slopes, bias),
        scale=of_scale,
    )
    return {name: MARGIN * np.sqrt(square) for name, square in squares.items()}
