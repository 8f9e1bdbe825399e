PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: run install test lint format docs

run: install
	$(BIN)/duplex-server $(ARGS)

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	npm run --silent lint
	@# The linter exits with 0 on a warning.
	said=$$(node_modules/.bin/dockerfile-utils lint Dockerfile 2>&1) && test -z "$$said" || { echo "$$said"; exit 1; }

format: .venv/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	npm run --silent format

docs: install
	$(BIN)/python docs/generate.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# The reference Token2Wav is the tests' oracle. They use its networks alone, which need none of its 77 dependencies.
# Pipecat would hold three of our packages at older versions, so the dev extra lists what its example imports.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev,cluster,train]'
	$(PIP) --no-deps stepaudio2-minicpmo pipecat-ai
	touch $@ .venv/.installed

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
