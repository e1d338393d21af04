PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST := $(BIN)/python -m pytest -n 2 --dist worksteal --durations 15
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
VERSIONS ?= .versions
SIMULATORS ?= .simulators
UV := $(VERSIONS)/uv/bin/uv
PEERS := $(VENV)/peers
ON_RAY := collectors compiled devices envs faults policies promises ray_backend torch_envs

.PHONY: run install test test-all test-simulated test-simulators test-ray test-gpu test-versions
.PHONY: lint docs bench bench-peers bench-gpu

run: $(VENV)/.core
	$(BIN)/rollstream bench $(ARGS)

install: $(VENV)/.dev

# With ARGS, which choose among the ordinary tests, the simulated device is left out.
test: $(VENV)/.dev
	$(TEST) $(ARGS)
	$(if $(ARGS),,$(MAKE) test-simulated)

test-all: $(VENV)/.dev $(VENV)/.video
	$(TEST) -m "" $(ARGS)
	$(MAKE) test-simulated test-simulators test-ray docs ARGS=

# The simulated device changes torch for good, so it takes processes of its own.
test-simulated: $(VENV)/.dev
	ROLLSTREAM_TEST_SIMULATOR=1 $(TEST) \
		tests/devices/test_collectors.py tests/devices/simulated_traffic.py $(ARGS)

test-simulators: $(SIMULATORS)/.installed
	$(SIMULATORS)/bin/python -m pytest -m "" tests/simulators/test_real.py \
		tests/test_private_names.py::test_the_simulators_classes $(ARGS)

test-ray: $(VENV)/.dev
	$(BIN)/python -m tests.support.offline $(BIN)/python -m pytest --backend ray \
		-m "" --timeout 900 --durations 15 $(addprefix tests/,$(ON_RAY)) $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"make test-gpu needs a CUDA device, and torch {torch.__version__} finds none.")'
	$(BIN)/python -m pytest -m gpu $(ARGS)

# Three extras need Python 3.11, and several have no wheels for 3.15, so each end takes two venvs.
# They need python3.10 and so on in PATH, or variables such as PYTHON3.10, and about 12 GB.
test-versions:
	$(MAKE) --keep-going test-lowest-3.10 test-lowest-3.11 test-newest-3.14 test-newest-3.15

EXTRAS := all
test-newest-3.15: EXTRAS := mujoco,plot,tensorboard,wandb

# Left to itself, uv gives up a floor for the sake of a newer indirect dependency.
test-lowest-3.10: PINS := --constraint $(VERSIONS)/floors.txt

test-lowest-%: $(UV)
	grep -oE '[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr '>' '=' | tr -d '"' > $(VERSIONS)/floors.txt
	$(call test-on,$(VERSIONS)/lowest-$*,lowest-direct $(PINS),--floors)

test-newest-%: $(UV)
	$(call test-on,$(VERSIONS)/newest-$*,highest)

# uv installs no bytecode, and without any each new process would compile torch again.
define test-on
$(UV) venv --quiet --allow-existing --python $(or $(PYTHON$*),python$*) $1
$(UV) pip install --quiet --python $1 --upgrade --resolution $2 --editable ".[$(EXTRAS)]"
$(UV) pip install --quiet --python $1 hypothesis psutil pytest pytest-timeout
$(UV) pip freeze --quiet --python $1 > $1/versions.txt
PYTHONDONTWRITEBYTECODE= $1/bin/python -m pytest --core $3 $(ARGS)
endef

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.throughput
	$(BIN)/python -m benchmarks.vector_envs
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.distributed
	$(BIN)/python -m benchmarks.compiled_rollout
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.datasets
	$(BIN)/python -m benchmarks.sac
	$(BIN)/python -m benchmarks.learning

bench-peers: $(VENV)/.dev $(PEERS)/.done
	PYTHONPATH=$(PEERS) $(BIN)/python -m benchmarks.central $(ARGS)

# `make bench-gpu WITH=python3` installs nothing, and uses that Python's packages.
bench-gpu: $(if $(WITH),,$(VENV)/.dev)
	status=0; \
	$(or $(WITH),$(BIN)/python) -m benchmarks.many_cores $(ARGS) || status=$$?; \
	timeout 300 $(or $(WITH),$(BIN)/python) -m benchmarks.compiled_rollout --device cuda && exit $$status

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# uv is several times as fast as pip, but only pip finds a build of torch that pip's settings name.
$(VENV)/.uv: constraints.txt | $(BIN)/python
	$(PIP) --no-compile --no-deps torch uv
	touch $@

# Bytecode is made on all cores. Some packages ship files that do not parse, which does no harm.
$(VENV)/.dev: pyproject.toml $(VENV)/.uv
	$(INSTALL) --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib rollstream tests || true
	touch $@ $(VENV)/.core

$(VENV)/.docs: pyproject.toml $(VENV)/.uv
	$(INSTALL) --editable ".[docs]"
	touch $@

# Gymnasium's RecordVideo needs it, in one slow test.
$(VENV)/.video: $(VENV)/.uv
	$(INSTALL) moviepy
	touch $@

# Both peers pin older versions of our dependencies, so they get a folder and come without theirs.
# PufferLib's build downloads from other sites, so only the vectoriser's Python files are unpacked.
$(PEERS)/.done: | $(BIN)/python
	$(PIP) --upgrade --no-deps --target $(PEERS) sample-factory==2.1.1 signal-slot-mp==1.0.5 \
		faster-fifo==1.5.2 colorlog threadpoolctl
	$(PIP) --upgrade --target $(PEERS)/download unearth
	PYTHONPATH=$(PEERS)/download $(BIN)/python -m unearth pufferlib==3.0.0 --download $(PEERS)/download
	tar -xzf $(PEERS)/download/pufferlib-3.0.0.tar.gz -C $(PEERS) --strip-components 1 $(patsubst \
		%,pufferlib-3.0.0/pufferlib/%.py,__init__ emulation environments/__init__ pufferlib spaces vector)
	touch $@

# They need older MuJoCo and Gymnasium, so they get a venv that takes the rest from the main one.
$(SIMULATORS)/.installed: $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(SIMULATORS)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> $$(echo $(SIMULATORS)/lib/*/site-packages)/main.pth
	$(SIMULATORS)/bin/python -m pip install --quiet --no-compile $$(grep ^torch== constraints.txt) \
		array-api-compat brax==0.14.2 gymnax==1.1.0 mani_skill==3.0.1 mjlab==1.6.1 \
		mujoco-mjx==3.11.0 playground==0.2.0
	touch $@

$(UV):
	$(PYTHON) -m venv $(VERSIONS)/uv
	$(VERSIONS)/uv/bin/python -m pip install --quiet uv
