PYTHON ?= python3
VLLM ?= vllm
BIN := .venv/bin

.PHONY: install demo test test-quick docs lint pytest format bench gpu-check vllm-check

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/video-opd demo

test: install
	$(MAKE) --jobs 2 lint docs pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests that run no model and start no process.
test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

docs: install
	$(BIN)/mkdocs build --strict --quiet

format: install
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format .

bench: install .venv-peer/.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

.venv-peer/.installed:
	$(PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet ms-swift==4.6.0 decord msgspec qwen-vl-utils torchvision
	touch $@

# Installs nothing, so it runs with no network: in .venv if there is one, else with the machine's own packages.
gpu-check:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.speed.gpu_check $(ARGS)

# VLLM is the command that starts vLLM, which has an environment of its own.
vllm-check: install
	VLLM='$(VLLM)' $(BIN)/pytest tests/backends/test_vllm.py
