PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark gpu notebooks

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.digits

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: $(VENV)/has-dev
	$(BIN)/python -m benchmarks $(SUITES)

# PYTHON must already have a CUDA build of JAX, and the dev extra.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q -n 12
	$(PYTHON) -m benchmarks compact packed

notebooks: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

.PRECIOUS: $(VENV)/has-%
