PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: serve install test test-slow chaos lint format bench docs lock

serve: $(INSTALLED)
	@exec $(BIN)/baton serve $(MODEL) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock setup.py $(wildcard engine/kernels/native/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f engine/kernels/*.so
	$(BIN)/pip install --constraint requirements.lock --editable '.[dev]'
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

# FAULTS=100 SEED=0 by default.
chaos: $(INSTALLED)
	$(BIN)/pytest -m chaos --capture=tee-sys $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.footprint $(MODEL)

docs: $(INSTALLED)
	$(BIN)/python -m baton.reference > docs/settings.md

# Needs uv. Keeps the versions that are there; ARGS=--upgrade moves them.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-annotate \
		--custom-compile-command 'make lock' --output-file requirements.lock pyproject.toml $(ARGS)
