PYTHON ?= python3
VENV ?= .venv
# The reference build. 2.14.1 works too: make test TORCH=2.14.1 VENV=.venv-2.14
TORCH ?= 2.13.0
# The newest release, which is nearest to what PRs run on.
NEWEST ?= 2.16.0
NEWEST_VENV = $(VENV)-$(NEWEST)
BIN = $(VENV)/bin
INSTALLED = $(VENV)/.installed-$(TORCH)

.PHONY: install install-newest demo test test-newest lint bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[dev]"
	touch $@

install-newest: $(NEWEST_VENV)/.installed

# uv, because this build is several GB. The validator writes no bytecode, so without it each start would compile torch.
$(NEWEST_VENV)/.installed: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(NEWEST_VENV)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(NEWEST_VENV)/bin/python "torch==$(NEWEST)" --editable ".[dev]"
	touch $@

# GitHub's OpenAPI description and an independent emulator. Without npm, the tests that use them are skipped.
tests/node_modules: tests/package.json
	if command -v npm >/dev/null; then npm install --prefix tests --no-package-lock --ignore-scripts --silent && touch $@; fi

demo: install
	$(BIN)/python -m demo

test: install tests/node_modules
	$(BIN)/pytest -n 2

test-newest: install-newest
	bash .ci/on-torch $(NEWEST_VENV)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TEST_FILE=path/to/test_dtensor_ops.py adds the xfail benchmark.
bench: install
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.floor
	$(BIN)/python -m benchmarks.mutants
	$(BIN)/python -m benchmarks.coverage --cases 192
	$(BIN)/python -m benchmarks.trace
	$(BIN)/python -m benchmarks.parity
	$(BIN)/python -m benchmarks.deliveries
	$(if $(TEST_FILE),$(BIN)/python -m benchmarks.xfails --test-file $(TEST_FILE))
