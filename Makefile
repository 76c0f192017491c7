# Every target makes .venv and installs into it first. `make gpu-check BIN=...` uses another one.
PYTHON ?= python3
BIN ?= .venv/bin
INSTALLED := $(if $(filter .venv/bin,$(BIN)),.venv/.installed)
DEV := $(if $(INSTALLED),.venv/.installed-dev)

# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sample lint docs bench gpu-check

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/lightron train configs/demo.yaml

# One worker more than two cores, since the tests of hangs and restarts mostly wait.
test: $(DEV)
	$(BIN)/python -m pytest -q -n 3 --dist worksteal

test-slow: $(DEV)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

# The same SEED draws the same slow tests.
SEED ?= 0
test-sample: $(DEV)
	$(BIN)/python -m pytest -v -n 2 -m slow --sample 24 --sample-seed $(SEED)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typecheck && ln -sfn ../plugins .typecheck/lightron_plugins
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEV)
	$(BIN)/python docs/generate.py

bench: $(INSTALLED)
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/slow_link.py

gpu-check: $(DEV)
	$(BIN)/python benchmarks/gpu_check.py

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	rm -rf lightron.egg-info # a wheel's build leaves it, and its entry points would hide new ones
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
