PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development is pinned to. pyproject.toml has the range that is supported.
TORCH ?= torch==2.13.0
# Two ranks, unless there is exactly one GPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

# Packages are compiled as they are first imported. Without that cache every rank starts three times as slowly.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test lint bench

train: $(VENV)/installed
	$(BIN)/liger-dist train --model HuggingFaceTB/SmolLM2-135M --engine zero3 --nproc-per-node $(RANKS) \
		--steps 6 --seq-len 128 --batch-size 4 --lr 1e-4 --output runs/train --overwrite

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed
	$(BIN)/pip install -q -e ".[bench]"
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@
