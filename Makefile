PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench bench-gpu demo test test-gpu lint

demo: .venv/base
	$(BIN)/headrace chat HuggingFaceTB/SmolLM2-360M-Instruct "Write a short poem about a river."

test: lint
	$(BIN)/pytest -q

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="--workloads single chat --peers llama-f16 --rounds 1"
bench: .venv/base
	$(BIN)/python -m benchmarks.bench $(ARGS)

# These two use $(PYTHON) itself, which needs the cuda extra: see docs/cuda.md.
test-gpu:
	HEADRACE_TEST_GPU=1 PYTHONPATH=src $(PYTHON) -m pytest -q -k "not cpu" tests/backends tests/cuda $(ARGS)

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[test]"
	touch $@
