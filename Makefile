# Each target first creates the environment in .venv. Pass options as in
# `make train ARGS="data.path=book.txt"` or `make test ARGS="-k onnx"`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints-dev.txt

.PHONY: train test lint docs bench

train: .venv/.base
	$(BIN)/torchnerv train $(ARGS)

# The workers fill the cores, so idle OpenMP threads must sleep and not spin.
test: export OMP_NUM_THREADS = 1
test: export OMP_WAIT_POLICY = PASSIVE
test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python .pdoc/build.py site

bench: .venv/.bench
	$(BIN)/python benchmarks/gru.py $(ARGS)

.venv/.base: pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(INSTALL) -e '.[$*]'
	$(INSTALL) --no-deps snntorch spikingjelly # their torchvision must match torch's build, and is not needed
	touch $@
