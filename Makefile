PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
AUDIT_PYTHON ?= python3.12
AUDIT_VENV ?= .venv-audit

.PHONY: demo test optax-tests lint benchmark audit gpu gpu-tests docs notebooks

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.digits

# Most of a test's time is code generation. With this, XLA rewrites and fuses as usual, but makes
# slower code in half the time. Tests of the last bits run without it.
QUICK := JAX_DISABLE_MOST_OPTIMIZATIONS=1

test: $(VENV)/has-dev
	$(QUICK) $(BIN)/python -m pytest -q -n auto -m "not tuned"
	$(BIN)/python -m pytest -q -n auto -m tuned

# Optax's own test files, against gradtx.optax. `make test` runs a few of them.
optax-tests: $(VENV)/has-dev
	$(QUICK) $(BIN)/python -m tests.optax.upstream

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

# Compiles for an H100 with no GPU. It installs 1.4 GB, and needs Linux and Python 3.12 or later.
audit: $(AUDIT_VENV)/ready
	$(AUDIT_VENV)/bin/python -m benchmarks.audit $(ROWS)

$(AUDIT_VENV)/ready: benchmarks/audit/requirements.txt
	$(AUDIT_PYTHON) -m venv $(AUDIT_VENV)
	$(AUDIT_VENV)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

# PYTHON must already have a CUDA build of JAX, and the dev extra.
gpu:
	$(PYTHON) -m benchmarks accelerator

gpu-tests:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q -n 12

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
