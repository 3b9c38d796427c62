"""Every test that takes `backend` runs once on each implementation that the command line allows."""

import collections
import gc
import os
import random

# Test workers share one GPU. This must be set before JAX starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Splitting small programs over threads only makes more work. A test may give flags of its own.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")
# The persistent cache changes how calls are sharded. Its own test turns it on.
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
os.environ.pop("JAX_METAL_OPS_CPU_MIN_SIZE", None)

import _jax_metal_ops as native
import hypothesis
import jax
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.backends import check_implementation
from jax_metal_ops._src.core import choice
from tests.backends import Backend, take_every_kernel
from tests.meshes import make_mesh

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # tracing makes many objects, and few cycles

hypothesis.settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


# XLA's compiler takes most of the suite's time. These flags save half of that or more.
QUICK_XLA_FLAGS = ["--xla_backend_optimization_level=0"]
if jax.__version_info__[:2] == (0, 10):  # XLA aborts on a flag that it does not have.
    QUICK_XLA_FLAGS.append("--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    parser.addoption("--implementation", help="run only this one, and fail if it is unavailable")
    parser.addoption("--without-implementation", help="leave this one out")
    parser.addoption("--thin", action="store_true", help="take an eighth of every test's cases")
    parser.addoption(
        "--xla",
        choices=["real", "quick"],
        help="real: run only the tests that depend on the code that XLA generates; "
        "quick: run the others, with XLA's code generator set to compile quickly",
    )


def pytest_configure(config):
    if config.getoption("xla") == "quick":
        os.environ["XLA_FLAGS"] = " ".join([os.environ["XLA_FLAGS"], *QUICK_XLA_FLAGS])
    try:
        check_implementation(config.getoption("implementation"))
    except (ValueError, RuntimeError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    only = metafunc.config.getoption("implementation")
    names = [only] if only else jmo.implementations()
    backends = [
        Backend(name, instruction_set)
        for name in names
        if name != metafunc.config.getoption("without_implementation")
        for instruction_set in (native.instruction_sets() if name == "cpu" else [None])
    ]
    metafunc.parametrize("backend", backends, ids=str, indirect=True)


def backend_of(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("backend")


def needs_real_xla(item):
    is_marked = any(map(item.get_closest_marker, ("real_xla", "measured_default", "processor")))
    return is_marked or backend_of(item) == Backend("xla")


def one_in(item, backend):
    """How few of a test's cases the quick tier takes."""
    is_sweep = item.get_closest_marker("sweep")
    if item.get_closest_marker("never_thinned"):
        return 1
    if item.config.getoption("thin"):
        return 8
    if backend and backend.is_lesser:
        return 4  # the best instruction set shares its source
    if backend and backend.name == "xla":
        return 4 if is_sweep else 2  # it has no strategies, and is slow to compile
    if backend and backend.is_emulated and not is_sweep:
        return 2  # each case compiles a kernel, and the sweeps have every strategy
    return 2 if item.get_closest_marker("costly") else 1


def thin(items):
    """The slow tier takes the other cases, but never a test's first."""
    seen = collections.Counter()
    for item in items:
        backend = backend_of(item)
        key = item.path, item.originalname, backend
        # At random, as a stride would fall in step with some parameter.
        if seen[key] and random.Random(seen[key]).randrange(one_in(item, backend)):
            item.add_marker("slow")
        seen[key] += 1


def pytest_collection_modifyitems(config, items):
    """A run for one implementation takes the op suite, and that implementation's own folder."""
    only, without = config.getoption("implementation"), config.getoption("without_implementation")
    xla = config.getoption("xla")

    def wanted(item):
        if not all(m.kwargs["where"](backend_of(item)) for m in item.iter_markers("backends")):
            return False
        if xla and needs_real_xla(item) != (xla == "real"):
            return False
        folder = item.path.parent.name
        return folder != without and (not only or folder == only or "backend" in item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    thin(items)
    for item in items:
        if item.get_closest_marker("slow_if_emulated") and backend_of(item).is_emulated:
            item.add_marker("slow")


def pytest_runtest_setup():
    """JAX's caches hold millions of objects, which every full collection would walk again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or nanobind takes the frozen objects for leaks


@pytest.fixture
def backend(request):
    with request.param.selected():
        yield request.param


@pytest.fixture
def on_the_cpu():
    with Backend("cpu").selected():
        yield


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return make_mesh(request.param, request.param)


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def default_tuning():
    yield
    native.override_tuning({})


@pytest.fixture(autouse=True)
def kernels_by_default(request, monkeypatch):
    """Most arrays here are too small to repay a kernel. A test of the choice itself should jit
    functions of its own, since JAX remembers what an eager call lowered to."""
    if not request.node.get_closest_marker("measured_default"):
        monkeypatch.setattr(choice, "decide", take_every_kernel)
