PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_VENV ?= .venv-demo
CORE := $(wildcard sb3_per/_core/*.pyx sb3_per/_core/*.pxi sb3_per/_core/*/*.pxi)
# Development only: users may have any torch that SB3 takes.
TORCH ?= torch==2.13.0
# pip compiles nothing here, so without a cache each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-device test-ray lint docs test-bounds test-wheel test-installs test-oldest bench bench-regressions

demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python examples/demo.py

test: $(VENV)/.built
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not ray and not slow"

test-slow: $(VENV)/.built
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m "slow and not ray and not device"

test-device: $(VENV)/.built
	$(BIN)/pytest -q --standin -m device

test-ray: $(VENV)/.built
	bash .ci/loopback $(BIN)/pytest -q -m ray tests/actors

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(CORE)
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file setup.cfg sb3_per._core.engine
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.built
	$(BIN)/mkdocs build --strict

test-bounds test-wheel test-installs: $(VENV)/.built
	TORCH='$(TORCH)' $(BIN)/python .ci/builds.py $(@:test-%=%)

test-oldest:
	$(OLDEST_PYTHON) .ci/builds.py oldest

# These write the tables of docs/performance.md.
bench: $(VENV)/.built $(VENV)/.peers
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.stock
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.compression
	$(BIN)/python -m benchmarks.hindsight
	$(BIN)/python -m benchmarks.loading
	$(BIN)/python -m benchmarks.rainbow
	$(BIN)/python -m benchmarks.actors

# These only print their figures, most of them beside a target.
bench-regressions: $(VENV)/.built
	$(BIN)/python -m benchmarks.recordings
	$(BIN)/python -m benchmarks.learner
	$(BIN)/python -m benchmarks.masks
	$(BIN)/python -m benchmarks.ideas
	$(BIN)/python -m benchmarks.keeping
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.episodes
	$(BIN)/python -m benchmarks.saving

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: pyproject.toml $(CORE) | $(BIN)/python
	$(BIN)/pip install -q --no-compile '$(TORCH)' -e '.[dev]'
	touch $@

# Tianshou's own pins would downgrade pandas and filelock, so the extra lists what its buffers need.
$(VENV)/.peers: pyproject.toml | $(VENV)/.built
	$(BIN)/pip install -q --no-compile '$(TORCH)' -e '.[benchmark]'
	$(BIN)/pip install -q --no-compile --no-deps tianshou==2.1.0
	touch $@

$(DEMO_VENV)/.installed: pyproject.toml $(CORE)
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install -q --no-compile '$(TORCH)' -e '.[atari]'
	touch $@
