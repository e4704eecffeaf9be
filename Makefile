# Needs only Python and make. `make PYTHON=python3.12 TORCH=2.16.0 VENV=.venv-2.16 test` picks another torch.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The oldest torch on the oldest Python, the one we develop on, and the newest on the newest.
MATRIX ?= 2.10.0:python3.10 2.13.0:python3.11 2.16.0:python3.14

.PHONY: demo test lint docs bench bench-all test-versions

demo: $(VENV)/.runs
	@$(BIN)/graphlog run examples/demo.py

test: $(VENV)/.tests
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.runs
	$(BIN)/python docs/generate.py

bench: $(VENV)/.tests
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/footprint.py

# These take long: the `passes` artifact under Inductor, OpenTelemetry delivery, and reading large logs.
bench-all: bench
	$(BIN)/python benchmarks/passes.py
	$(BIN)/python benchmarks/otel_delivery.py
	$(BIN)/python benchmarks/scale.py

test-versions:
	@failed=; for pair in $(MATRIX); do \
	  $(MAKE) test TORCH=$${pair%%:*} PYTHON=$${pair##*:} VENV=.venv-$${pair%%:*} || failed="$$failed $$pair"; \
	done; test -z "$$failed" || { echo "failed on:$$failed"; exit 1; }

$(VENV)/.runs: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH) numpy --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.runs
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@
