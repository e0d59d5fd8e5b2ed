PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench dist pins chart-schema

demo: .venv/has-product
	$(BIN)/sidecar demo

test: .venv/has-tools
	$(BIN)/python -m compileall -q sidecar  # hundreds of processes would each do it
	$(BIN)/pytest -n 8

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(PYTHON) -m bench $(ARGS)

dist: .venv/has-dist-tools
	release/build $(ARGS)

# The image's dependencies. Versions that still fit are kept, unless ARGS=--upgrade.
PIN = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--custom-compile-command 'make pins' $(ARGS)
pins: | $(BIN)/uv
	$(PIN) pyproject.toml --output-file docker/requirements.txt
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")' \
		| $(PIN) - --constraint docker/requirements.txt --output-file docker/build-requirements.txt

chart-schema: .venv/has-product
	$(BIN)/python helm/write_schema.py

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check uv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/has-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[test,lint]'
	touch $@

.venv/has-dist-tools: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check 'auditwheel>=6.8' 'build>=1.4' 'cyclonedx-bom>=7'
	touch $@
