PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := src/float_array/kernels
OLDEST := numpy==2.1.3 ml-dtypes==0.5.0 tqdm==4.66.3

.PHONY: check lint test test-oldest demo bench stress kernels

test: lint
	$(BIN)/python -m pytest -q

# The quick part, for use while you work.
check: lint
	$(BIN)/python -m pytest -q -m "not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The same tests with the oldest versions of the required dependencies that pyproject.toml allows.
test-oldest: VENV = .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]" $(OLDEST)
	$(VENV)/bin/python -m pytest -q

demo: $(VENV)/.demo
	$(BIN)/python examples/embed.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m stress $(ARGS)

kernels:
	$(PYTHON) $(KERNELS)/build.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed. Installing compiles the kernels.
$(VENV)/.%: pyproject.toml $(KERNELS)/build.py $(wildcard $(KERNELS)/*.[ch]) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
