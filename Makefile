PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-readme test-slow lint docs

install: .venv/.installed

.venv/.installed: setup.py constraints.txt
	@$(PYTHON) scripts/check_platform.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,edge,heic,parquet,s3]'
	touch $@

demo: install
	$(BIN)/python -m estimator_cls.train --gpu 0

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-readme: install
	$(BIN)/python -m pytest -m readme

test-slow: install
	$(BIN)/python -m pytest -m slow -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p estimator_cls
	$(BIN)/lint-imports --no-logo
	$(BIN)/mkdocs build

docs: install
	$(BIN)/python scripts/reference.py docs
	$(BIN)/mkdocs build
