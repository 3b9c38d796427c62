"""The shapes of the arrays in a case of attention."""

from jax_metal_ops._src.cases.inputs import Case, Shape


def array_shapes(case: Case, bias: str) -> list[Shape]:
    """Returns the shapes of the query, the key, the value and any bias."""
    (batch, queries, heads, size), setting = case.shape, case.setting
    keys = (batch, setting.keys, setting.key_heads, size)
    scores = (batch if bias == "full" else 1, heads, queries, setting.keys)
    return [case.shape, keys, keys, *[scores] * bool(bias)]


def scores_shape(case: Case) -> Shape:
    batch, queries, heads, _ = case.shape
    return batch, heads, queries, case.setting.keys
