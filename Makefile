PYTHON ?= python3
VENV ?= .venv
# The files or directories that `make test` runs.
TESTS ?= tests
PYTEST = $(VENV)/bin/pytest --numprocesses=auto --maxprocesses=4

.PHONY: demo test test-manual test-gpu lint docs gallery package bench gpu-programs

demo: $(VENV)/.installed
	$(VENV)/bin/python -m jaxstat

test: $(VENV)/.installed-test
	$(PYTEST) --dist=loadfile --ignore=tests/manual $(TESTS)

test-manual: $(VENV)/.installed-test
	$(PYTEST) --dist=worksteal tests/manual

# JAX fails at once if it finds no GPU. Each worker allocates device memory as it needs it.
test-gpu: $(VENV)/.installed-test $(VENV)/.installed-cuda
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(PYTEST) --dist=loadfile --ignore=tests/manual $(TESTS)

gpu-programs: $(VENV)/gpu-compiler/.installed
	$(VENV)/bin/python -m bench.gpu_program check

# Outside site-packages, since on a machine without a GPU the plugin logs an error when JAX starts.
$(VENV)/gpu-compiler/.installed: $(VENV)/.installed
	version=$$($(VENV)/bin/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) \
		jax-cuda13-plugin==$$version nvidia-cuda-nvcc
	touch $@

docs: $(VENV)/.installed-docs
	$(VENV)/bin/sphinx-build --fail-on-warning --quiet --fresh-env docs site

gallery: $(VENV)/.installed
	cd docs/figures && for script in $$(grep -l savefig ../../examples/*.py); do \
		$(abspath $(VENV))/bin/python $$script || exit; done

package: $(VENV)/.installed-package
	$(VENV)/bin/python -m build

lint: $(VENV)/.installed-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# pyGAM caps Python and SciPy below the versions used here, but runs on them.
bench: $(VENV)/.installed-bench $(if $(shell command -v nvidia-smi),$(VENV)/.installed-cuda)
	$(VENV)/bin/pip install --quiet --no-deps --ignore-requires-python 'pygam>=0.12'
	$(VENV)/bin/python -m bench $(CASES)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@
