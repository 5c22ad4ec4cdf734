# Each target but the last installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/has-demo
	$(BIN)/python examples/factorization_machine.py $(ARGS)

test: .venv/has-test
	$(BIN)/python -m pytest -q -n auto $(ARGS)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/has-bench
	$(BIN)/python -m pip install -q --no-deps fbgemm-gpu-cpu==1.8.0
	$(BIN)/python benchmarks/run.py $(ARGS)

# In your own environment, which has the PyTorch build for your GPU.
# The benchmark runs even if a test fails, and the target then fails.
gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -q -n auto -m triton; status=$$?; \
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py && exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
