PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode, which is slow and mostly unused, so Python must keep its own.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/*/*.[ch])

.PHONY: demo test test-all lint sanitize

demo: .venv/.installed
	$(BIN)/logitpack score HuggingFaceTB/SmolLM2-135M examples/demo.jsonl --table

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sanitize: .venv/.installed-dev
	.ci/sanitize

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable ".[xla,eval,datasets,gguf,serve,ray]" --group dev
	touch .venv/.installed $@
