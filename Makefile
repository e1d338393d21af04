PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test test-all test-ray test-gpu lint bench

run: $(VENV)/.core
	$(BIN)/rollstream bench $(ARGS)

test: $(VENV)/.dev
	$(TEST) $(ARGS)

test-all: $(VENV)/.dev
	$(TEST) -m "" $(ARGS)
	$(MAKE) test-ray

test-ray: $(VENV)/.dev
	$(BIN)/python -m benchmarks.offline $(BIN)/python -m pytest --backend ray \
		$(addprefix tests/,collectors compiled devices envs faults policies ray_backend torch_envs) \
		$(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"make test-gpu needs a CUDA device, and torch {torch.__version__} finds none.")'
	$(BIN)/python -m pytest -m gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(PIP) stable-baselines3
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.distributed
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.datasets
	$(BIN)/python -m benchmarks.learning

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ $(VENV)/.core
