PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)
# Only what is imported gets compiled, and once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test tools lint

demo: .venv/has-train
	.venv/bin/ctrserve demo

test:
	$(MAKE) --jobs=2 lint tools
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

tools: .venv/has-dev
	sh scripts/install-test-tools.sh

lint: .venv/has-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | .venv/bin/python
	.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[train,$*]'
	touch $@
