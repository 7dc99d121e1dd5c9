# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find kernels -type f)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-slow test-full lint bench figures wheel wheel-windows wheel-linux-arm wheel-macos test-windows test-arm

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

figures: $(VENV)/.dev
	$(BIN)/python -m benchmarks.figures $(ARGS)

# For the processor and the oldest glibc that this machine can build for. Instruction sets are chosen at run time.
wheel: $(VENV)/.wheel
	rm -rf dist
	$(BIN)/python -m build
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir wheelhouse dist/*.whl

# For other systems, from this one, with zig. The arguments are zig's target and the wheel's platform.
define cross_wheel
	ZIG_TARGET=$(1) ZIG_PYTHON=$(abspath $(BIN))/python $(BIN)/python -m build --wheel --outdir build/$(2) \
	  -Ccmake.toolchain-file=$(abspath cross/zig.cmake) -Cwheel.tags=py3-none-$(2) -Cinstall.strip=false -Cbuild-dir=build/$(2)
	mkdir -p wheelhouse && mv build/$(2)/*.whl wheelhouse/
endef

wheel-windows: $(VENV)/.cross
	$(call cross_wheel,x86_64-windows-gnu,win_amd64)

wheel-linux-arm: $(VENV)/.cross
	$(call cross_wheel,aarch64-linux-gnu.2.28,manylinux_2_28_aarch64)

wheel-macos: $(VENV)/.cross
	$(call cross_wheel,aarch64-macos.11.0,macosx_11_0_arm64)

test-windows: wheel-windows $(VENV)/.dev
	$(BIN)/python -m pytest -m cross tests/windows $(ARGS)

test-arm: wheel-linux-arm $(VENV)/.dev
	$(BIN)/python -m pytest -m cross tests/kernels $(ARGS)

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

$(VENV)/.cross: | $(BIN)/python
	$(BIN)/python -m pip install --quiet build ziglang
	touch $@

$(VENV)/.full: pyproject.toml | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --editable '.[dev,ray]' accelerate 'lm-eval[api]' playwright schemathesis
	touch $@
