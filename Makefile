PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development is pinned to. pyproject.toml has the range that is supported.
TORCH ?= torch==2.13.0
# Two ranks, unless there is exactly one GPU.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

# Packages are compiled as they are first imported. Without that cache every rank starts three times as slowly.
unexport PYTHONDONTWRITEBYTECODE

# What runs on another set of releases. Many of the other tests pin optimisations that only the newest ones allow.
QUICK := tests/frameworks tests/_internals/test_releases.py tests/fuse/test_families.py tests/tokens/test_padding.py \
	tests/tokens/test_prefixes.py tests/integrations/test_hooks.py tests/commands/test_check.py \
	-k "not (triton or qwen2_vl or mixer or copies_work)"

.PHONY: train test lint bench
.PRECIOUS: $(VENV)/sets/%/installed

train: $(VENV)/installed
	$(BIN)/liger-dist train --model HuggingFaceTB/SmolLM2-135M --engine zero3 --nproc-per-node $(RANKS) \
		--steps 6 --seq-len 128 --batch-size 4 --lr 1e-4 --output runs/train --overwrite

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

# `make test-oldest`, or another name in tests/sets/. Plugins are named, since a hidden release's would be loaded too.
test-%: $(VENV)/sets/%/installed
	PYTHONPATH=$(abspath $(<D)) HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -q -p pytest_timeout -p xdist.plugin -n 2 --dist loadfile $(QUICK)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/unsloth/installed
	$(BIN)/pip install -q -e ".[bench]"
	UNSLOTH_SITE=$(abspath $(<D)) $(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

# Other releases go into a folder of their own, which then stands first on the path.
define install-apart
	rm -rf $(@D)
	$(BIN)/pip install -q --no-compile --no-deps --target $(@D) -r $<
	rm -rf $(@D)/scripts $(@D)/tests  # verl ships its own, which would hide ours
	touch $@
endef

$(VENV)/sets/%/installed: tests/sets/%.txt | $(VENV)/installed
	$(install-apart)

$(VENV)/unsloth/installed: benchmarks/unsloth.txt | $(VENV)/installed
	$(install-apart)
