PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint check-wheel install

# Fine-tune SmolLM2-135M. Options go in ARGS, as in: make demo ARGS='--text book.txt'
demo: $(VENV)/runnable
	PYTHON=$(BIN)/python launch/single_node.sh $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-wheel: install
	PYTHON=$(abspath $(BIN))/python .ci/check_wheel

install: $(VENV)/installed

$(VENV)/runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[transformers]'
	touch $@

$(VENV)/installed: $(VENV)/runnable
	$(INSTALL) '.[accelerate,deepspeed,peft,dev]'
	touch $@
