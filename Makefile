# Every target makes .venv and installs into it first. `make gpu-check BIN=...` uses another one.
PYTHON ?= python3
BIN ?= .venv/bin
INSTALLED := $(if $(filter .venv/bin,$(BIN)),.venv/.installed)
DEV := $(if $(INSTALLED),.venv/.installed-dev)

# Tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-slow test-slurm test-sample test-cuda lint docs bench gpu-check gpu-bundle gpu-rehearsal

demo: $(INSTALLED)
	rm -rf runs/demo
	$(BIN)/lightron train configs/demo.yaml

# One worker more than two cores, since the tests of hangs and restarts mostly wait.
test: $(DEV)
	$(BIN)/python -m pytest -q -n 3 --dist worksteal

test-long: $(DEV)
	$(BIN)/python -m pytest -q -n 3 --dist worksteal -m 'long and not slow'

test-slow: $(DEV)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

# It starts a controller and two nodes on loopback. `apt install slurm-wlm munge` has the programs.
test-slurm: $(DEV)
	LIGHTRON_NEEDS_SLURM=1 $(BIN)/python -m pytest -q -m slow tests/plugins/commands/test_submit.py

# The same SEED draws the same slow tests. By default each commit draws its own.
SEED ?= $(shell git rev-parse --short HEAD 2>/dev/null || echo 0)
test-sample: $(DEV)
	@echo "To draw these tests again: make test-sample SEED=$(SEED)"
	$(BIN)/python -m pytest -v -n 2 -m slow --sample 24 --sample-seed $(SEED)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typecheck && ln -sfn ../plugins .typecheck/lightron_plugins
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEV)
	$(BIN)/python docs/generate.py

bench: $(DEV)
	$(BIN)/python benchmarks/race.py
	$(BIN)/python benchmarks/rl.py
	$(BIN)/python benchmarks/vision.py
	$(BIN)/python benchmarks/qlora.py
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/slow_link.py
	$(BIN)/python benchmarks/auto.py
	$(BIN)/python benchmarks/overhead.py

gpu-check: $(DEV)
	$(BIN)/python benchmarks/gpu_check.py

gpu-bundle: $(DEV)
	PYTHON=$(BIN)/python benchmarks/offline.sh pack

# These two need no GPU, but torch's CUDA build: some gigabytes, in a venv like a cluster's.
CUDA_VENV ?= .venv-cuda
OFFLINE := PYTHON=$(CUDA_VENV)/bin/python benchmarks/offline.sh

gpu-rehearsal: gpu-bundle $(CUDA_VENV)/.installed
	$(OFFLINE) check --rehearse --into gpu-report/rehearsal

test-cuda: gpu-bundle $(CUDA_VENV)/.installed
	$(CC) -shared -fPIC -Wl,-soname,libcuda.so.1 -o $(CUDA_VENV)/no_driver.so tests/cuda/no_driver.c
	LD_PRELOAD=$(abspath $(CUDA_VENV))/no_driver.so $(OFFLINE) python -m pytest -q -n 2 -m cuda_build tests/cuda

$(CUDA_VENV)/.installed:
	python3.12 -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install -q torch==2.11.0 transformers==5.17.0
	touch $@

# The programs that read GGUF exports. Without them those tests skip, except in CI.
# In one environment with llama.cpp, Ollama would load its ggml library and crash.
.llama: .llama/llama.cpp .llama/ollama
.llama/%:
	micromamba create -y -q -p ./$@ -c conda-forge '$*=*=cpu*'

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	rm -rf lightron.egg-info # a wheel's build leaves it, and its entry points would hide new ones
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
