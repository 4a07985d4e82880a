PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/installed
	$(VENV)/bin/python -m experiments.ksh_imagenet

test: $(VENV)/installed-dev
	$(VENV)/bin/pytest -q -n 2 -m 'not optimised'
	$(VENV)/bin/pytest -q -n 2 -m optimised --optimised tests/ops tests/parallel

lint: $(VENV)/installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(VENV)/bin/pip install -q -c constraints.txt -e '.[all,dev]'
	touch $@
