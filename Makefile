PYTHON ?= python3
BIN := .venv/bin
# A thread each: PyTorch processes that compete for cores slow each other many times over.
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 15

.PHONY: install quickstart test test-slow test-full lint bench gpu lock

install: .venv/installed

.venv/installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedsyn needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

quickstart: install
	$(BIN)/fedsyn run quickstart

test: install
	$(IN_PARALLEL) -m "not slow and not full"

# What CI runs besides `make test`.
test-slow: install
	$(IN_PARALLEL) -m "slow and not full"

# Everything; ONLY=full leaves out what CI runs.
test-full: install
	$(BIN)/python tests/served/vllm_build.py
	$(IN_PARALLEL) -m "$(ONLY)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/whole_run.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/training_speed.py
	$(BIN)/python benchmarks/generation_speed.py
	$(BIN)/python benchmarks/private_speed.py
	$(BIN)/python benchmarks/private_speed.py --tuning lora --rows 8192 --batch 2048
	$(BIN)/python benchmarks/private_speed.py --tuning full --rows 8192 --batch 4096
	$(BIN)/python benchmarks/private_speed.py --tuning lora,full --rows 512 --batch 256 \
		--model distilbert-base-uncased
	$(BIN)/python benchmarks/head_speed.py banking77

# Tests and measures all that needs a GPU, and writes runs/gpu/table.md.
gpu: install
	$(BIN)/python benchmarks/gpu.py $(OPTIONS)

# Pins what .venv holds. PyTorch keeps its plain version and picks its own GPU libraries.
lock:
	{ echo "# Written by \`make lock\`."; $(BIN)/pip freeze --exclude-editable \
		| sed -E 's/\+(cpu|cu[0-9]+)$$//; /^(nvidia-|cuda-|triton)/d'; } > requirements.lock
