PYTHON ?= python3
VENV ?= .venv
FIRST ?= 0
CASES ?= 1000
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: demo docs gpu-check test test-long test-pyarrow-15 test-quick test-random test-tokenizers-1 lint

demo: $(VENV)/.product
	$(BIN)/raypack run configs/pretrain.yaml runner=ray --overwrite
	$(BIN)/raypack inspect out/pretrain --row 0

test: $(VENV)/.tools
	$(PYTEST) -m 'not long'

test-long: $(VENV)/.tools
	$(PYTEST) -m long

test-quick: $(VENV)/.tools
	$(PYTEST) -m 'not slow'

# Draws CASES jobs, from the seed FIRST on, and compares each with a plain reference.
test-random: $(VENV)/.tools
	$(BIN)/python -m tests.random_jobs --first $(FIRST) --cases $(CASES)

# transformers holds tokenizers below 1, so 1.x goes into a folder of its own.
test-tokenizers-1: $(VENV)/.tools
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/tokenizers-1 'tokenizers>=1,<2'
	PYTHONPATH=$(VENV)/tokenizers-1 $(BIN)/pytest -q tests/tokenize tests/runners/test_process_runner.py

# The oldest pyarrow that must read a shard. raypack itself needs a later one.
test-pyarrow-15: $(VENV)/.tools
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/pyarrow-15 'pyarrow==15.*' 'numpy<2'
	OLD_PYARROW=$(VENV)/pyarrow-15 $(BIN)/pytest -q tests/store/test_shards.py -k pyarrow_15

# It installs nothing, so PYTHON must have a torch with CUDA.
gpu-check:
	$(PYTHON) -m tests.transform.gpu_check

docs: $(VENV)/.tools
	$(BIN)/python docs/generate.py

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	$(PIP) --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(PIP) --group test --group lint
	touch $@
