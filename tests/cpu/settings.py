"""Packs and unpacks the settings operand of fills and sampling, which holds 64-bit fields."""

import numpy as np

from tests.cpu.driver import Call


def pack(shape: tuple[int, ...], *fields) -> np.ndarray:
    """Broadcasts each field to `shape`, whose last axis must be 1. Floats are packed as bits."""
    columns = [np.broadcast_to(_bits(field), shape) for field in fields]
    return np.ascontiguousarray(np.concatenate(columns, -1)).view(np.uint32)


def unpack(call: Call) -> list[np.ndarray]:
    """Returns each element's index, and then the remaining fields, which broadcast against it.

    The first field is the index of a line's first element.
    """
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
    """Reads a floating-point field as float64. `dtype` is that of the array that it describes."""
    held = arithmetic(dtype)
    return field.astype(f"u{held.itemsize}").view(held).astype(np.float64)


def _bits(field) -> np.ndarray:
    if isinstance(field, int):
        return np.uint64(field % 2**64)
    field = np.asarray(field)
    return (field.view(f"u{field.itemsize}") if field.dtype.kind == "f" else field).astype("u8")
