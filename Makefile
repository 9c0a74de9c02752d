# `make demo` and `make test` set everything up in .venv. To use an environment of your own, which
# must then hold PyTorch and requirements-dev.txt, pass PYTHON=/path/to/python.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/.ready)
# PyTorch's builder looks for ninja on PATH.
export PATH := $(subst ::,:,$(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$(wildcard /usr/lib/ccache):$(PATH))

NATIVE := $(shell find csrc -type f) $(wildcard benchmarks/*.cu)

.PHONY: build demo test benchmark lint format

build: $(SETUP)
	$(PYTHON) setup.py --quiet build_ext --inplace

demo: build
	$(PYTHON) -m examples.train_gpt

test: build
	$(PYTHON) -m pytest -q

benchmark: build
	$(PYTHON) -m benchmarks

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	clang-format --dry-run --Werror $(NATIVE)
	$(PYTHON) .ci/clang_tidy.py

format: $(SETUP)
	$(PYTHON) -m ruff check --fix-only --quiet .
	$(PYTHON) -m ruff format --quiet .
	clang-format -i $(NATIVE)

$(VENV)/.ready: requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt
	touch $@
