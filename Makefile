PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/base
	$(BIN)/headrace chat HuggingFaceTB/SmolLM2-360M-Instruct "Why do rivers meander?"

test: lint
	$(BIN)/pytest -q

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[test]"
	touch $@
