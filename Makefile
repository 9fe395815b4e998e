PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint hosts bench docs

demo: $(VENV)/.installed
	@$(BIN)/better-compact demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n auto --dist worksteal

quick: $(VENV)/.dev-installed
	$(BIN)/pytest -n auto --dist worksteal -m "not host"

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hosts:
	scripts/install-hosts

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_commands.py > docs/commands.md
	$(BIN)/python -c "from better_compact.settings import write_schemas; write_schemas()"

bench: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --root-user-action=ignore

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV) ..."
	@$(PIP) --editable .
	@touch $@

$(VENV)/.%-installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@
