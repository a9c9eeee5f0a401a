# `make serve` and `make test` install what they need in .venv. ARGS go to the server or to pytest.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
# One more than two cores can run, since tests often wait for a timeout or for another process.
WORKERS ?= 3
# Name another Python that has vLLM, and `make test-vllm` builds no environment.
VLLM_VENV ?= .venv-vllm
VLLM_PYTHON ?= $(VLLM_VENV)/bin/python
BIN := $(VENV)/bin
# Set TORCH_INDEX_URL to take another build of torch than the default one, such as the CPU's.
INSTALL_TORCH := $(if $(TORCH_INDEX_URL),$(BIN)/pip install --index-url "$(TORCH_INDEX_URL)" "torch==$(TORCH)")
# Tests read only its chat templates, so it comes without its dependencies, which include pandas and pyarrow.
TEMPLATES := trl==1.20.0
# vLLM's own tests, and those of the others that reach into the engine. Each model costs a start of vLLM, so
# `test-vllm` leaves out the tests that need one more.
VLLM_TESTS := tests/vllm tests/recovery/test_faults.py tests/recovery/test_blame.py \
	tests/scaling/test_rank_faults.py tests/embeddings/test_serving.py \
	tests/chaos/test_runs.py::test_a_run_with_every_fast_path_on_keeps_every_promise \
	$(patsubst %,tests/api/test_%.py,logprobs resuming sampling structured_output slow_grammar)
PACKAGES := chaos cli contract engine gateway guards supervisor

.PHONY: serve test test-vllm vllm-env lint types layers sweep test-large test-gpu gpu-kit format

# Not echoed, since ARGS may hold a key.
serve: $(VENV)/.installed
	@$(BIN)/selfright serve $(ARGS)

test: lint types layers
	$(BIN)/pytest -q -rsfE -n $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-vllm: $(VENV)/.installed-dev vllm-env
	VLLM_PYTHON="$(abspath $(VLLM_PYTHON))" TEST_ENGINE=vllm $(BIN)/pytest -q -rsfE -n 2 --dist loadfile \
		--no-loadscope-reorder \
		$(VLLM_TESTS) -k "not mistral and not qwen3 and not generation_config" $(ARGS)

vllm-env: $(if $(filter $(VLLM_VENV)/%,$(VLLM_PYTHON)),$(VLLM_VENV)/.installed)

$(VLLM_VENV)/.installed: tests/vllm/install.sh
	$(PYTHON) -m venv --clear $(VLLM_VENV)
	TORCH_INDEX_URL="$(TORCH_INDEX_URL)" tests/vllm/install.sh $(VLLM_VENV)
	@touch $@

# Tries every decoder architecture in transformers, and writes docs/architectures.md.
sweep: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m support.sweep $(ARGS)

# Downloads 9 GB of real models for the general backbone.
test-large: $(VENV)/.installed-dev
	TEST_LARGE_MODELS=1 $(BIN)/pytest -q tests/serving/test_large_models.py $(ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

gpu-kit: | $(BIN)/pip
	$(BIN)/python -m gpu_kit.pack $(ARGS)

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
	MYPYPATH=build/typecheck $(BIN)/mypy bench gpu_kit

layers: $(VENV)/.installed-dev
	$(BIN)/lint-imports --no-logo

# pip is the target because a failed `venv` leaves a python behind, but no pip.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "Selfright needs Python 3.11 or newer, and $(PYTHON) is $$($(PYTHON) -V 2>/dev/null || echo missing)." \
			"Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { \
		echo "Could not make $(VENV). On Debian and Ubuntu, install python3-venv." >&2; exit 1; }

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install "torch==$(TORCH)" -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install --quiet "torch==$(TORCH)" -e ".[dev,ray,bench]"
	$(BIN)/pip install --quiet --no-deps "$(TEMPLATES)"
	@touch $@ $(VENV)/.installed
