# Each target sets up what it needs in .venv. docs/testing.md describes the targets that run tests.

PYTHON ?= python3
# These two Pythons run the oldest and the newest jax that we support.
PYTHON_oldest ?= python3.11
PYTHON_newest ?= python3.12
BIN := $(CURDIR)/.venv/bin
STAMPS := .venv/stamps
# With worksteal, neighbouring tests run in one worker, and so share what JAX has traced.
WORKERS := -n auto --dist worksteal
PYTEST := "$(BIN)/python" -m pytest $(WORKERS)
BUILD_OPTIONS := -C build-dir=build/package -C cmake.define.JMO_WERROR=$(if $(CI),ON,OFF)
export PATH := $(BIN):$(PATH)
# The tests start Python many times, and each start would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := $(shell find csrc kernels tests -name '*.h' -o -name '*.cc' -o -name '*.metal')
SOURCES := $(shell find csrc kernels cmake jax_metal_ops -type f -not -name '*.pyc')

.PHONY: build demo bench test test-host test-metal test-arm64 test-cross test-install test-slow
.PHONY: test-mutations test-versions test-jax-oldest test-jax-newest test-apple-compiler lint clean
.PHONY: test-slow-host test-slow-metal sinkhorn
.PRECIOUS: $(STAMPS)/group-%

build: $(STAMPS)/package

# FLAGS=--long adds the longer cases.
demo: build $(STAMPS)/group-demo
	"$(BIN)/python" examples/demo.py $(FLAGS)

# FLAGS=--help lists the options.
sinkhorn: build $(STAMPS)/group-sinkhorn
	"$(BIN)/python" examples/sinkhorn.py $(FLAGS)

bench: build
	"$(BIN)/python" -m jax_metal_ops bench

test: test-host test-metal

test-host: build $(STAMPS)/group-test
	$(PYTEST) --without-implementation metal --xla real
	$(PYTEST) --without-implementation metal --xla quick

# A Mac has real Metal. Elsewhere the same runtime talks to a mock, which has its own build folder.
ifneq ($(shell uname),Darwin)
WITH_METAL := "$(BIN)/python" -m tests.gpu.metal.build && PYTHONPATH=build/metal-mock
endif

test-metal: build $(STAMPS)/group-test
	$(WITH_METAL) $(PYTEST) --implementation metal --xla real
	$(WITH_METAL) $(PYTEST) --implementation metal --xla quick

test-mutations: build $(STAMPS)/group-test
	$(WITH_METAL) $(PYTEST) -m 'target(name="mutations") and not slow' --implementation metal \
	  tests/gpu/metal/test_mutations.py

# loadgroup deals the tests out one at a time, so the long ones run side by side.
test-arm64: build $(STAMPS)/group-test
	"$(BIN)/python" -m tests.arm64.build
	$(PYTEST) -m 'target(name="arm64") and not slow' --dist loadgroup

test-cross: build $(STAMPS)/group-test
	$(PYTEST) -m 'target(name="cross")'

test-install: build $(STAMPS)/group-test
	$(PYTEST) -m 'target(name="install")'

# The tests that are the most sensitive to the version of jax: sharding and the other
# transformations, the default, the XLA forms, recomputed inputs, the ops that follow JAX's bits, and
# the compiler of formulas, which reads JAX's primitives.
CORE := tests/default tests/ffi tests/tools/test_explain.py \
  $(patsubst %,tests/core/test_%.py,choice sums sharding out_sharding processes platforms mps jax_features) \
  $(patsubst %,tests/ops/test_%.py,xla_forms recomputed_inputs one_pass) \
  $(patsubst %,tests/ops/%,fill random loss sample top_k) \
  $(patsubst %,tests/formulas/test_%.py,arrays calls equality) \
  $(patsubst %,tests/ops/pairwise/test_%.py,arguments sharding) \
  $(patsubst %,tests/ops/attention/test_%.py,default transformations sharding arguments) \
  $(patsubst %,tests/ops/attention/test_functions_%.py,in_jax rules sharded)
# The version of jax makes no difference to an older instruction set.
CORE_OPTIONS := $(CORE) -k 'not baseline'
# Naming the last Flax and optax that accept jax 0.5.0 spares pip a search for them.
JAX_oldest := jax==0.5.0 absl-py flax==0.10.4 optax==0.2.5
JAX_newest := jax

test-versions:
	$(MAKE) test-jax-oldest
	$(MAKE) test-jax-newest

# The build is isolated, as a user's is, but reuses the kernels that `make build` has compiled.
test-jax-oldest test-jax-newest: test-jax-%:
	$(PYTHON_$*) -m venv build/jax-$*
	build/jax-$*/bin/python -m pip install --quiet 'pip>=25.1'
	build/jax-$*/bin/python -m pip install --quiet --upgrade --no-compile $(BUILD_OPTIONS) . \
	  $(JAX_$*) --group core-test --group references
	build/jax-$*/bin/python -c 'import jax, optax; print("jax", jax.__version__)'
	build/jax-$*/bin/python -m pytest $(WORKERS) $(CORE_OPTIONS) --xla real
	build/jax-$*/bin/python -m pytest $(WORKERS) $(CORE_OPTIONS) --xla quick

test-apple-compiler: build $(STAMPS)/group-test
	$(PYTEST) -m 'target(name="apple-compiler")'

test-slow: test-slow-host test-slow-metal

# The second run repeats the quick tier's XLA forms, with XLA's code generator as users have it.
test-slow-host: build $(STAMPS)/group-test
	$(PYTEST) -m 'slow or exhaustive' --dist loadgroup --without-implementation metal
	$(PYTEST) --implementation xla

test-slow-metal: build $(STAMPS)/group-test
	$(WITH_METAL) $(PYTEST) -m 'slow or exhaustive' --dist loadgroup --implementation metal

lint: $(STAMPS)/group-build $(STAMPS)/group-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/clang-format" --dry-run --Werror $(NATIVE)

clean:
	rm -rf .venv build .pytest_cache

$(STAMPS)/venv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "Python 3.11 or newer is needed. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet 'pip>=25.1'
	@mkdir -p $(STAMPS) && touch $@

$(STAMPS)/group-%: pyproject.toml $(STAMPS)/venv
	"$(BIN)/python" -m pip install --quiet --group $*
	@touch $@

$(STAMPS)/package: $(SOURCES) CMakeLists.txt $(STAMPS)/group-build
	"$(BIN)/python" -m pip install --quiet --no-build-isolation --no-deps $(BUILD_OPTIONS) .
	@touch $@
