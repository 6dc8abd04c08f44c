PYTHON ?= python3
# vLLM has no build for a later Python.
VLLM_PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# The benchmarks' public data is not part of this repository. docs/benchmarks.md says what goes here.
DATA ?= ../shared/data
# With two threads each, two test processes on two cores would take far longer than one. Tests start many Pythons, which
# would each compile our source again if they could not keep it.
IN_PARALLEL = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(1)/pytest --numprocesses 2 --dist worksteal
# A missing wheel is an error, not an hour of compiling. DeepSpeed publishes none, and its package compiles nothing.
INSTALL = install --quiet --only-binary :all: --no-binary deepspeed

.PHONY: quickstart test test-slow test-browser test-vllm test-gpu lint bench bench-accuracy bench-decoding bench-gpu bench-checker bench-data

quickstart: $(VENV)/installed
	$(BIN)/accelerate launch launch/grpo.py recipe=quickstart $(ARGS)

test: $(VENV)/installed-dev
	$(call IN_PARALLEL,$(BIN)) $(ARGS)

test-slow: $(VENV)/installed-dev
	$(call IN_PARALLEL,$(BIN)) -m slow $(ARGS)

test-browser: $(VENV)/installed-dev
	$(BIN)/pytest tests/grpo/solver/test_solver_page.py -m browser $(ARGS)

test-vllm: .venv-vllm/installed
	$(call IN_PARALLEL,.venv-vllm/bin) tests/vllm -m vllm $(ARGS)

test-gpu: $(VENV)/installed-dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt math-verify
	$(BIN)/python -um benchmarks.speed --file $(DATA)/problems/gsm8k/train.jsonl $(ARGS)

bench-accuracy: $(VENV)/installed-dev
	$(BIN)/python -um benchmarks.speed.accuracy $(ARGS)

bench-decoding: $(VENV)/installed
	$(BIN)/python -um benchmarks.speed.decoding $(ARGS)

# It installs nothing, so that it runs without a network. The environment needs the dev extra, or at least trl,
# and for the full comparison also vllm and liger-kernel.
bench-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -um benchmarks.speed.gpu $(ARGS)

bench-data: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.data $(DATA)/problems/gsm8k/train.jsonl

bench-checker: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt math-verify
	$(BIN)/python -m benchmarks.checker $(DATA)/verify/dev.jsonl
	$(BIN)/python -m benchmarks.golds $(DATA)/problems
	$(BIN)/python -m benchmarks.hostile

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip $(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

# The vllm extra as users install it. Without a GPU, tests/vllm/cpu_backend supplies the operators that its wheel lacks.
.venv-vllm/installed: pyproject.toml constraints.txt
	$(VLLM_PYTHON) -m venv --clear .venv-vllm
	grep -vE '^(torch|numpy)==' constraints.txt > .venv-vllm/constraints.txt
	.venv-vllm/bin/pip $(INSTALL) --constraint .venv-vllm/constraints.txt pytest pytest-xdist \
		--editable '.[bitsandbytes,deepspeed,vllm]' --editable tests/vllm/cpu_backend
	touch $@
