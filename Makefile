PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reference

demo: .venv/installed
	$(BIN)/sb3-ope demo

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/installed-dev
	$(BIN)/pdoc -d restructuredtext -o build/reference sb3_ope.api sb3_ope.callbacks sb3_ope.theory sb3_ope.estimators

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@
