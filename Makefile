PYTHON ?= python3
BIN := .venv/bin
TOOLS := seaweedfs=4.18 postgresql=17 docker-compose=5 kustomize=5 kubernetes-server=1.34 etcd=3.4
export PATH := $(PATH):$(CURDIR)/build/tools/bin

.PHONY: install tools demo lint test test-flows test-hosts bench rehearsal bench-gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The programs of `make test-hosts`. Most Linux systems already have those from Debian.
tools:
	command -v ip && command -v openssl || { apt-get -qq update && apt-get -qq install --yes iproute2 openssl; }
	micromamba $(if $(wildcard build/tools/conda-meta),install,create) --quiet --yes \
		--prefix "$(CURDIR)/build/tools" --override-channels --channel conda-forge $(TOOLS)

demo: install
	$(BIN)/drpipe demo

# mypy and import-linter read the package as it is installed, with flows/ and tasks/ inside it.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -R src/drpipe build/lint/ && cp -R flows tasks build/lint/drpipe/
	MYPYPATH=build/lint $(BIN)/mypy -p drpipe
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

test-flows: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

test-hosts: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -rs tests/hosts

# The peers see drpipe's packages, behind any other versions that they need.
.venv-peers/installed: .venv/installed benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/drpipe.pth"
	.venv-peers/bin/pip install --quiet --no-warn-conflicts --requirement benchmarks/peers.txt
	touch $@

bench: .venv-peers/installed
	$(BIN)/python -m benchmarks $(ARGS)

rehearsal: install
	$(BIN)/python -m benchmarks rehearsal nystroem $(ARGS)

bench-gpu: install
	$(BIN)/python -m benchmarks embeddings fine_tuning kernels $(ARGS)
