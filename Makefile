PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
PACKAGES := chaos cli contract engine gateway guards supervisor

.PHONY: serve test lint types layers test-gpu format

serve: $(VENV)/.installed
	$(BIN)/selfright serve $(ARGS)

test: lint types layers
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# mypy finds packages by path, so it gets the folders under the name that they install as.
types: $(VENV)/.installed-dev
	@mkdir -p build/typecheck/selfright
	@for package in $(PACKAGES); do ln -sfn ../../../$$package build/typecheck/selfright/$$package; done
	MYPYPATH=build/typecheck $(BIN)/mypy -p selfright
	$(BIN)/mypy bench

layers: $(VENV)/.installed-dev
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install "torch==$(TORCH)" -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet "torch==$(TORCH)" -e ".[dev,ray,bench]"
	@touch $@ $(VENV)/.installed
