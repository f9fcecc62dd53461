PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Two processes. Each test file runs in one of them, since its tests share servers, pools and clusters.
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist loadfile
# The tests and benchmarks compare with mergekit, whose version pins conflict with other packages.
MERGEKIT := --no-deps mergekit==0.1.5 immutables
KERNELS := src/float_array/kernels/native
C_SOURCES := $(wildcard $(KERNELS)/*.[ch]) src/float_array/include/float_array/abi.h
# The build tools have a small environment of their own.
TOOLS := .venv-tools
SYSTEM := src/float_array/system
# Checks only the files that it is given, and leaves the cache of the main run alone.
MYPY_SYSTEM = $(BIN)/mypy --follow-imports=skip --cache-dir=/dev/null
MAKERS := tests/makers
OLDEST := numpy==2.1.3 ml-dtypes==0.5.0 tqdm==4.66.3 xxhash==3.5.0 backports.zstd==1.0.0
OLDEST_TORCH := torch==2.6.0
TORCH_TESTS := tests/checkpoints/distributed/test_collective.py tests/frameworks/test_torch.py
# Beside tests/kernels, which tries every level, these run again with the NumPy fallback.
FALLBACK_TESTS := $(addprefix tests/,models/test_cast.py models/test_average.py models/test_compare.py \
	sources/test_blockwise.py ops/test_chunked.py)
CORE_TESTS := tests/runtime tests/stress/test_graphs.py tests/workers/test_submit.py \
	$(patsubst %,tests/arrays/test_%.py,conformance deferred owned) tests/weights/test_weight_map.py \
	$(patsubst %,tests/sources/test_%.py,array blockwise concat views) \
	$(patsubst %,tests/ops/test_%.py,chunked dispatch donation)

.PHONY: check lint test test-makers test-native test-oldest test-free-threaded demo bench stress kernels gpu \
	wheels test-arm test-windows test-macos

test: lint
	$(PYTEST)
	FLOAT_ARRAY_KERNELS=numpy $(PYTEST) -m "not slow" $(FALLBACK_TESTS)

# The quick part, for use while you work.
check: lint
	$(PYTEST) -m "not slow or smoke"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(MYPY_SYSTEM) --platform win32 $(SYSTEM)/windows.py $(SYSTEM)/shm/windows.py
	$(MYPY_SYSTEM) --platform darwin $(foreach x,posix macos,$(SYSTEM)/$x.py $(SYSTEM)/shm/$x.py)
	@# The variable stops pyright's launcher from asking the network for a newer version.
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python
	@# Tests start hundreds of processes, which may be forbidden to write bytecode.
	$(BIN)/python -m compileall -q src

# The C and C++ headers with both binders, under the sanitizers, and against a built wheel. Needs cmake.
test-native: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/native/test_*.py tests/native/full.py

# Quantized weights against their makers' own libraries. llmcompressor has an environment of its own.
# The other libraries are installed without their pins, into an environment that also sees $(VENV).
# The variables stop bitsandbytes from looking for a kernel on the hub, and torch from compiling.
test-makers: $(VENV)/.dev
	$(PYTHON) -m venv .venv-llmcompressor
	.venv-llmcompressor/bin/python -m pip install --quiet --no-compile --editable . -r $(MAKERS)/requirements-llmcompressor.txt
	.venv-llmcompressor/bin/python -m pytest -q $(MAKERS)/check_llmcompressor_floats.py
	$(BIN)/python -m pytest -q $(MAKERS)/check_quantize.py $(MAKERS)/check_quantized_families.py
	$(PYTHON) -m venv .venv-makers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-makers/bin/python -c 'import site; print(site.getsitepackages()[0])')/dev.pth"
	.venv-makers/bin/python -m pip install --quiet --upgrade datasets setuptools wheel
	.venv-makers/bin/python -m pip install --quiet --no-deps --no-build-isolation \
		-r $(MAKERS)/requirements-floats.txt -r $(MAKERS)/requirements-integers.txt
	HF_HUB_OFFLINE=1 TORCHDYNAMO_DISABLE=1 .venv-makers/bin/python -m pytest -q \
		$(patsubst %,$(MAKERS)/check_%.py,modelopt comfyui bitsandbytes gptq_awq mlx)

# The same tests with the oldest versions of the dependencies that pyproject.toml allows.
test-oldest: VENV = .venv-oldest
test-oldest:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[dev]" $(OLDEST)
	$(PYTEST)
	@# The oldest torch has an environment of its own, since the tests' peers need a newer one.
	$(PYTHON) -m venv $(VENV)-torch
	$(VENV)-torch/bin/python -m pip install --quiet --editable ".[cloud]" $(OLDEST_TORCH) \
		pytest pytest-timeout safetensors "moto[s3]" flask flask-cors
	$(VENV)-torch/bin/python -m pytest -q $(TORCH_TESTS) -k "not e8m0"

# The core's tests and the random graphs, on a Python such as python3.14t. The GIL must be off to
# begin with, and an import that turns it on is an error.
test-free-threaded: VENV = .venv-free-threaded
test-free-threaded: export PYTHONWARNINGS = error:The global interpreter lock:RuntimeWarning
test-free-threaded:
	@$(PYTHON) -c 'import sys; getattr(sys, "_is_gil_enabled", lambda: True)() and \
		sys.exit("This Python has the GIL on. Pass PYTHON=python3.14t.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable . pytest pytest-timeout
	$(BIN)/python -m pytest -q $(CORE_TESTS)

# The source distribution and the wheels, in dist/. Needs cross compilers and micromamba.
wheels: $(TOOLS)/.done
	$(TOOLS)/bin/python -m tools.wheels

# The aarch64 wheel under qemu.
test-arm: $(TOOLS)/.done $(VENV)/.dev
	$(TOOLS)/bin/python -m tools.arm --python $(BIN)/python

# The Windows wheel under Wine. ARGS selects steps, such as "kills" or the name of a list of tests.
test-windows: $(TOOLS)/.done $(VENV)/.dev
	$(TOOLS)/bin/python -m tools.windows --python $(BIN)/python $(ARGS)

# The macOS code on Linux, with the Linux-only calls switched off. Child processes inherit the path.
test-macos: $(VENV)/.dev
	PYTHONPATH=$(CURDIR)/tests/macos:$(CURDIR)/src $(PYTEST) $$(sort -u tests/macos/*.txt)

demo: $(VENV)/.demo
	$(BIN)/python examples/embed.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/.dev
	$(BIN)/python -m stress $(ARGS)

# The CUDA tests and benchmarks. With no GPU it fails, since they would all be skipped.
gpu: $(VENV)/.dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or \
		sys.exit(f"torch {torch.__version__} finds no GPU, so nothing was run.")'
	$(BIN)/python -m pytest -q tests/frameworks/test_gpu.py
	$(BIN)/python -m benchmarks gpu

kernels:
	$(PYTHON) $(KERNELS)/build.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(TOOLS)/.done:
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet "auditwheel>=6.4" build "hatchling>=1.25" patchelf
	touch $@

# One stamp for each extra that has been installed. Installing compiles the kernels.
$(VENV)/.%: pyproject.toml $(KERNELS)/build.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet $(MERGEKIT))
	@# On all cores, which pip does not use. Some packages ship files that are not for this Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@
