# Each target installs what it needs, given Python 3.11 or newer. Choose one with `make PYTHON=...`.
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints requirements.lock
SOURCES := pyproject.toml requirements.lock

# Where .ci/provide puts what comes from conda-forge.
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/redis/bin:$(CURDIR)/.tools/java/bin:$(PATH)
ifeq ($(shell uname),Linux)
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(CURDIR)/.tools/openmp/lib
endif

# The tests start many processes. Without bytecode, each would spend seconds compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo test test-lowest test-spark lint format benchmark lock

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

install: .venv/.product  ## Install Orthostream into .venv
	@bash .ci/provide openmp

demo: install  ## Watch live estimates close on known truths (PORT=8000)
	@exec $(BIN)/orthostream demo $(if $(PORT),--port $(PORT))

test: install .venv/.dev  ## Run the tests, against a real Redis and real browsers
	@bash .ci/provide redis chromium firefox curl pgrep
	$(BIN)/python -c 'from orthostream.stream import warm_up; warm_up()'
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-spark: install .venv/.dev .venv/.spark  ## Run the tests of Spark, on executors that are real processes
	@bash .ci/provide java
	$(BIN)/python -c 'from orthostream.stream import warm_up; warm_up()'
	$(BIN)/pytest tests/spark $(ARGS)

test-lowest: .venv/.dev  ## Run the tests with the oldest release of each dependency that pyproject.toml allows
	@bash .ci/provide openmp redis chromium curl pgrep
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --output-file .tools/lowest/pins pyproject.toml
	$(BIN)/uv pip install --quiet --python .tools/lowest --constraints .tools/lowest/pins --editable . --group dev
	.tools/lowest/bin/pytest $(ARGS)

lint: .venv/.dev  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.dev  ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: install .venv/.peers  ## Time Orthostream beside its peers
	@bash .ci/provide redis wrk
	$(BIN)/python -m benchmarks.speed $(ARGS)

lock: $(BIN)/uv  ## Pin what pyproject.toml names (ARGS=--upgrade for newer releases)
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --all-extras \
		--group dev --group peers --custom-compile-command 'make lock' \
		--output-file requirements.lock pyproject.toml $(ARGS)

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Orthostream needs Python 3.11 or newer on PATH." >&2; exit 1; }
	@PYTHON=$(PYTHON) bash .ci/provide venv
	test -x $(BIN)/python || $(PYTHON) -m venv --without-pip .venv
	$(BIN)/python -m ensurepip >/dev/null
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/.product: $(SOURCES) | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.product
	$(INSTALL) --editable '.[autodiff]' --group dev
	@touch $@

.venv/.spark: .venv/.product
	$(INSTALL) --editable '.[spark]'
	@touch $@

.venv/.peers: .venv/.product
	$(INSTALL) --group peers
	@touch $@
