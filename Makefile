SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode, which is slow and mostly unused, so Python must keep its own.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/*/*.[ch])

# These tests cover each part of the source once, quickly, and need no network.
CORE := tests/api/test_{score,generate,choose,logits,tasks}.py \
	tests/backends/test_{builds,fast_paths,head}.py \
	tests/checkpoints/test_{files,lora,origin}.py \
	tests/cli/test_{score,perplexity,generate}.py \
	tests/compiler/test_{identity,operators}.py \
	tests/engine/test_{engine,plan,sampler}.py \
	tests/families/test_limits.py \
	tests/integrations/test_transformers.py \
	tests/jobs/test_{read,headers}.py \
	tests/released/test_checks.py tests/released/resume/test_released_jobs.py \
	tests/serving/test_{completions,chat}.py \
	tests/text/test_{inputs,chat,offsets}.py

.PHONY: demo check test test-all lint sanitize docs

demo: .venv/.installed
	$(BIN)/logitpack score HuggingFaceTB/SmolLM2-135M examples/demo.jsonl --table

check: lint
	HF_HUB_OFFLINE=1 $(PYTEST) --quiet -m "not slow and not hub" $(CORE)

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

sanitize: .venv/.installed-dev
	.ci/sanitize

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) --editable ".[xla,eval,datasets,gguf,serve,ray]" --group dev
	touch .venv/.installed $@
