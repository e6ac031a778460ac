PYTHON ?= python3
BIN := .venv/bin

.PHONY: pong test lint

pong: .venv/installed
	$(BIN)/python algos/fqf.py --env-id Pong --n-step 3 --per $(FLAGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
