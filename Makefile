# `make demo` and `make test` set everything up in .venv. To use an environment of your own, which
# must then hold PyTorch and requirements-dev.txt, pass PYTHON=/path/to/python.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.ready)
# PyTorch's builder looks for ninja on PATH.
export PATH := $(subst ::,:,$(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$(wildcard /usr/lib/ccache):$(PATH))
SHELL := bash
.SHELLFLAGS := -o pipefail -c

# PyTorch's builder makes ninja print each whole command. This leaves the count and the file.
SHORTEN := sed -uE "s|^(\[[0-9]+/[0-9]+\]) .* -c .*/([^/]+/[^/']+)'? -o .*|\1 \2|"
# Each worker has a thread for every core, and one that spins takes a core from the others.
PYTEST = OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n auto --maxprocesses 12
NEWEST := build/newest
CONVERT_TESTS := $(filter-out %_graphs.py %/test_graph_calls.py %/test_graph_tools.py %_deepspeed.py %_distributed.py,\
	$(wildcard tests/convert/test_*.py tests/stacks/test_*.py))
NATIVE := $(shell find csrc -type f) $(wildcard benchmarks/*/*.cu examples/*/*.c[pu]*)

.PHONY: build check-ptxas demo test test-quick test-newest test-old-pyg benchmark test-long sanitize sanitize-cpu soak test-install lint format

build: $(SETUP)
	@echo Building torch_ext. The first build takes some minutes.
	@$(PYTHON) setup.py --quiet build_ext --inplace | $(SHORTEN)

# ptxas reports only on what is compiled.
check-ptxas: $(SETUP)
	@rm -f build/temp*/csrc/kernels/gemm/*/*.o build/temp*/csrc/kernels/blocks/*.o
	@TORCH_EXT_NVCCFLAGS=-Xptxas=-v $(MAKE) --silent build | $(PYTHON) -m checks.ptxas

demo: build
	$(PYTHON) -m examples.train_gpt

test: build
	$(PYTEST)

test-quick: build
	$(PYTEST) -m "not gpu and not inductor"

# What people install today, beside the pinned versions. Of PyTorch, only the headers are used.
test-newest: build
	rm -rf $(NEWEST)
	$(PYTHON) -m pip install --quiet --no-compile --target $(NEWEST)/torch --no-deps torch
	$(PYTHON) -m checks.other_torch $(NEWEST)/torch/torch
	$(PYTHON) -m pip install --quiet --no-compile --target $(NEWEST)/transformers transformers
	PYTHONPATH=$(abspath $(NEWEST))/transformers $(PYTEST) $(CONVERT_TESTS)

# PyG 2.6 copies its layers in a way of its own.
test-old-pyg: build
	$(PYTHON) -m pip install --quiet --no-compile --upgrade --target build/old-pyg --no-deps torch_geometric==2.6.1
	PYTHONPATH=$(abspath build/old-pyg) $(PYTHON) -m pytest -q tests/convert/test_graph_tools.py

benchmark: build
	$(PYTHON) -m benchmarks

test-long: build
	TORCH_EXT_LONG_TESTS=1 $(PYTHON) -m pytest -q -n auto tests/ops/test_properties.py

sanitize: build
	$(PYTHON) -m checks.sanitize

sanitize-cpu: $(SETUP)
	checks/sanitize_cpu.sh $(PYTHON)

soak: build
	$(PYTHON) -m checks.soak

test-install: $(SETUP)
	$(PYTHON) -m checks.install

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m checks.layers
	clang-format --dry-run --Werror $(NATIVE)
	$(PYTHON) -m checks.clang_tidy

format: $(SETUP)
	$(PYTHON) -m ruff check --fix-only --quiet .
	$(PYTHON) -m ruff format --quiet .
	clang-format -i $(NATIVE)

$(VENV)/.ready: requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt
	touch $@
