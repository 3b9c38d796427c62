"""The suite's tiers and shared fixtures. conftest.py loads this wherever tests run."""

import atexit
import gc
import os
import signal

import _jax_metal_ops as native
import hypothesis
import jax
import pytest

from tests import backends, meshes, selection

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000)  # Tracing makes many objects, and few cycles.
atexit.register(gc.unfreeze)  # Otherwise nanobind takes the frozen objects for leaks.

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


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, which the tests of the commands send.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        # A worker that has sent its results would still spend seconds on freeing JAX's caches.
        atexit.register(os._exit, 0)
    if config.getoption("xla") == "quick":
        os.environ["XLA_FLAGS"] = " ".join([os.environ["XLA_FLAGS"], *QUICK_XLA_FLAGS])
        # Lowering is faster if the program need not record where each op was called.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if config.pluginmanager.has_plugin("cacheprovider"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends.on_this_machine(), ids=str, indirect=True)


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def is_marked(item, *names):
    return any(marker.name in names for marker in item.iter_markers())


def suits_its_backend(item):
    return all(marker.kwargs["where"](backend_of(item)) for marker in item.iter_markers("backends"))


def is_asked_for(item):
    """Whether the options take a test. A folder named after an implementation belongs to it."""
    option, backend = item.config.getoption, backend_of(item)
    needs_real_xla = is_marked(item, "real_xla", "also_on_arm64")
    if option("xla") and needs_real_xla != (option("xla") == "real"):
        return False
    owner = backend.name if backend else item.path.parent.name
    return owner != option("without_implementation") and option("implementation") in (None, owner)


def pytest_collection_modifyitems(config, items):
    suitable = list(filter(suits_its_backend, items))
    for item in suitable:
        if is_marked(item, "slow_if_emulated") and backend_of(item).is_emulated:
            item.add_marker("slow")
    # The selection comes before the options, so that every pass of `make test` makes the same one.
    quick = [item for item in suitable if not is_marked(item, "slow", "exhaustive")]
    for item in selection.left_out(quick):
        item.add_marker("exhaustive")
    wanted = list(filter(is_asked_for, suitable))
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted


def pytest_runtest_setup():
    # JAX's caches hold millions of objects, which every full collection would walk again.
    gc.collect()
    gc.freeze()


def pytest_runtest_teardown():
    native.override_tuning({})
    meshes.use_compilation_cache(True)


@pytest.fixture
def backend(request):
    """Runs the test once on each implementation, and on each of the CPU's instruction sets."""
    with request.param.selected():
        yield request.param


@pytest.fixture
def layout(request, backend):
    """An indirect parameter: a layout with its tuning applied, as this backend should run it."""
    return request.param.on(backend)


@pytest.fixture
def on_the_cpu():
    """Makes the CPU JAX's default device, even on a machine with a GPU."""
    with backends.CPU.selected():
        yield


@pytest.fixture
def kernels_by_default():
    """Makes calls that name no implementation take a kernel, however small their arrays are."""
    with backends.kernels_at_any_size():
        yield


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    return meshes.make_mesh(request.param, request.param)


@pytest.fixture
def explicit_mesh():
    """A mesh with explicit axes, which is JAX's current mesh during the test."""
    mesh = meshes.make_mesh("Explicit", "Explicit")  # This skips the test on an old jax.
    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield
