PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

BENCHMARKS ?= overhead catching sweeps waiters postgres reports page client simulations whole_cases stopping

.PHONY: serve demo test test-slow test-optin lint bench dashboards dev bytecode

serve: .venv/.installed
	$(BIN)/lanemeter serve $(ARGS)

demo: dev
	$(BIN)/python examples/demo.py

# Many tests wait on timers, so a third worker pays even on two cores. The two folders have no quick test to collect.
test: dev bytecode
	$(BIN)/python -m pytest -q -n 3 --dist worksteal --ignore tests/faults --ignore tests/optin $(ARGS)

test-slow: dev bytecode
	$(BIN)/python -m pytest -q -m slow $(ARGS)

test-optin: dev
	$(BIN)/python -m pytest -q -m optin $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases dashboards/generator
	$(BIN)/lint-imports

bench: dev bytecode
	@for name in $(BENCHMARKS); do echo "## $$name"; $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

dashboards: dev
	$(BIN)/python -m dashboards.generator

dev: .venv/.dev-installed

# Tests and benchmarks start many interpreters. Where Python writes no bytecode itself, each would compile the source.
bytecode: dev
	@$(BIN)/python -m compileall -q proxy client exporters

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/.dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.installed
