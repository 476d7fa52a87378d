PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test lint

demo: .venv/has-train
	.venv/bin/ctrserve demo

test: lint
	sh scripts/install-test-tools.sh
	.venv/bin/pytest -n 2 --dist loadfile

lint: .venv/has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[train,$*]'
	touch $@
