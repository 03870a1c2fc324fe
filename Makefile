# Every target sets up what it needs in .venv. Only Python 3.11+, pip and make have to be installed.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile

# Bytecode is written on first import, which keeps the many short processes of the tests quick.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-wine lint bench gpu

demo: $(VENV)/has-core
	$(BIN)/python examples/upscale.py out/upscaled.png

test: $(VENV)/has-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

test-slow: $(VENV)/has-bench
	$(BIN)/pytest -m "slow and not gpu" $(ARGS)

test-wine: $(VENV)/has-dev
	$(BIN)/python -m tests.runtime.wine $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(VENV)/has-bench
	$(INSTALL) --editable ".[cuda]"
	$(BIN)/pytest -m gpu --numprocesses auto
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-dev: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@

# OpenVINO's telemetry package would try to reach the network.
$(VENV)/has-bench: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[bench]"
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	touch $@
