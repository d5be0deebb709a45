PYTHON_VERSION := $(shell cat .python-version)
# The core dependencies support this version. h5py, and so the singlecell extra, does not yet.
LATEST_PYTHON_VERSION := 3.15
# gensim, rinnd and tsne-h2pack have no build for a later version.
PEER_PYTHON_VERSION := 3.12
VENV ?= .venv
BIN := $(VENV)/bin
# uv resolves the development dependencies in seconds; pip takes many minutes.
INSTALL := $(BIN)/uv pip install --quiet --python $(VENV)
# uv installs no bytecode. If Python writes none either, each process spends seconds on its imports.
unexport PYTHONDONTWRITEBYTECODE

# A bounds-checked kernel is compiled separately, so this subset favors many kernels per second.
KERNEL_TESTS := tests/core/test_simd.py tests/core/test_counting_sort.py tests/graph tests/layout \
	tests/linear tests/search tests/trees/test_builder.py

.PHONY: demo test test-bounds lint format docs check-install benchmarks clean

demo: $(VENV)/.installed
	mkdir -p demo
	$(BIN)/python -c "import numpy, sklearn.datasets as d; \
		X, y = d.load_digits(return_X_y=True); numpy.savez('demo/digits.npz', X=X, y=y)"
	$(BIN)/lowdim embed demo/digits.npz -o demo/digits.csv --plot demo/digits.png --color y --seed 0

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

test-bounds: $(VENV)/.dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -q $(KERNEL_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only -q .
	$(BIN)/ruff format -q .

docs: $(VENV)/.group-docs
	rm -rf build/site
	$(BIN)/sphinx-build -q --fail-on-warning -E -c docs -d build/doctrees . build/site
	cp build/site/README.html build/site/index.html

check-install: | $(BIN)/uv
	python=$$(scripts/find_python.sh $(LATEST_PYTHON_VERSION)) && \
		$(BIN)/python scripts/check_install.py "$$python"

benchmarks: $(VENV)/.dev $(VENV)/.group-datasets .venv-peers/.installed
	$(BIN)/python -m benchmarks $(TABLES)

clean:
	rm -rf $(VENV) .venv-peers build demo dist

$(BIN)/python$(PYTHON_VERSION):
	@test ! -e $(VENV)/pyvenv.cfg || \
		{ echo "$(VENV) does not have Python $(PYTHON_VERSION). Run 'make clean' first." >&2; exit 1; }
	python=$$(scripts/find_python.sh $(PYTHON_VERSION)) && "$$python" -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet "uv>=0.14.1"

$(VENV)/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e .
	touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(INSTALL) -e . --group $*
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) -e '.[dask,html,singlecell,torch]' --group dev
	$(INSTALL) --no-deps bertopic  # With precomputed embeddings, it imports no other dependency.
	touch $@

.venv-peers/.installed: pyproject.toml | $(BIN)/uv
	python=$$(scripts/find_python.sh $(PEER_PYTHON_VERSION)) && \
		$(BIN)/uv venv --quiet --clear --no-project --python "$$python" .venv-peers
	$(BIN)/uv pip install --quiet --python .venv-peers --group peers
	touch $@
