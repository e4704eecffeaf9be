# Needs only Python and make. `make PYTHON=python3.12 TORCH=2.16.0 VENV=.venv-2.16 test` picks another torch.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
MARKS ?= not release
BIN := $(VENV)/bin
# The oldest torch on the oldest Python, the one we develop on, and the newest on the newest.
MATRIX ?= 2.10.0:python3.10 2.13.0:python3.11 2.16.0:python3.14

.PHONY: demo test test-fast test-release test-lowest test-versions lint docs bench bench-all

demo: $(VENV)/.runs
	@$(BIN)/graphlog run --profile examples/demo.py
	@echo && $(BIN)/graphlog memory --depth 2 --limit 4

test: $(VENV)/.tests
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile -m "$(MARKS)" $(ARGS)

test-fast: $(VENV)/.tests
	$(BIN)/python -m pytest -n auto --maxprocesses 8 tests/unit $(ARGS)

# The unit tests on the oldest dependencies that pyproject.toml allows, in an environment without torch.
test-lowest: .venv-lowest/.tests
	.venv-lowest/bin/python -m pytest -n auto --maxprocesses 8 tests/unit $(ARGS)

lint: $(VENV)/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.runs
	$(BIN)/python docs/generate.py

bench: $(VENV)/.tests
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/footprint.py

# These take long: the `passes` artifact under Inductor, OpenTelemetry delivery, reading large logs, and `profile`.
bench-all: bench
	$(BIN)/python benchmarks/passes.py
	$(BIN)/python benchmarks/otel_delivery.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/traces.py

# Before a release. The tests that need Open MPI or otel-tui find them on PATH.
test-release: test-lowest .venv-mlflow/bin/mlflow
	command -v mpirun && command -v otel-tui
	MLFLOW_BIN=$(CURDIR)/.venv-mlflow/bin/mlflow $(MAKE) test-versions MARKS=

# MLflow is the real OTLP backend of the tests. Its dependencies stay out of ours.
.venv-mlflow/bin/mlflow:
	$(PYTHON) -m venv .venv-mlflow
	.venv-mlflow/bin/python -m pip install --quiet --no-compile mlflow==3.18.2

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
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python torchtitan==0.4.0
	@# Only tests/pretend_cuda imports Triton. In site-packages, every compile on the CPU would too.
	test -d $(VENV)/triton || test "$$(uname)" != Linux || case $(TORCH) in 2.13.*) \
	  $(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(VENV)/triton 'triton==3.7.*';; esac
	touch $@

.venv-lowest/.tests: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --editable . pytest==7.0.0 pluggy==1.0.0 pytest-xdist hypothesis \
	  $$(sed -n '/^dependencies/,/^]/s/^ *"\([a-z-]*\)>=\([0-9.]*\)",/\1==\2/p' pyproject.toml)
	touch $@
