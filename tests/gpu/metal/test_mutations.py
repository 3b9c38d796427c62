"""Puts each of these bugs into a copy of the project, and checks that the Metal tests catch it."""

import fcntl
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.gpu.metal import build, paths

pytestmark = [pytest.mark.target(name="mutations"), pytest.mark.usefixtures("metal_mock")]

COPY = paths.BUILD / "mutant"
COPIED = ["CMakeLists.txt", "pyproject.toml", "cmake", "csrc", "kernels", "jax_metal_ops", "tests"]
# No bug goes into the CPU kernels, so the copy links the ones that are already built. Compiling
# them would take most of its build.
BUILT_CPU_KERNELS = {
    "csrc/cpu/CMakeLists.txt": f"""
add_library(jmo_cpu STATIC IMPORTED GLOBAL)
set_target_properties(jmo_cpu PROPERTIES
  IMPORTED_LOCATION "{build.OUTPUT}/package/csrc/cpu/libjmo_cpu.a")
"""
}

# Each mutation is a file, a pattern whose first match is replaced, the replacement, and a pattern
# that the failing tests must print.
RUNTIME_MUTATIONS = {
    "a barrier removed": (
        "kernels/lines/rows.h",
        r"metal::threadgroup_barrier\(.*\);",
        "",
        "race with",
    ),
    "an address space dropped": (
        "kernels/lines/rows.h",
        r"thread (Footprint<C>&)",
        r"\1",
        "needs an address space",
    ),
    "a tail one too long": (
        "kernels/lines/rows.h",
        r"long\(end\) - first",
        "long(end) + (end != 0) - first",
        "out-of-bounds",
    ),
    "a last pack read whole, which changes no result": (
        "kernels/lines/tile.h",
        r"C::ragged && at\.near_end",
        "false",
        "out-of-bounds read",
    ),
    "a no-copy pointer not rounded": (
        "csrc/gpu/metal/bindings.cc",
        r"begin = first / kPageBytes \* kPageBytes",
        "begin = first",
        "not aligned to a 16 KiB page",
    ),
    "shared pages not merged": (
        "csrc/gpu/metal/bindings.cc",
        r"spans\.back\(\)\.end <= begin",
        "begin != 0",
        "two no-copy buffers share a page",
    ),
    "a wrapper leaked": (
        "csrc/gpu/metal/bindings.cc",
        r"wrapper = NS::TransferPtr",
        "wrapper = NS::RetainPtr",
        "MTLBuffer outlives its call",
    ),
    "results not copied back": (
        "csrc/gpu/metal/runtime.cc",
        r"bindings\.copy_back\(\);",
        "",
        r"-2\.6\d*e\+36",  # The emulator's poison reads as this float.
    ),
}

ATTENTION_MUTATIONS = {
    "a tile replaced while it is read": (
        "kernels/attention/walk.h",
        r"if \(!ahead\) synchronize\(\);",
        "",
        "race with",
    ),
    "a key past the last one written": (
        "kernels/attention/key_gradient.h",
        r"key >= params\.shape\.keys",
        "key > params.shape.keys",
        "out-of-bounds write|race with a write",
    ),
    "a window one too wide": (
        "kernels/attention/entry.h",
        r"offset - shape\.left",
        "offset - shape.left - 1",
        "output: .* are wrong",
    ),
    "sums not rescaled to a new max": (
        "kernels/attention/forward.h",
        r"sums\(i, j\) \*= shrink",
        "sums(i, j) *= 1",
        "output: .* are wrong",
    ),
    "parts merged without their weights": (
        "kernels/attention/forward.h",
        r"\+= weight \* F32",
        "+= F32",
        "output: .* are wrong",
    ),
    "the scores' gradient not centred": (
        "kernels/attention/backward.h",
        r"\(product - mean\)",
        "product",
        "(query|key|bias|scale): .* are wrong",
    ),
    "NVIDIA's lanes taken for Apple's": (
        "kernels/prelude/matrix.h",
        r"lane / 16 \* 4 \+ lane / 2 % 4(.*\n.*)lane / 8 % 2 \* 4 \+ lane % 2 \* 2",
        r"lane / 4\1lane % 4 * 2",
        "this GPU lays them out",
    ),
    "a product of the wrong squares": (
        "kernels/prelude/matrix.h",
        r"square\(b, 1, column\)",
        "square(b, column, 1)",
        "this GPU multiplies them wrongly",
    ),
}

TOP_K_MUTATIONS = {
    "an entry of top_k repeated in the next batch": (
        "kernels/top_k/select.h",
        r"(Gather\{self\.storage\}\)) - 1",
        r"\1",
        "Arrays are not equal",
    ),
}

PAIRWISE_MUTATIONS = {
    "a tile of columns replaced while it is read": (
        "kernels/pairwise/pairwise.h",
        r"metal::threadgroup_barrier\(.*\);",
        "",
        "race with",
    ),
    "a table's index not clamped at its end": (
        "kernels/formula/steps.h",
        r"I\(size - 1\)",
        "I(size)",
        "out-of-bounds read",
    ),
    "a last run past the last column": (
        "kernels/pairwise/pairwise.h",
        r"C::lanes < count; place \+= C::run",
        "C::lanes <= count; place += C::run",
        "Arrays are not equal",
    ),
    "a tie with the last selected entry dropped": (
        "kernels/pairwise/operators.h",
        r"at\[i\] < w\.least",
        "at[i] <= w.least",
        "Arrays are not equal",
    ),
    "a leg that forgets the legs before it": (
        "kernels/pairwise/pairwise.h",
        r"if \(first_tile > 0\)",
        "if (false)",
        "Arrays are not equal",
    ),
}

VARIANT_MUTATIONS = {
    "a field read past the last position": (
        "kernels/attention/functions.h",
        r"smaller\(position, last\)",
        "smaller(position, last + 1)",
        "out-of-bounds read",
    ),
    "a distance with the wrong sign": (
        "kernels/attention/scores.h",
        r"float\(-step\)",
        "float(step)",
        "Not equal to tolerance",
    ),
    "the short way taken far from zero": (
        "kernels/attention/scores.h",
        r"largest\[0\] < NearTanh::end\(\)",
        "largest[0] >= 0",
        "Not equal to tolerance",
    ),
}

# Each group of bugs is paired with the tests that must catch them.
ATTENTION_TEST = "tests/ops/attention/test_values.py::test_all_options_together"
VARIANT_TEST = "tests/ops/attention/test_functions.py::test_each_score_function"
VARIANTS = "two for each query", "positions", "soft cap"
GROUPS = [
    (RUNTIME_MUTATIONS, ["tests/gpu/metal/test_runtime.py"]),
    (ATTENTION_MUTATIONS, [f"{ATTENTION_TEST}[metal-tiled]", f"{ATTENTION_TEST}[metal-split]"]),
    (VARIANT_MUTATIONS, [f"{VARIANT_TEST}[metal-{name}-tiled]" for name in VARIANTS]),
    (TOP_K_MUTATIONS, ["tests/ops/top_k/test_values.py::test_every_strategy"]),
    (PAIRWISE_MUTATIONS, ["tests/gpu/test_pairwise_kernels.py::test_a_strategy"]),
]
MUTATIONS = {bug: (*change, tests) for bugs, tests in GROUPS for bug, change in bugs.items()}

# The quick tier takes these bugs, which are caught in different ways. The slow tier has the others.
QUICK = [
    "a barrier removed",
    "an address space dropped",
    "a tail one too long",
    "a wrapper leaked",
    "a window one too wide",
    *TOP_K_MUTATIONS,
    "a last run past the last column",
]
SLOW = [bug for bug in MUTATIONS if bug not in QUICK]


def copy_project(changes: dict[str, str]) -> None:
    """Copies the project. Only files that differ are written, so that its build is incremental."""
    files = [
        path for name in COPIED for path in [paths.ROOT / name, *paths.ROOT.glob(f"{name}/**/*")]
    ]
    wanted = {
        str(path.relative_to(paths.ROOT)): path.read_bytes()
        for path in files
        if path.is_file() and path.suffix != ".pyc"
    }
    wanted |= {name: text.encode() for name, text in changes.items()}
    for path in (path for name in COPIED for path in COPY.glob(f"{name}/**/*")):
        if path.is_file() and str(path.relative_to(COPY)) not in wanted:
            path.unlink()
    for name, content in wanted.items():
        path = COPY / name
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    headers = COPY / build.metal_cpp().relative_to(paths.ROOT)
    if not headers.exists():
        shutil.copytree(build.metal_cpp(), headers)


def run_tests(changes: dict[str, str], tests: list[str]) -> subprocess.CompletedProcess:
    """Builds the changed copy, and runs the given tests on it as `make test-metal` would."""
    options = ["--implementation=metal", "-x", "--tb=line", "-m", ""]  # No case is thinned out.
    COPY.mkdir(parents=True, exist_ok=True)
    with open(COPY / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        copy_project(BUILT_CPU_KERNELS | changes)
        subprocess.run([sys.executable, "-m", "tests.gpu.metal.build"], cwd=COPY, check=True)
        return subprocess.run(
            [sys.executable, "-m", "pytest", *tests, *options],
            cwd=COPY,
            env=os.environ | {"PYTHONPATH": str(COPY / build.OUTPUT.relative_to(paths.ROOT))},
            capture_output=True,
            text=True,
        )


def test_the_unchanged_copy_passes():
    process = run_tests({}, [test for _, tests in GROUPS for test in tests])
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout


@pytest.mark.parametrize(
    "bug", [*QUICK, *(pytest.param(bug, marks=pytest.mark.slow) for bug in SLOW)]
)
def test_the_bug_is_caught(bug):
    file, pattern, replacement, finding, tests = MUTATIONS[bug]
    mutated, count = re.subn(pattern, replacement, (paths.ROOT / file).read_text(), count=1)
    assert count, f"{file} has changed: update this mutation"
    process = run_tests({file: mutated}, tests)
    assert process.returncode == pytest.ExitCode.TESTS_FAILED, process.stdout
    assert re.search(finding, process.stdout), process.stdout
