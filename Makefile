PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
AUDIT_VENV ?= .venv-audit

.PHONY: demo test pairs optax-tests lint benchmark audit gpu gpu-tests docs notebooks

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.digits

# Most of a test's time is code generation. With this, XLA rewrites and fuses as usual, but makes
# slower code in half the time. Tests of the last bits run without it.
QUICK := JAX_DISABLE_MOST_OPTIMIZATIONS=1 JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0

# A fifth of the programs that the tests compile are compiled by another test too.
test: export JAX_COMPILATION_CACHE_DIR := $(abspath $(VENV))/compiled
test: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0

# The tests start many processes. Without cached bytecode, each takes 8 s to import its libraries.
unexport PYTHONDONTWRITEBYTECODE

# The NNX of Flax 0.12.12 does not import with jax 0.12.2. Its tests find jax 0.12.1 here first.
NNX_JAX := $(abspath $(VENV))/jax-for-nnx

test: $(VENV)/has-dev $(NNX_JAX)
	$(QUICK) $(BIN)/python -m pytest -q -n auto --dist worksteal -m "not tuned and not nnx"
	$(BIN)/python -m pytest -q -n auto -m tuned
	$(QUICK) PYTHONPATH=$(NNX_JAX) $(BIN)/python -m pytest -q -n auto -m nnx

$(NNX_JAX): | $(VENV)/has-dev
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ jax==0.12.1 jaxlib==0.12.1

# Optax's own test files, against gradtx.optax. `make test` runs a few of them.
optax-tests: $(VENV)/has-dev
	$(QUICK) $(BIN)/python -m tests.optax.upstream

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

# Compiles for an H100 with no GPU. It installs 1.4 GB, and needs Linux.
audit: $(AUDIT_VENV)/ready
	$(AUDIT_VENV)/bin/python -m benchmarks.audit $(ROWS)

$(AUDIT_VENV)/ready: benchmarks/audit/requirements.txt
	$(PYTHON) -m venv $(AUDIT_VENV)
	$(AUDIT_VENV)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

# PYTHON must already have a CUDA build of JAX, and the dev extra.
gpu:
	$(PYTHON) -m benchmarks accelerator
	$(PYTHON) -m benchmarks large

gpu-tests:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q -n 12 -m "not nnx"

docs: $(VENV)/has-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site
	@echo Open build/site/index.html

notebooks: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

.PRECIOUS: $(VENV)/has-%

# Every pair of pieces, which takes many hours. PAIRS=0:729 takes the wrappers around each other.
PAIRS ?= all
pairs: $(VENV)/has-dev
	$(QUICK) PAIRS=$(PAIRS) $(BIN)/python -m pytest -q -n auto tests/pairs
