# Each target but the last installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-integrations lint docs bench gpu

demo: .venv/has-demo
	$(BIN)/python examples/factorization_machine.py $(ARGS)

# Idle OpenMP threads would otherwise spin, and take the cores from the other test processes.
test: .venv/has-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto $(ARGS)

test-integrations: .venv/has-integrations
	$(BIN)/python -m pytest -q -n auto tests/integrations "tests/test_docs.py::test_examples_in_the_docs[recipes.md]" $(ARGS)

docs: .venv/has-docs
	$(BIN)/sphinx-build -q -E -W --keep-going -c docs . build/site

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/has-bench
	$(BIN)/python -m pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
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
