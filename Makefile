PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup chat serve test lint docs bench soak

INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.venv/runs: pyproject.toml
	@echo "Installing sessionstore and what it needs to run into .venv. This happens once, and takes about 470 MB."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) .
	@touch $@

.venv/checks: .venv/runs
	@echo "Adding the tools for the tests and the checks to .venv."
	@$(INSTALL) '.[dev]'
	@touch $@

setup: .venv/checks

chat serve: .venv/runs
	@$(BIN)/sessionstore $@ $(ARGS)

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not thorough' $(ARGS)

# mypy and import-linter do not follow package-dir, so they get a copy laid out as the wheel is.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	set -e; copy=$$(mktemp -d); trap 'rm -r "$$copy"' EXIT; \
	cp -R pyproject.toml sessionstore "$$copy"; cp -R engine migrations "$$copy/sessionstore"; cd "$$copy"; \
	"$(CURDIR)/$(BIN)/mypy" --cache-dir "$(CURDIR)/.mypy_cache" sessionstore; \
	PYTHONPATH=. "$(CURDIR)/$(BIN)/lint-imports" --no-cache

docs: setup
	$(BIN)/python -m tests.cli.test_surface
	$(BIN)/python -m tests.test_reference

.venv-bench/installed: pyproject.toml benchmarks/peers.sh
	PYTHON=$(PYTHON) sh benchmarks/peers.sh .venv-bench
	touch $@

bench: .venv-bench/installed
	PATH="$(CURDIR)/.venv-bench/bin:$$PATH" LLAMA_CPP_SOURCE=.venv-bench/bin/llama.cpp python -m benchmarks $(ARGS)

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)
