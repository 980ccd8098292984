PYTHON ?= python3
BIN := .venv/bin
# TFLite Micro publishes wheels for x86-64 Linux only; elsewhere its tests are skipped.
TEST_EXTRAS := test,plots,cracks,sleep,voice$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(shell echo ,micro))

.PHONY: demo test lint

demo: .venv/.core
	$(BIN)/ocrnn demo

test: .venv/.test
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q -n 2
	KERAS_BACKEND=jax $(BIN)/pytest -q -n 2
	KERAS_BACKEND=torch $(BIN)/pytest -q -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.core: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e .
	touch $@

# The runtime of 32-bit Raspberry Pis, for the tests. It needs NumPy 1, and Python 3.11 at the latest.
.venv/old-runtime: | .venv/.test
	PYENV_VERSION=3.11 python3.11 -m venv $@
	$@/bin/pip install "numpy<2" tflite-runtime==2.14.0 || (rm -r $@ && false)

.venv/.test: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[$(TEST_EXTRAS)]"
	touch $@ .venv/.core
