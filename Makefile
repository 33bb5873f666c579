# Each target sets up .venv by itself.
PYTHON ?= python$(shell cat .python-version)
PYTHON_VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")' \
	2>/dev/null || cat .python-version)
UV := $(or $(shell command -v uv),$(CURDIR)/build/uv/bin/uv)
BIN := .venv/bin
PIP := $(BIN)/python -m pip
# OpenCV with its contrib modules, apart from the plain one: it holds the GMS that ours must equal.
CONTRIB := .venv/contrib

# The venv has a ROS of its own, which a sourced distribution would shadow.
unexport AMENT_PREFIX_PATH CMAKE_PREFIX_PATH LD_LIBRARY_PATH PYTHONPATH RMW_IMPLEMENTATION ROS_DISTRO

.PHONY: demo test lint bench setup

demo: .venv/.installed
	$(BIN)/corr-ros demo

# One process a core, each with one thread for torch and BLAS, whose idle threads spin.
# xdist's own order would leave the files with a single slow test until last.
test: export OMP_NUM_THREADS = 1
test: export OPENBLAS_NUM_THREADS = 1
test: setup
	$(BIN)/python -m pytest -ra --numprocesses logical --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder --durations 15 --ignore test/pruning/test_gms.py
	PYTHONPATH=$(CONTRIB) $(BIN)/python -m pytest -ra test/pruning/test_gms.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench ARGS="SUITE --data FOLDER"
bench: setup .venv/.bench
	PYTHONPATH=$(CONTRIB) $(BIN)/corr-ros bench $(ARGS)

setup: .venv/.installed $(CONTRIB)/.installed

# Replaces a venv of another Python version. uv downloads the interpreter if it is missing.
.venv/.python$(PYTHON_VERSION):
	test -x $(BIN)/python$(PYTHON_VERSION) -a -x $(BIN)/pip || $(PYTHON) -m venv --clear .venv || \
		{ $(MAKE) $(UV) && $(UV) venv --clear --seed --python $(PYTHON) .venv; }
	touch $@

# Inside the clone, pyenv's python3 fails while the version in .python-version is missing.
$(CURDIR)/build/uv/bin/uv:
	cd / && python3 -m venv $(CURDIR)/build/uv
	build/uv/bin/pip install uv

.venv/.installed: .venv/.python$(PYTHON_VERSION) pyproject.toml setup.py CMakeLists.txt \
		$(wildcard launch/*.py msg/* srv/* scripts/* compat/*/*)
	$(PIP) install --editable ".[ros,train,export,dask,dev]"
	touch $@

.venv/.bench: .venv/.installed
	$(PIP) install --editable ".[bench]"
	touch $@

$(CONTRIB)/.installed: .venv/.python$(PYTHON_VERSION) | .venv/.installed
	$(PIP) install --no-deps --upgrade --target $(CONTRIB) opencv-contrib-python-headless
	touch $@
