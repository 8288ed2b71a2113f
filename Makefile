PYTHON ?= python3
BIN := .venv/bin
LOCK := $(BIN)/python -m uv pip compile --quiet --universal --python-version 3.11 \
	--generate-hashes --no-header --no-annotate pyproject.toml

.PHONY: demo test lint lock

demo: .venv/.installed
	@$(BIN)/spot-handler demo

test: .venv/.installed
	$(BIN)/pytest -n 3

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# runtime.txt is what the image holds; dev.txt adds the lab and the tools, at the same versions.
lock: .venv/.installed
	$(BIN)/pip install --quiet uv
	$(LOCK) --extra lab --group dev -o requirements/dev.txt
	$(LOCK) --constraints requirements/dev.txt -o requirements/runtime.txt

.venv/.installed: pyproject.toml requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"spot-handler needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes --no-deps -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@
