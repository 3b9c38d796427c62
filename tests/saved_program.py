"""The source of saved_program.bin, which `python -m tests.saved_program` wrote under jax 0.5.0.

The file stands for the programs that users have saved. If it stops running, fix the package. It is
only the StableHLO, since JAX refuses its own wrapping of that after six months.
"""

import dataclasses
from pathlib import Path

import jax
import jax.export
import numpy as np

import jax_metal_ops as jmo
from tests.calls import TARGETS, X

PATH = Path(__file__).with_suffix(".bin")


def program(x, key, **options):
    """Uses every FFI target."""
    logits = x + jmo.random.uniform(key, x.shape, **options)
    y, pull_back = jax.vjp(lambda x: jmo.softmax(x, scale=0.5, is_causal=True, **options), logits)
    loss, gradient = jax.value_and_grad(lambda x: jmo.cross_entropy(x, 3, **options).sum())(x)
    return {
        "softmax": [y, *pull_back(x)],
        "cross_entropy": [loss, gradient],
        "max_with_index": list(jmo.max_with_index(x, 1, where=x < 1, **options)),
        "sample": [jmo.sample(key, x, top_k=9, top_p=0.9, **options)],
    }


def export():
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in sorted(TARGETS)]
    exporter = jax.export.export(jax.jit(program), platforms=["cpu"], disabled_checks=checks)
    return exporter(X, np.uint32([0, 0]))


def load():
    return dataclasses.replace(export(), mlir_module_serialized=PATH.read_bytes())


if __name__ == "__main__":
    # Locations would put this machine's paths in the file.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    PATH.write_bytes(export().mlir_module_serialized)
