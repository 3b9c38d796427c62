"""Reports what a program would run, from the decisions that were recorded as it was lowered."""

import collections
import operator
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import _jax_metal_ops as native
import jax
import numpy as np

import jax_metal_ops
from jax_metal_ops._src import dispatch, sharding
from jax_metal_ops._src.arguments import is_static, is_traced, static_shape

from . import calls

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = _PACKAGE, Path(jax.__file__).parent


class Launch(NamedTuple):
    kernel: str
    groups: int
    threads: int  # The number in each group.


class ExplainedCall(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    implementation: str
    reason: str
    axes: tuple[int, ...] | None = None
    source: str | None = None  # The caller's line, as "file:line".
    is_derivative: bool = False
    step: str | None = None  # It names the op, if the public function runs several.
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
            what += f", at {Path(self.source).name}"
        if self.times > 1:
            what += f", {self.times} times"
        return f"{what}: {self.implementation}, since {self.reason}"


class Explanation(NamedTuple):
    implementation: str
    strategy: str | None
    launches: tuple[Launch, ...]
    calls: tuple[ExplainedCall, ...]

    def __str__(self) -> str:
        lines = "\n".join(map(str, self.calls))
        return lines or "No result depends on a function of jax_metal_ops."


def _plan(record: dispatch.Record) -> tuple[str | None, list[Launch]]:
    """Asks the extension for the strategy and the launches of a kernel that has been chosen."""
    if record.custom_call is None:
        return None, []
    if record.implementation == "cpu":
        return native.cpu_strategy(*record.custom_call()), []
    plan = native.plan(record.implementation, *record.custom_call())
    return plan.strategy, [Launch(each.name, each.groups, each.threads) for each in plan.launches]


def _call_site(record: dispatch.Record) -> tuple[str | None, str | None]:
    """Finds which public function was called, and the user's line that called it.

    There is no such line if `explain` called the public function itself.
    """
    function = None
    for frame in record.traceback.frames if record.traceback else ():  # The innermost comes first.
        path = Path(frame.file_name)
        if path == Path(__file__):
            break
        if path.parent == _PACKAGE:
            function = "random." * (path.stem == "random") + frame.function_name
        elif path.is_relative_to(_PACKAGE) and frame.function_name.endswith("matmul__"):
            function = "@"
        elif function and not any(map(path.is_relative_to, _LIBRARIES)):
            return function, f"{path}:{frame.line_num}"
    return function, None


def _explained(record: dispatch.Record) -> ExplainedCall:
    function, source = _call_site(record)
    what = function or record.op, record.main.dtype.name, record.main.shape
    why = record.implementation, record.reason
    return ExplainedCall(*what, *why, record.axes, source, record.is_derivative, step=record.op)


def _counted(records: list[dispatch.Record]) -> tuple[ExplainedCall, ...]:
    """Counts the calls that are alike. It names the steps only of a call that has several."""
    counts = collections.Counter(map(_explained, records))
    place = operator.attrgetter("op", "source", "is_derivative")
    steps = collections.Counter(where for where, _ in {(place(c), c.step) for c in counts})
    return tuple(
        call._replace(times=times, step=call.step if steps[place(call)] > 1 else None)
        for call, times in counts.items()
    )


def _joined(names: Iterable[str | None]) -> str | None:
    return " + ".join(dict.fromkeys(filter(None, names))) or None


def _explanation(records: list[dispatch.Record]) -> Explanation:
    plans = list(map(_plan, records))
    kernels = (x.implementation for x in records if x.implementation not in ("xla", "mps"))
    return Explanation(
        implementation=_joined(kernels) or "xla",
        strategy=_joined(strategy for strategy, _ in plans),
        launches=tuple(launch for _, launches in plans for launch in launches),
        calls=_counted(records),
    )


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct)


def _may_be_static(leaf: object) -> bool:
    """A few known integers may be a shape, axes or a count, which must not be traced."""
    if not isinstance(leaf, np.ndarray | jax.Array) or is_traced(leaf):
        return False
    return leaf.ndim <= 1 and leaf.size <= 64 and jax.dtypes.issubdtype(leaf.dtype, np.integer)


def _unplaced(x: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))


def _device(arrays: list[Any]) -> jax.Device:
    """Finds the device on which JAX would run a call with these arrays."""
    for x in (x for x in arrays if not is_traced(x)):
        placement = getattr(x, "sharding", None)
        abstract = isinstance(getattr(placement, "mesh", None), jax.sharding.AbstractMesh)
        if placement is not None and not abstract and getattr(x, "committed", True):
            return min(x.sharding.addressable_devices, key=operator.attrgetter("id"))
    with jax.ensure_compile_time_eval():
        return jax.device_put(0).device


def explain(op: Callable[..., object] | str, /, *args: object, **kwargs: object) -> Explanation:
    """Tells what `op(*args, **kwargs)` would run on one device, and why, without running it.

    Args:
      op: One of this package's functions, its name, or any function that calls them.
      *args, **kwargs: Its arguments. An array may be given as a `jax.ShapeDtypeStruct`.

    Returns:
      A named tuple, which prints as one line for each call of this package. It has four fields.

      `calls` has an entry for each of those lines, with the fields `op`, `dtype`, `shape`,
      `implementation`, `reason`, `axes`, `source` (the caller's line) and `times` (how often the
      program makes that call).

      `implementation` and `strategy` describe the kernels that would run. Several are joined by
      " + ". If no kernel would run, they are "xla" and None.

      `launches` lists the launches of our kernels on a GPU. Each has the `kernel`'s name, the
      number of `groups`, and the number of `threads` in each group.

      The printed lines, the strategies and the launches are for people to read, and may change in
      any release.

    >>> import jax
    >>> print(explain("softmax", jax.ShapeDtypeStruct((8, 100), "float32"), implementation="xla"))
    softmax of float32[8, 100] along axis 1: xla, since the call names it
    """
    try:
        function = operator.attrgetter(op)(jax_metal_ops) if isinstance(op, str) else op
    except AttributeError:
        raise ValueError(f"explain: jax_metal_ops has no function named {op!r}") from None
    if isinstance(function, jax.stages.Wrapped):
        # As an inner jit, the function would hide that its arguments are in memory.
        function = cast(Any, function).__wrapped__
    leaves, structure = jax.tree.flatten((args, kwargs))
    device = _device([leaf for leaf in leaves if _is_array(leaf)])
    leaves = [np.asarray(leaf) if _may_be_static(leaf) else leaf for leaf in leaves]
    arrays = {i: x for i, x in enumerate(leaves) if _is_array(x) and not _may_be_static(x)}
    if not all(is_static(x.shape) for x in arrays.values()):
        raise ValueError("explain needs known sizes, since the strategy depends on them")
    for x in arrays.values():
        static_shape(x.shape)  # This refuses an array that is too large.

    def call(traced: dict[int, object]) -> object:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(*x) for x in enumerate(leaves)])
        return function(*args, **kwargs)

    with jax.default_device(device), sharding.as_one_device(), dispatch.recording() as records:
        lowered = jax.jit(call).lower({i: _unplaced(x) for i, x in arrays.items()})
    by_mark = {f"{dispatch.MARK}{i}": record for i, record in enumerate(records)}
    return _explanation([by_mark[target] for target in calls.targets(lowered) if target in by_mark])
