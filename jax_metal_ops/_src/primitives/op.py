"""The definition of an op, which is all that the primitives and the tools know about it."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

import numpy as np
from jax import Array

from jax_metal_ops._src import dispatch
from jax_metal_ops._src.sharding import Shard
from jax_metal_ops._src.typing import Aval, Axes, Choice, Dots, Jvp, Linear, Shape, Size, Tangents


@dataclasses.dataclass(frozen=True, kw_only=True)
class Params:
    """The static parameters of a call. A family of ops adds its own in a subclass."""

    implementation: Choice

    def attributes(self) -> dict[str, object]:
        """Gives the family's own attributes of the custom call, as docs/ffi.md defines them."""
        return {}

    def batched(self, dim: int, size: Size) -> Self:
        """Gives the parameters for arrays that have gained vmap's axis at position `dim`."""
        return self

    def for_shard(self, shape: Shape) -> Self:
        """Gives the parameters for one device's part of the main array, which has that shape."""
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineParams(Params):
    """The parameters of an op that works along some axes of its main array."""

    axes: Axes

    def attributes(self) -> dict[str, object]:
        return {"axes": np.array(self.axes, np.int64)}

    def batched(self, dim: int, size: Size) -> Self:
        return dataclasses.replace(self, axes=tuple(axis + (axis >= dim) for axis in self.axes))


Arrays = TypeVar("Arrays", bound=tuple[object, ...])
Types = TypeVar("Types", bound=tuple[Any, ...])
P = TypeVar("P", bound=Params)
Form = Callable[[Arrays, P], Sequence[Array]]
Candidates = Sequence[dispatch.Candidate[Form[Arrays, P]]]


@dataclass_transform(eq_default=False)
@dataclasses.dataclass(eq=False, repr=False)
class Op(abc.ABC, Generic[Arrays, Types, P]):
    """One computation that has kernels, such as `log_softmax`. `bind` applies it.

    An op's operands are a named tuple, with a field for each operand that its kernel family
    declares in `csrc/families/`. An absent operand is None. The type parameters are that tuple when
    it holds arrays, the same when it holds their types, and the op's `Params`.

    Every op must give `target` and `xla_form`. The defaults of `result_types` and `work` suit an op
    like softmax. The op then runs under `jit`, `vmap` and sharding, since those follow from the
    names that the family gives its axes. It needs `jvp` to be differentiated, `transpose` if it is
    linear, and `across_shards` if devices may split an axis that it works along. Using a rule that
    an op lacks raises NotImplementedError.

    Each subclass is made a dataclass, so its annotated fields are arguments of its constructor.
    """

    name: str  # Exported programs hold this name.
    crossovers: dispatch.Crossovers

    target: ClassVar[str]  # The FFI target of its kernel family.
    # Devices may split the main array's groups of axes, such as `*batch`, and also these.
    split_axes: ClassVar[tuple[str, ...]] = ()
    # XLA would gather a sharded input for the XLA form, so that form runs shard by shard too.
    xla_gathers: ClassVar[bool] = False
    # The op numbers the elements along its `axes` with 64-bit indices, so its XLA form needs x64.
    counts_elements: ClassVar[bool] = False
    # A device needs kernels for this dtype, in place of the arrays' own dtypes.
    kernel_dtype: ClassVar[np.dtype | None] = None
    is_derivative: ClassVar[bool] = False  # `explain` calls it the derivative of another op.
    debugged_result: ClassVar[int] = 0  # jax_debug_nans and jax_debug_infs look in this result.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, eq=False, repr=False)

    def __post_init__(self) -> None:
        DEFINED.setdefault(self.name, self)

    def __repr__(self) -> str:
        """This goes into the key of the compilation cache, so it must hold no address."""
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of a primitive's parameters must refer to the same definition."""
        return _named, (self.name,)

    def result_types(self, x: Types, params: P) -> Sequence[Aval]:
        """Gives the types of the results. By default there is one, like the first operand."""
        return [x[0].update(weak_type=False)]

    @abc.abstractmethod
    def xla_form(self, x: Arrays, params: P) -> Sequence[Array]:
        """Computes the results in plain JAX, on any platform."""

    def xla_form_on_cuda(self, x: Arrays, params: P) -> Sequence[Array]:
        """Replaces `xla_form` on NVIDIA GPUs, for an op that has a faster form there."""
        return self.xla_form(x, params)

    def work(self, x: Types, params: P) -> dispatch.Work:
        """Describes a call in the terms of its crossovers. By default, the op works on the lines of
        its first operand."""
        assert isinstance(params, LineParams)
        return dispatch.Work.on_lines(self.crossovers, x[0].dtype, x[0].shape, params.axes)

    def candidates(self, x: Types, params: P) -> Candidates[Arrays, P]:
        """Lists the ways to run a call, in order of preference. The last must accept every call."""
        on_cuda = dispatch.xla(self.xla_form_on_cuda, "cuda")
        return [*dispatch.KERNELS, on_cuda, dispatch.xla(self.xla_form)]

    def unsupported(self, x: Types, params: P, on_gpu: bool) -> str | None:
        """Names what a call needs and the kernels lack, apart from a dtype that a device lacks."""
        return None

    def may_overwrite(self, x: Types, params: P, is_computed: bool) -> bool:
        """Tells whether the result should overwrite a first operand that has no other use yet."""
        return False

    def across_shards(self, shard: Shard, x: Arrays, params: P) -> Sequence[Array]:
        """Computes one device's results, when devices split an axis that the op works along."""
        raise NotImplementedError(f"{self} has no merge across shards")

    def jvp(self, x: Arrays, dots: Dots, params: P) -> Jvp:
        """Gives the results and their tangents. Any tangents that it leaves off the end are zero.

        `dots` holds the operands' tangents that are not zero, by name. There is at least one.
        """
        raise NotImplementedError(f"{self} has no derivative")

    def transpose(self, cotangents: Tangents, x: Arrays, linear: Linear, params: P) -> Dots:
        """Gives the cotangents of the operands named in `linear`, whose values are not in `x`."""
        raise NotImplementedError(f"{self} has no transpose; use jax.vjp")


SomeOp = Op[Any, Any, Any]
DEFINED: dict[str, SomeOp] = {}


def _named(name: str) -> SomeOp:
    return DEFINED[name]
