PYTHON ?= python3
TARGET ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=

BIN := .venv/bin

.PHONY: install serve test lint

install: .venv/installed

serve: install
	$(BIN)/lanewise serve --target "$(TARGET)" $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lanewise needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@
