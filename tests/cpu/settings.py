"""The settings operand, to and from arrays of 64-bit fields."""

import numpy as np

from tests.cpu.driver import Call


def pack(shape: tuple[int, ...], *fields) -> np.ndarray:
    """Each field broadcasts to `shape`, whose last axis is 1. An array of floats gives its bits."""
    columns = [np.broadcast_to(_bits(field), shape) for field in fields]
    return np.ascontiguousarray(np.concatenate(columns, -1)).view(np.uint32)


def unpack(call: Call) -> list[np.ndarray]:
    """Each element's index, and then the fields after `first`, which broadcast against it."""
    fields = call.settings.view(np.uint64)
    first, *rest = np.split(fields, fields.shape[-1], -1)
    counted = call.x.shape[call.axes[0] :]
    index = first + np.arange(np.prod(counted), dtype=np.uint64).reshape(counted)
    return [np.broadcast_to(index, call.x.shape), *rest]


def words(field: np.ndarray) -> np.ndarray:
    return np.stack([field, field >> np.uint64(32)]).astype(np.uint32)


def arithmetic(dtype: np.dtype) -> np.dtype:
    return np.dtype("f8" if dtype.itemsize == 8 else "f4")


def number(field: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A float field of an array of this dtype, as float64."""
    held = arithmetic(dtype)
    return field.astype(f"u{held.itemsize}").view(held).astype(np.float64)


def _bits(field) -> np.ndarray:
    if isinstance(field, int):
        return np.uint64(field % 2**64)
    field = np.asarray(field)
    return (field.view(f"u{field.itemsize}") if field.dtype.kind == "f" else field).astype("u8")
