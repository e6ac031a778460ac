PYTHON ?= python3
BIN := .venv/bin
SUITABLE := -c 'import sys; sys.exit(sys.version_info < (3, 11))'

.PHONY: pong gpu-check test test-slow lint

pong: .venv/installed
	$(BIN)/python algos/fqf.py --env-id Pong --n-step 3 --per $(FLAGS)

gpu-check: .venv/installed
	$(BIN)/python tools/gpu_check.py $(FLAGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m "not slow" $(FLAGS)

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -m slow $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt
	@$(BIN)/python $(SUITABLE) 2>/dev/null || $(PYTHON) $(SUITABLE) || \
		{ echo "plainrl needs Python 3.11 or later: try make PYTHON=python3.12" >&2; exit 1; }
	$(BIN)/python $(SUITABLE) 2>/dev/null && $(BIN)/python -m pip --version || \
		$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@
