PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# Most installed modules are never imported, so Python compiles the rest at first use, and must be free to keep them.
unexport PYTHONDONTWRITEBYTECODE
# The ranks outnumber the cores, so idle threads that spin would only slow the others.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: demo test test-all lint check-wheel install

# Fine-tune SmolLM2-135M. Options go in ARGS, as in: make demo ARGS='--text book.txt'
demo: $(VENV)/runnable
	PYTHON=$(BIN)/python launch/single_node.sh $(value ARGS)

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

check-wheel: install
	PYTHON="$(abspath $(BIN))/python" .ci/check_wheel

install: $(VENV)/installed

$(VENV)/runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[transformers]'
	touch $@

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[transformers,accelerate,deepspeed,peft,trl,dev]'
	touch $@ $(VENV)/runnable
