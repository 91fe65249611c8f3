PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# TensorRT-RTX is large, so the demo installs it only where there is a GPU to run it on.
DEMO_EXTRAS = examples$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,rtx)

.PHONY: demo test test-gpu lint

demo: $(VENV)/.demo
	$(BIN)/python examples/resnet50.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 12 --dist worksteal

# Some tests measure the whole GPU, and so cannot share it with other workers.
test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 12 -m "gpu and not alone"
	$(BIN)/python -m pytest -m alone

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(DEMO_EXTRAS)]"
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@
