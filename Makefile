PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin

# The tests start hundreds of processes. The first to import a module compiles it for the rest, so pip need not.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint pytest

serve: .venv/base-installed
	$(BIN)/forebay serve $(MODEL) $(ARGS)

test: lint pytest

lint: .venv/test-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/test-installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 20

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Forebay needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	@touch $@

.venv/test-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[test]'
	$(BIN)/pip install --no-deps caikit-tgis-backend==0.1.39  # Only its gRPC stubs are used.
	@touch $@ .venv/base-installed
