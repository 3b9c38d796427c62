"""Leaves `jax.transfer_guard` to the user's arrays."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def of_numbers_allowed(function: Function) -> Function:
    """Lets an eager call send constants and plain numbers to the device, and check a setting that
    lies there. A call that is given a NumPy array is guarded as usual."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, np.ndarray) for arg in args):
            return function(*args, **kwargs)
        with (
            jax.transfer_guard_host_to_device("allow"),
            jax.transfer_guard_device_to_host("allow"),
        ):
            return function(*args, **kwargs)

    return cast(Function, call)
