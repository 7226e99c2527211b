PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
MARKS ?= not slow and not real_data
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder
READY := $(VENV)/.ready

.PHONY: demo install test test-slow test-data test-oldest gpu-check lint format bench

demo: $(READY)
	$(BIN)/python train.py compare --config configs/experiments/demo.yaml

install: $(READY)

# `make test MARKS=` runs every test.
test: $(READY)
	$(PYTEST) -m "$(MARKS)" --doctest-modules tests slp_lightning

test-slow: $(READY)
	$(PYTEST) -m "slow and not real_data"

# Needs SLP_DATA_DIR; see docs/datasets.md.
test-data: $(READY)
	$(PYTEST) -m real_data

# The lowest versions that pyproject.toml allows, in an environment of their own.
# One stored run needs a seeded encoder, whose weights the lowest torch draws differently.
test-oldest:
	test -x $(OLDEST)/bin/uv || { $(PYTHON) -m venv $(OLDEST) && $(OLDEST)/bin/pip install uv; }
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --resolution lowest-direct --upgrade -r pyproject.toml --extra lora --extra onnx --extra serve
	$(OLDEST)/bin/uv pip install --python $(OLDEST) accelerate httpx hypothesis "pandas<3" pytest pytest-xdist
	$(OLDEST)/bin/uv pip install --python $(OLDEST) --no-deps -e .
	$(OLDEST)/bin/pytest -q -k "not (resumes_as_it_did and image_names)" $(or $(TESTS),-n 2)

gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Needs the text data sets; see docs/speed.md.
bench: $(READY)
	set -e; for name in slp_step epochs metrics commands dela_step; do $(BIN)/python -m benchmarks.$$name; done

$(READY): pyproject.toml requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements.txt
	touch $@
