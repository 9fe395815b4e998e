PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test extended quick lint wheels hosts hosts-latest bench docs

demo: $(VENV)/.installed
	@$(BIN)/better-compact demo

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n auto --dist worksteal -m "not extended"

extended: $(VENV)/.dev-installed
	$(BIN)/pytest -n auto --dist worksteal -m extended

quick: $(VENV)/.dev-installed
	$(BIN)/pytest -n auto --dist worksteal -m "not host and not extended"

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheels: $(VENV)/.dev-installed
	scripts/check-wheels $(BIN)/uv

hosts:
	scripts/install-hosts

# A host that does not install fails its test below, and the others are still tried.
hosts-latest: $(VENV)/.dev-installed
	for host in claude pi omp opencode opencode2 codex hermes; do scripts/install-hosts --latest $$host || true; done
	BETTER_COMPACT_TEST_HOSTS=.hosts-latest BETTER_COMPACT_REQUIRE_HOSTS=1 $(BIN)/pytest -v \
		tests/hosts/test_recall.py tests/hosts/test_loading.py

docs: $(VENV)/.installed
	$(BIN)/python scripts/write_commands.py > docs/commands.md
	$(BIN)/python -c "from better_compact.settings.schema import write_schemas; write_schemas()"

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
