# Each target first installs what it lacks. The module is built into python/torch_glow/, and used
# from there; `pip install --no-build-isolation .` installs it into an environment instead.
PYTHON := .venv/bin/python
LLVM := build/llvm
JOBS ?= $(shell nproc)
CPP_FILES = $(shell find backends examples fusion library python/bindings quantization tests tools \
              torch_glow -name '*.cpp' -o -name '*.h')
export PYTHONPATH := $(CURDIR)/python

.PHONY: demo test lint format bench bench-int8 bench-narrow bench-startup bench-training \
  bench-generate bench-throughput accuracy emulate fuzz families opcheck check-install build \
  bench-sweep configure clean stress stress-scale stress-faults soak asan tsan

demo: setup-demo build
	$(PYTHON) examples/demo.py

test: setup-test build
	build/glow_tests --gtest_brief=1
	$(PYTHON) -m pytest $(ARGS)

lint: setup-lint configure
	@$(LLVM)/bin/clang-format --dry-run --Werror $(CPP_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	nice -n 19 $(LLVM)/bin/run-clang-tidy -clang-tidy-binary $(LLVM)/bin/clang-tidy -p build \
	  -j $(JOBS) -quiet '\.cpp$$' '/Unity/'

format: setup-lint
	@$(LLVM)/bin/clang-format -i $(CPP_FILES)
	$(PYTHON) -m ruff check --select I --fix --quiet
	$(PYTHON) -m ruff format

# These pass ARGS to the program: `make bench ARGS=--help`.
bench: setup-bench build
	$(PYTHON) -m tools.bench $(ARGS)

bench-int8: setup-bench build
	$(PYTHON) -m tools.bench.int8 $(ARGS)

bench-startup: setup-bench build
	$(PYTHON) -m tools.bench.startup $(ARGS)

bench-generate: setup-bench build
	$(PYTHON) -m tools.bench.generate $(ARGS)

bench-throughput: setup-bench build
	$(PYTHON) -m tools.bench.throughput $(ARGS)

bench-training: setup-bench build
	$(PYTHON) -m tools.bench.training $(ARGS)

bench-sweep: setup-bench build
	$(PYTHON) -m tools.bench.sweep $(ARGS)

bench-narrow: setup-bench build
	$(PYTHON) -m tools.bench.narrow $(ARGS)

accuracy: setup-accuracy build
	$(PYTHON) -m tools.accuracy $(ARGS)

fuzz: setup-test build
	$(PYTHON) -m tools.fuzz $(ARGS)

stress: stress-scale stress-faults soak asan tsan

stress-scale: setup-test build
	$(PYTHON) -m tools.stress.scale $(ARGS)

stress-faults: setup-test build
	build/glow_tests --gtest_brief=1 --gtest_shuffle --gtest_repeat=50 \
	  --gtest_filter='CpuFaults.*:DiskCacheTest.*:Parsers.*'
	$(PYTHON) -m pytest tests/test_faults.py tests/test_process.py
	$(PYTHON) -m tools.stress.parsers $(ARGS)

soak: setup-test build
	$(PYTHON) -m tools.stress.soak $(ARGS)

asan: setup-test
	tools/stress/sanitize.sh address $(ARGS)

tsan: setup-test
	tools/stress/sanitize.sh thread $(ARGS)

families: setup-test build
	$(PYTHON) -m tools.families $(ARGS)

opcheck: setup-test build
	$(PYTHON) -m tools.opcheck $(ARGS)

check-install: setup-test
	$(PYTHON) -m tools.package.check $(ARGS)

emulate: setup-test build
	$(PYTHON) -m pytest --backend CUDA $(ARGS)

build: configure
	cmake --build build --parallel $(JOBS)

configure: setup-build
	cmake -S . -B build -G Ninja -DGLOW_BUILD_TESTS=ON -DPython_EXECUTABLE=$(CURDIR)/$(PYTHON) \
	  -DLLVM_ROOT=$(realpath $(LLVM)) --log-level=WARNING

setup-%:
	@tools/setup.sh $*

clean:
	rm -rf build python/torch_glow/*.so $(addprefix python/torch_glow/,bin include lib share)
