# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find kernels -type f)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow test-full lint bench wheel

demo: $(VENV)/.runtime
	$(BIN)/stillshape generate $(DEMO_MODEL) "def hello_world():" --max-new-tokens 48 --stats

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'slow and not full' $(ARGS)

test-full: test test-slow $(VENV)/.full
	$(BIN)/python -m pytest -m full $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

# For the processor and the oldest glibc that this machine can build for. Instruction sets are chosen at run time.
wheel: $(VENV)/.wheel
	rm -rf dist
	$(BIN)/python -m build
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir wheelhouse dist/*.whl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Editable, because Python started in a checkout imports the source folder, which holds no compiled kernels.
$(VENV)/.runtime: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.runtime

$(VENV)/.wheel: | $(BIN)/python
	$(BIN)/python -m pip install --quiet build auditwheel patchelf
	touch $@

$(VENV)/.full: pyproject.toml | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,ray]' accelerate 'lm-eval[api]' playwright schemathesis
	touch $@
