# The everyday commands; `make help` lists them. Each installs what it lacks. CMake does the build.

export PATH := $(CURDIR)/build/cmake:$(PATH):/usr/local/cuda/bin
export PYTHON ?= python3
MAKEFLAGS += --no-print-directory

# The CUDA kernels take minutes to compile, so by default only a machine with a GPU builds them.
CUDA ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),AUTO,OFF)
HIP ?= OFF
# The kernels' targets, such as '89-real;120' or gfx942. Empty is CMake's choice.
GPUS ?=
# One for each size of wave.
EMULATE ?= gfx942 gfx1100
ARM_TESTS ?= --quick --except exchange --except attention_in_e4m3 --except attention_over
SANITIZE_TESTS ?=
WERROR ?= OFF
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
BUILD ?= build
VENV ?= .venv

FLAVOR := $(if $(filter ON,$(HIP)),hip,$(if $(filter OFF,$(CUDA)),cpu,cuda))
TARGETS := $(if $(filter ON,$(HIP)),CMAKE_HIP_ARCHITECTURES,FULMEN_CUDA_ARCHITECTURES)
FOR_GPUS := -DFULMEN_HIP=$(HIP) $(if $(GPUS),'-D$(TARGETS)=$(GPUS)')
RELEASE := $(BUILD)/$(FLAVOR)
CONFIGURE := cmake -S . --log-level=WARNING -DFULMEN_WERROR=$(WERROR)
FROM_BUILT_LIBRARY := --config-settings=cmake.define.FULMEN_CUDA=OFF \
  --config-settings=cmake.define.FULMEN_BUILT_LIBRARY=$(abspath $(RELEASE))/libfulmen.so
CTEST := ctest -j $(JOBS) --verbose --no-tests=error
# Small shards keep the cores busy to the end. Threads that spin would starve the other shards.
IN_SHARDS := seq 16 | OMP_WAIT_POLICY=passive xargs -P $(JOBS) -I{}
SHARD := --shard {} 16
DEV_TOOLS := $(VENV)/dev-tools-installed
SOURCES = $(shell find include src tests examples bench python tools/rocm -type f \
                       \( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \) | sort)

.PHONY: build help setup run test test-c test-python test-emulated test-arm check-gpu check-sass lint format \
        sanitize sanitize-gpu test-engines matrix install wheel clean configure package tools
.NOTPARALLEL:

build: configure ## Build the library, the tests and the examples
	cmake --build $(RELEASE) -j $(JOBS)

help: ## List the commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile
	@echo 'Settings: CUDA=ON|OFF|AUTO, HIP=ON, GPUS=TARGETS, WERROR=ON, JOBS=N, PREFIX=DIR, PYTHON=PROGRAM'

setup: package ## Install the system packages, and a .venv with Fulmen and the development tools
	@tools/provide test

run: configure ## Build and run the main job, on the GPU if there is one
	@cmake --build $(RELEASE) -j $(JOBS) --target main_job
	$(RELEASE)/main_job

test: test-c test-python ## Run the tests on every back end that this machine has

test-c: ## Only the C tests, the examples and the install test
	@tools/provide test
	@$(MAKE) build
	cd $(RELEASE) && $(CTEST)

test-python: package ## Only the Python tests
	@tools/provide test
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -n $(JOBS) --maxprocesses 4 --dist loadfile

test-emulated: configure ## Run the C tests on the kernels for AMD's GPUs, in an emulator
	@tools/provide test
	$(CONFIGURE) -B $(RELEASE) '-DFULMEN_EMULATE=$(EMULATE)'
	cmake --build $(RELEASE) -j $(JOBS) --target $(addprefix fulmen_tests_,$(EMULATE))
	cd $(RELEASE) && $(CTEST) -C emulated -R '^emulated'

test-engines: configure ## Test the plugins in vLLM and SGLang, which take 20 GB; PYTHON must be 3.12
	cmake --build $(RELEASE) -j $(JOBS) --target fulmen
	tools/test-engine vllm $(BUILD)/engines/vllm $(FROM_BUILT_LIBRARY)
	tools/test-engine sglang $(BUILD)/engines/sglang $(FROM_BUILT_LIBRARY)

test-arm: ## Cross-compile for 64-bit Arm and run C tests under qemu; ARM_TESTS= runs all
	@tools/provide build arm
	$(CONFIGURE) -B $(BUILD)/arm --toolchain cmake/Arm.cmake -DFULMEN_CUDA=OFF \
	  -DFULMEN_EXAMPLES=OFF -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON
	cmake --build $(BUILD)/arm -j $(JOBS) --target fulmen_tests
	$(IN_SHARDS) qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/arm/fulmen_tests $(SHARD) \
	  --timeout 0 --backend neon --backend neon_bf16 $(ARM_TESTS)

matrix: ## Compile for every GPU and emulate every AMD family; run it after changing portable kernels
	$(MAKE) check-sass test-emulated BUILD=$(BUILD)/matrix CUDA=ON WERROR=ON \
	  GPUS='80-real;89-real;90;100-real;120-real' EMULATE='gfx90a gfx942 gfx950 gfx1100 gfx1201'
	tools/rocm/compile

# PyTorch's wheels bring a GPU runtime of their own, which has to be the first to load.
check-gpu: build ## Test and time all kernels on the GPU; the benchmark needs PYTHON to have PyTorch
	$(RELEASE)/fulmen_tests --gpu
	$(RELEASE)/fulmen_tests --gpu --quick --max-sms 3
	$(RELEASE)/fulmen_gpu_ranks
	$(RELEASE)/main_job
	$(PYTHON) -m pip install --quiet --upgrade --target $(RELEASE)/site $(FROM_BUILT_LIBRARY) .
	PYTHONPATH=$(RELEASE)/site $(PYTHON) -c 'import torch, runpy; runpy.run_module("fulmen", None, "__main__")' \
	  bench --device cuda -o $(RELEASE)

check-sass: build $(DEV_TOOLS) ## Check the NVIDIA kernels' machine code: ptxas's waits, QMMA and cp.async
	@$(VENV)/bin/python tools/check_scoreboards.py $$(find $(RELEASE)/src -name '*.cu.o')
	@$(VENV)/bin/python tools/check_nvidia_code.py $$(find $(RELEASE)/src -name '*.cu.o')

lint: $(DEV_TOOLS) ## Check formatting, clang-tidy, ruff and mypy
	@tools/provide arm test
	@$(VENV)/bin/clang-format --dry-run --Werror $(SOURCES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/python tools/check_layers.py
	$(CONFIGURE) -B $(BUILD)/lint -DFULMEN_CUDA=OFF -DFULMEN_PYTHON=ON \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	@echo mypy and clang-tidy
	@$(VENV)/bin/mypy & printf '%s\n' $(filter %.c %.cu %.cpp,$(SOURCES)) | \
	  xargs -n 1 -P $(JOBS) tools/tidy $(VENV)/bin/clang-tidy $(BUILD)/lint && wait $$!

format: $(DEV_TOOLS) ## Format the C, CUDA and Python code
	@$(VENV)/bin/clang-format -i $(SOURCES)
	$(VENV)/bin/ruff format

sanitize: ## Run the C tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@tools/provide build
	$(CONFIGURE) -B $(BUILD)/sanitize -DFULMEN_CUDA=OFF -DFULMEN_SANITIZE=ON \
	  -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_C_FLAGS_RELWITHDEBINFO='-Os -g1 -DNDEBUG'
	cmake --build $(BUILD)/sanitize -j $(JOBS) --target fulmen_tests
	$(IN_SHARDS) $(BUILD)/sanitize/fulmen_tests $(SHARD) $(SANITIZE_TESTS)

# Without --gpu, a machine that has no usable GPU would pass on its CPU.
ON_GPU = --error-exitcode 1 $(RELEASE)/fulmen_tests --in-process --gpu
sanitize-gpu: build ## Run the GPU tests under compute-sanitizer, from the CUDA toolkit
	compute-sanitizer --tool memcheck $(ON_GPU)
	compute-sanitizer --tool racecheck $(ON_GPU) --quick
	compute-sanitizer --tool synccheck $(ON_GPU) --quick

# A library is often installed on one machine and run on another, so nvcc decides here.
install: ## Install the library, headers, CMake package and pkg-config file under PREFIX
	@tools/provide build
	$(CONFIGURE) -B $(BUILD)/install -DFULMEN_TESTS=OFF -DFULMEN_EXAMPLES=OFF $(FOR_GPUS) \
	  -DFULMEN_CUDA=$(if $(filter file,$(origin CUDA)),AUTO,$(CUDA)) -DCMAKE_INSTALL_PREFIX=$(PREFIX)
	cmake --build $(BUILD)/install -j $(JOBS)
	cmake --install $(BUILD)/install

wheel: $(DEV_TOOLS) ## Build a manylinux wheel with the CUDA kernels, in dist
	$(MAKE) configure CUDA=ON
	cmake --build $(BUILD)/cuda -j $(JOBS) --target fulmen
	$(VENV)/bin/python tools/build_wheel.py $(BUILD)/cuda/libfulmen.so dist

clean: ## Remove what was built, but keep .venv
	rm -rf $(BUILD) dist

configure:
	@tools/provide build $(filter cuda,$(FLAVOR))
	@$(CONFIGURE) -B $(RELEASE) -DFULMEN_CUDA=$(CUDA) $(FOR_GPUS)

tools: $(DEV_TOOLS)

# pip installs an extra only with its package, so that one comes uncompiled and goes again.
$(DEV_TOOLS): pyproject.toml
	@tools/provide build python
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --no-compile --config-settings=wheel.cmake=false \
	  --config-settings=wheel.platlib=true '.[dev]'
	$(VENV)/bin/python -m pip uninstall --quiet --yes fulmen
	touch $@

# pip compiles only the extension, and packages it with the library that the C tests use.
package: $(DEV_TOOLS) configure
	cmake --build $(RELEASE) -j $(JOBS) --target fulmen
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(VENV)/bin/python -m pip install --quiet --no-deps \
	  --no-build-isolation --force-reinstall --config-settings=build-dir=$(RELEASE)-python \
	  $(FROM_BUILT_LIBRARY) .
