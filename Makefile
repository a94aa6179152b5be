MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEVICE ?= auto
PORT ?= 8000
# More flags for `vllm serve`, or for benchmarks/serving.py.
ARGS ?=
PYTHON ?= python3
COMPAT_VERSIONS ?= 0.23.0 0.26.0 0.36.0

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
SERVE = $(BIN)/vllm serve "$(MODEL)" --host 127.0.0.1 --port $(PORT) $(ARGS)
SIMULATED = $(if $(filter npu,$(DEVICE)),npu,hpu)
STAND_IN = $(CURDIR)/tests/simulator/$(if $(filter npu,$(DEVICE)),ascend,gaudi)

export VLLM_NO_USAGE_STATS = 1
export DO_NOT_TRACK = 1
export VLLM_HOST_IP = 127.0.0.1
# uv installs no bytecode. If Python may not keep its own, every start compiles vLLM again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve serve-sim lint test test-quick test-compat bench bench-rope bench-serving
.NOTPARALLEL:

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

serve: install
	$(SERVE) --device $(DEVICE)

# Small limits keep the warm-up short: the simulator runs each shape through Python.
serve-sim: install
	PYTHONPATH="$(CURDIR):$(STAND_IN)" $(SERVE) --device $(SIMULATED) \
		--dtype float32 --max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 64

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install
	$(BIN)/pytest

test-quick: install
	$(BIN)/pytest -m "not engine"

test-compat: $(COMPAT_VERSIONS:%=test-compat-%)

test-compat-0.36.0: install
	$(BIN)/pytest tests/rope

test-compat-%: install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-$*
	$(INSTALL) --python .venv-$*/bin/python vllm==$* --editable . hypothesis pytest pytest-timeout
	.venv-$*/bin/pytest tests/rope

# Peers are optional: CPP_VENV is a virtual environment with vLLM's C++ CPU build.
bench: bench-rope bench-serving

bench-rope: install
	mkdir -p build/bench
	$(BIN)/vllm-hwplugin bench --full --compiled --output build/bench/rope.json \
		--plot docs/rope-performance.png $(if $(CPP_VENV),--cpp-python $(CPP_VENV)/bin/python)

bench-serving: install
	$(BIN)/python benchmarks/serving.py $(if $(CPP_VENV),--vllm-cpu $(CPP_VENV)) $(ARGS)
