PYTHON ?= python3
TARGET ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
CHIPS ?= all
JOBS ?= 2

BIN := .venv/bin
# Many tests start Python again, so its bytecode must be kept.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile

.PHONY: install serve test agent evaluation interpret sweep chips lint

install: .venv/installed

serve: install
	exec $(BIN)/lanewise serve --target "$(TARGET)" $(ARGS)

test: install
	$(PYTEST) $(ARGS)

agent: TARGET = HuggingFaceTB/SmolLM3-3B
agent: install
	$(BIN)/python -m tests.real_agent "$(TARGET)"

evaluation: TARGET = HuggingFaceTB/SmolLM2-135M-Instruct
evaluation: install
	$(BIN)/pip install --editable '.[evaluation]'
	$(BIN)/python -m tests.real_evaluation "$(TARGET)"

interpret: install
	$(PYTEST) --device interpreter $(ARGS)

sweep: install
	$(PYTEST) --sweep tests/families/test_contract.py $(ARGS)
	$(PYTEST) --sweep tests/families/test_contract.py --device interpreter $(ARGS)

chips: install
	$(BIN)/pip install cuda-bindings nvidia-cuda-nvrtc
	$(BIN)/lanewise contract --gates 6 --chips $(CHIPS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lanewise needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@
