PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-big lint bench

demo: .venv/installed
	$(BIN)/outsize demo

test: .venv/installed
	$(BIN)/pytest

test-big: .venv/installed
	$(BIN)/pytest -m big

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.tables

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The peers get an environment of their own. TorchRec asks for FBGEMM's CUDA build, hence --no-deps.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --constraint constraints.txt --editable . \
		tensordict torchmetrics==1.0.3 tqdm pyre-extensions
	.venv-bench/bin/pip install --quiet --no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0
	touch $@
