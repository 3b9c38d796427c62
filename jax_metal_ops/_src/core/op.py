"""What an op's definition holds. The core and the tools know an op through this alone."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jax_metal_ops._src.core import choice

DEFINED: list["Op"] = []


def missing(rule: str) -> Any:
    """Stands for a rule, in every op that does not give its own."""

    def refuse(op: "Op", *_: Any, **__: Any) -> None:
        raise NotImplementedError(f"{op} has no {rule}")

    return refuse


def _named(name: str) -> "Op":
    return next(op for op in DEFINED if op.name == name)


class Op:
    """An op's definition, which is also its primitive's `op` parameter.

    A subclass holds what some ops share, and the keywords set the fields and rules of one. A rule
    takes the operands that the kernel family declares, in order and with None for any that is
    absent, and then the parameters that `bind` was given.
    """

    target: str  # its kernel family's, in docs/ffi.md
    attributes: Sequence[tuple[str, type]] = ()  # the family's own: parameters, with their types
    kernel_dtype: np.dtype | None = None  # what a device needs kernels for, if not the arrays' own
    takes_whole_lines = False  # devices gather its lines, so it needs no `across_shards`
    xla_gathers = False  # for its portable form, which therefore runs shard by shard too
    uses_workspace = True
    is_derivative = False  # of another op, as `explain` will say
    debugged_result = 0  # the one in which jax_debug_nans and jax_debug_infs look

    result_types = missing("types")  # (*types)
    portable = missing("portable form")  # (*operands), giving the results in plain JAX
    across_shards = missing("merge across shards")  # (shard, *operands), giving a device's results
    jvp = missing("derivative")  # (operands, tangents), giving the results and their tangents
    transpose = missing("transpose; use jax.vjp")  # (cotangents, *operands), giving one for each

    costs_like = ""  # its kind of kernel in crossovers.py, if it has one

    def __init__(self, name: str, **fields: Any):
        """Saved programs hold the name."""
        for field in (field for field in fields if not hasattr(self, field)):
            if not any(field in inspect.get_annotations(c) for c in type(self).__mro__):
                raise TypeError(f"{name}: {type(self).__name__} has no field {field!r}")
        self.name = name
        vars(self).update(fields)
        DEFINED.append(self)

    def __repr__(self) -> str:
        """It goes into the compilation cache's key, so it holds no address."""
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a primitive's parameters has the same definition."""
        return _named, (self.name,)

    def obstacle(self, on_gpu: bool, *types: Any, **params: Any) -> str | None:
        """What there is no kernel for in a call, beyond the dtypes that the device lacks."""
        return None

    def detour(self, *types: Any, **params: Any) -> Callable[..., Sequence[Array]] | None:
        """Where its own kernel cannot take a call, a form like `portable` that runs others."""
        return None

    def work(self, *types: Any, **params: Any) -> choice.Work:
        """What decides between its kernel and the portable form."""
        return choice.along(self.costs_like, types[0].dtype, types[0].shape, params["axes"])

    def cuda_form(self, *types: Any, **params: Any) -> Callable[..., Sequence[Array]] | None:
        """A form like `portable` that XLA runs faster on NVIDIA GPUs. It is not differentiated."""
        return None

    def cudnn_form(
        self, platform: str | None, *types: Any, **params: Any
    ) -> Callable[..., Sequence[Array]] | None:
        """A form like `portable` that calls cuDNN, if that beats the kernel. Only a call that names
        no implementation asks, in a program for one device."""
        return None

    def mps_form(self, *types: Any, **params: Any) -> Callable[..., Sequence[Array]] | None:
        """A form like `portable` that the jax-mps plugin runs as a fused kernel of its own."""
        return None

    def may_overwrite(self, is_computed: bool, *types: Any, **params: Any) -> bool:
        """Whether its result should replace a first operand that has just been made."""
        return False
