"""The candidates that most ops have: our kernels, and the op's XLA form."""

import functools
import warnings
from typing import Any

import _jax_metal_ops as native

from jax_metal_ops._src import backends

from . import crossovers, settings
from .crossovers import NEVER, Verdict
from .decision import Candidate, Form, Request

NAMED = "the call names it"
_METAL_FAILS = "jax_metal_ops: warning: using the CPU, since Metal is not available"


def _unsupported(name: str, request: Request) -> str | None:
    """Names what the implementation has no kernel for, if the call needs any such thing."""
    lacking = (str(dtype) for dtype in request.dtypes if dtype not in backends.KERNEL_DTYPES[name])
    return next(lacking, None) or request.unsupported(name != "cpu")


def _test_named(name: str, request: Request) -> Verdict:
    """A call that names a kernel either gets that kernel or raises, unless it has no elements."""
    if request.platforms != (backends.PLATFORMS[name],):
        raise ValueError(
            f"implementation {name!r} needs arrays on JAX's {backends.PLATFORMS[name]!r} platform; "
            "move them with jax.device_put, use jax.default_device, or export for that one alone"
        )
    if lacking := _unsupported(name, request):
        backends.refuse_kernels(name, lacking)
    return Verdict(False, "an array is empty") if request.is_empty else Verdict(True, NAMED)


def _test_metal_size(request: Request) -> Verdict:
    call = request.custom_call()
    least = settings.metal_sizes()[str(call.attributes["op"])]
    if least >= NEVER:
        return Verdict(False, "Metal is not expected to beat the CPU at any size")
    size, unit = native.metal_size(*call), request.work().metal_unit
    if size < least:
        return Verdict(False, f"the CPU beats Metal below {least} {unit}, and this has {size}")
    if reason := backends.why_unavailable("metal"):
        warnings.warn(f"{_METAL_FAILS}: {reason}", RuntimeWarning, stacklevel=1)
        return Verdict(False, f"Metal is not available: {reason}")
    return Verdict(True, f"Metal beats the CPU from {least} {unit}, and this has {size}")


def judge_kernel(name: str, request: Request) -> Verdict | None:
    """Tests whether our "metal", "cuda" or "cpu" kernel should take a call."""
    if request.implementation is not None:
        return _test_named(name, request) if request.implementation == name else None
    platform, is_metal = backends.PLATFORMS[name], name == "metal"
    if request.is_exported or request.platforms != (platform,):
        return None
    if is_metal and not native.metal_is_built():
        return None
    if lacking := _unsupported(name, request):
        return Verdict(False, f"{'Metal has' if is_metal else 'there is'} no kernel for {lacking}")
    if reason := backends.why_unavailable(platform):
        return Verdict(False, reason)
    if request.is_empty:
        return Verdict(False, "an array is empty")
    if request.would_gather:
        return Verdict(False, "XLA can split its own form, but would gather the array for a kernel")
    if is_metal:
        return _test_metal_size(request)
    sizes = settings.cpu_sizes() if name == "cpu" else {}
    return crossovers.judge(platform, request.work(), request.is_computed, sizes)


KERNELS: tuple[Candidate[Any], ...] = tuple(
    Candidate(name, functools.partial(judge_kernel, name)) for name in backends.PLATFORMS
)


def xla(form: Form, only_on: str | None = None) -> Candidate[Form]:
    """A form in plain JAX. It accepts every call, or every call on the platform `only_on`."""

    def test(request: Request) -> Verdict | None:
        if only_on and request.platforms != (only_on,):
            return None
        if request.implementation == "xla":
            return Verdict(True, NAMED)
        if request.implementation is None and request.is_exported:
            return Verdict(True, "an exported program should run without this package")
        if request.platforms[0] not in backends.PLATFORMS.values():
            return Verdict(True, f"there are no kernels for the platform {request.platforms[0]}")
        return Verdict(True, "")  # The kernels have given the reason.

    return Candidate("xla", test, form)


def mps(form: Form) -> Candidate[Form]:
    """A form that the jax-mps plugin recognises, and runs as a fused kernel of its own."""

    def test(request: Request) -> Verdict | None:
        if request.platforms != ("mps",) or request.implementation or request.is_exported:
            return None
        return Verdict(True, "the jax-mps plugin has a fused kernel with the same meaning")

    return Candidate("mps", test, form)
