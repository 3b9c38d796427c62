"""The oracle agrees with JAX's attention, as long as every query sees some key."""

import jax
import numpy as np

from jax_metal_ops._src.cases.attention import oracle
from tests import data


def test_the_oracle_agrees_with_jax():
    query, cotangent = (data.values((2, 5, 4, 3), seed=seed) / 3 for seed in (0, 1))
    key, value = (data.values((2, 7, 2, 3), seed=seed) / 3 for seed in (2, 3))
    bias, scale = data.values((4, 1, 7), seed=4), np.float32(0.7)
    options = dict(
        mask=data.mask((2, 1, 5, 7)) | np.eye(5, 7, dtype=bool),
        local_window_size=(2, 1),
        key_value_seq_lengths=np.int32([7, 5]),
    )

    @jax.jit
    def by_jax(*arrays):
        def call(query, key, value, bias, scale):
            return jax.nn.dot_product_attention(
                query, key, value, bias, scale=scale, **options, implementation="xla"
            )

        output, pull_back = jax.vjp(call, *arrays)
        return output, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        expected = by_jax(query, key, value, bias, scale)
    output = oracle.attention(query, key, value, bias, scale=scale, **options)
    gradients = oracle.gradients(cotangent, query, key, value, bias, scale=scale, **options)
    for ours, theirs in zip((output, *gradients[:5]), expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
