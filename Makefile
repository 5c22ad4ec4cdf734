# Each target but `gpu*` installs what it needs into a folder .venv*, or says what is missing.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
PYTEST := -m pytest -q -n auto
PAGES_WITH_INTEGRATIONS := recipes.md retrieval.md

.PHONY: demo test test-integrations test-versions test-oldest test-newest test-arm lint docs bench gpu gpu-rehearsal

demo: .venv/has-demo
	$(BIN)/python examples/factorization_machine.py $(ARGS)

# Idle OpenMP threads would otherwise spin, and take the cores from the other test processes.
test test-integrations test-oldest test-newest test-arm: export OMP_WAIT_POLICY = passive

test: .venv/has-test
	$(BIN)/python $(PYTEST) $(ARGS)

test-integrations: .venv/has-integrations .venv/has-recbole .venv/has-torchrec
	$(BIN)/python $(PYTEST) tests/integrations $(PAGES_WITH_INTEGRATIONS:%="tests/test_docs.py::test_examples_in_the_docs[%]") $(ARGS)

test-versions: test-oldest test-newest

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

test-newest: .venv-newest/ready
	.venv-newest/bin/python $(PYTEST) $(ARGS)

test-arm: .venv-arm/ready
	PYTHONPATH=$(CURDIR)/src .venv-arm/bin/python $(PYTEST) $(ARGS)

docs: .venv/has-docs
	$(BIN)/sphinx-build -q -E -W --keep-going -c docs . build/site

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/has-bench .venv/has-recbole .venv/has-torchrec
	$(BIN)/python benchmarks/run.py $(ARGS)

# In your own environment, which has the PyTorch build for your GPU; under ten minutes in all. No
# test begins after TEST_SECONDS. The benchmark runs even if they fail, and the target then fails.
TEST_SECONDS ?= 240
BENCHMARK_SECONDS ?= 270
GPU_TESTS := $(PYTEST) --maxprocesses 12 --maxschedchunk 1 --tb=short -rfEs \
	-p tests.gpu_run --ignore tests/integrations

gpu gpu-rehearsal: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
gpu gpu-rehearsal: export PYTHONUNBUFFERED = 1
gpu gpu-rehearsal: export OMP_WAIT_POLICY = passive

gpu:
	@$(PYTHON) -c "import sys, torch, triton, xdist, rowsparse.torch; \
		sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no CUDA device')"
	OMP_NUM_THREADS=1 timeout -s INT -k 10 $$(($(TEST_SECONDS) + 40)) $(PYTHON) $(GPU_TESTS) \
		--seconds $(TEST_SECONDS) --seconds-each 120 $(ARGS); status=$$?; \
	$(PYTHON) benchmarks/gpu.py --seconds $(BENCHMARK_SECONDS) && exit $$status

# The same tests and benchmark in Triton's interpreter, which skips a test that takes it too long.
gpu-rehearsal: export CUDA_VISIBLE_DEVICES =
gpu-rehearsal: export TRITON_INTERPRET = 1
gpu-rehearsal:
	$(PYTHON) $(GPU_TESTS) --seconds-each 30 $(ARGS); status=$$?; \
	$(PYTHON) benchmarks/gpu.py --seconds 1800 && exit $$status

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@

# RecBole pins a Ray that has no build after Python 3.11, and that its trainer does not need.
.venv/has-recbole: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps recbole==1.2.1
	touch $@

# TorchRec asks for FBGEMM's build for GPUs. The extras have what else it imports.
.venv/has-torchrec: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install -q uv

# uv finds the interpreter that is asked for, or downloads it, or says that it is missing.
.venv-oldest/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv -q --clear --seed -p $(OLDEST_PYTHON) $(@D)
	$(BIN)/uv pip compile -q -p $(@D) --resolution lowest-direct --no-deps --extra gpu $< -o $(@D)/pins
	$(BIN)/uv pip install -q -p $(@D) -c $(@D)/pins -e '.[gpu,test-tools]'
	touch $@

.venv-newest/ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv -q --clear --seed -p $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install -q -p $(@D) -e '.[gpu,test-tools]'
	touch $@

.venv-arm/ready: pyproject.toml scripts/make_arm_venv.sh | $(BIN)/uv
	scripts/make_arm_venv.sh $(@D)
	$(BIN)/uv pip install -q -p $(@D) --only-binary :all: -r $< pytest pytest-xdist hypothesis
	touch $@
