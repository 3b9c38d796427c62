"""Tells what a call would run, from the program that it lowers to."""

import collections
import importlib
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import _jax_metal_ops as native
import jax
import numpy as np

from jax_metal_ops._src.arguments import is_traced, static_shape
from jax_metal_ops._src.core import journal, partitioning
from jax_metal_ops._src.tools import call_sites, calls


class Launch(NamedTuple):
    kernel: str
    groups: int
    threads: int  # in each group


class Call(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    implementation: str
    reason: str
    axes: tuple[int, ...] | None = None
    source: str | None = None
    is_derivative: bool = False
    step: str | None = None  # which of the call's several ops this is
    times: int = 1

    def __str__(self) -> str:
        what = f"{self.op} of {self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.step:
            what = f"the {self.step} in {what}"
        if self.is_derivative:
            what = f"the derivative of {what}"
        if self.axes:
            what += f" along axes {self.axes}" if self.axes[1:] else f" along axis {self.axes[0]}"
        if self.source:
            what += f", at {os.path.basename(self.source)}"
        if self.times > 1:
            what += f", {self.times} times"
        return f"{what}: {self.implementation}, since {self.reason}"


class _Kernels(NamedTuple):
    implementation: str
    strategy: str | None
    launches: tuple[Launch, ...]


class Explanation(_Kernels):
    """`calls` is no item of the tuple, which unpacks as three."""

    calls: tuple[Call, ...] = ()

    def __str__(self) -> str:
        lines = "\n".join(map(str, self.calls))
        return lines or "No result depends on a function of jax_metal_ops."


def _kernels(call: calls.CustomCall | None, on_gpu: bool) -> _Kernels:
    if call is None:
        return _Kernels("cudnn", None, ())
    if not on_gpu and (strategy := native.cpu_strategy(*call)):
        return _Kernels("cpu", strategy, ())
    implementation = "cuda" if on_gpu else "metal"
    plan = native.plan(implementation, *call)
    launches = tuple(Launch(launch.name, launch.groups, launch.threads) for launch in plan.launches)
    return _Kernels(implementation, plan.strategy, launches)


def _joined(parts: list[_Kernels]) -> Explanation:
    if not parts:
        return Explanation("xla", None, ())
    implementations, strategies, launches = zip(*parts, strict=True)
    return Explanation(
        " + ".join(dict.fromkeys(implementations)),
        " + ".join(dict.fromkeys(filter(None, strategies))) or None,
        sum(launches, ()),
    )


def _call(entry: journal.Entry) -> Call:
    function, source = call_sites.of(entry.traceback)
    what = function or entry.op, entry.main.dtype.name, entry.main.shape
    why = entry.implementation, entry.reason
    return Call(*what, *why, entry.axes, source, entry.is_derivative, step=entry.op)


def _calls(lowered: Any, entries: list[journal.Entry]) -> tuple[Call, ...]:
    """Counts the calls that are alike. A step is named only where one call has several."""
    by_mark = {f"{journal.MARK}{i}": _call(entry) for i, entry in enumerate(entries)}
    counts = collections.Counter(by_mark[t] for t, _ in calls.every(lowered) if t in by_mark)
    place = operator.attrgetter("op", "source", "is_derivative")
    steps = collections.Counter(where for where, _ in {(place(c), c.step) for c in counts})
    return tuple(
        call._replace(times=times, step=call.step if steps[place(call)] > 1 else None)
        for call, times in counts.items()
    )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)


def _may_be_static(leaf: Any) -> bool:
    """A few known integers may be a shape, axes or a count, which must not be traced."""
    if not isinstance(leaf, np.ndarray | jax.Array) or is_traced(leaf):
        return False
    return leaf.ndim <= 1 and leaf.size <= 64 and jax.dtypes.issubdtype(leaf.dtype, np.integer)


def _unplaced(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))


def _device(arrays: list[Any]) -> Any:
    """Where JAX would run a call on these."""
    for x in (x for x in arrays if not is_traced(x)):
        sharding = getattr(x, "sharding", None)
        abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        if sharding is not None and not abstract and getattr(x, "committed", True):
            return min(x.sharding.addressable_devices, key=operator.attrgetter("id"))
    with jax.ensure_compile_time_eval():
        return jax.device_put(0).device


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Explanation:
    """What `op(*args, **kwargs)` would run on one device, and why. The program is not run.

    `op` is one of this package's functions, its name, or any function that calls them. An array may
    be given as a `jax.ShapeDtypeStruct`.

    Returns:
      A named tuple, which prints as a line for each call. Its `calls` hold each line's `op`,
      `dtype`, `shape`, `implementation`, `reason`, `axes`, the caller's `source` line, and how many
      `times` the program makes that call. Its `implementation` and `strategy` are those of the
      kernels, joined by " + " if they differ, or "xla" and None if there is no kernel. `launches`
      lists our kernels on a GPU, each with its `kernel` name, its `groups`, and the `threads` in
      each. The printed lines, strategies and launches are for reading, and may change in any
      release.

    >>> import jax
    >>> print(explain("softmax", jax.ShapeDtypeStruct((8, 100), "float32"), implementation="xla"))
    softmax of float32[8, 100] along axis 1: xla, since the call names it
    """
    package = importlib.import_module("jax_metal_ops")
    try:
        function = operator.attrgetter(op)(package) if isinstance(op, str) else op
    except AttributeError:
        raise ValueError(f"explain: jax_metal_ops has no function named {op!r}") from None
    if isinstance(function, jax.stages.Wrapped):
        # As an inner function, it would hide that its arguments are in memory.
        function = cast(Any, function).__wrapped__
    leaves, structure = jax.tree.flatten((args, kwargs))
    device = _device([leaf for leaf in leaves if _is_array(leaf)])
    leaves = [np.asarray(leaf) if _may_be_static(leaf) else leaf for leaf in leaves]
    arrays = {i: x for i, x in enumerate(leaves) if _is_array(x) and not _may_be_static(x)}
    if not all(partitioning.is_static(x.shape) for x in arrays.values()):
        raise ValueError("explain needs known sizes, since the strategy depends on them")
    for x in arrays.values():
        static_shape(x.shape)  # refuses one that is too large

    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(*x) for x in enumerate(leaves)])
        return function(*args, **kwargs)

    with jax.default_device(device), partitioning.as_one_device(), journal.kept() as entries:
        lowered = jax.jit(call).lower({i: _unplaced(x) for i, x in arrays.items()})
    told = _joined([_kernels(each, device.platform != "cpu") for each in calls.of(lowered)])
    told.calls = _calls(lowered, entries)
    return told
