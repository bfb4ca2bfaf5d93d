GPU_PYTHON := $(or $(PYTHON),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
BIN := $(CURDIR)/.venv/bin
PIP_FLAGS := --quiet
# The demos get a small environment of their own, unless the full one is already there.
DEMO := $(if $(wildcard .venv/.ready),.venv,.venv-demo)

.PHONY: demo demo-cluster test quick crashes matrix sites front-ends gpu benchmarks goodput scale lint
.PHONY: environments packages browser

demo demo-cluster: PIP_FLAGS :=

demo: $(DEMO)/.ready
	PATH="$(CURDIR)/$(DEMO)/bin:$$PATH" examples/demo.sh demo-output launch-safe --num_processes 2

demo-cluster: $(DEMO)/.ready packages
	PATH="$(CURDIR)/$(DEMO)/bin:$$PATH" examples/demo-cluster.sh

# Without root, the tests that need the cluster are skipped with that reason.
test: environments packages
	"$(BIN)/pytest" -n 2 --dist loadgroup $(ARGS)

quick: .venv/.ready
	"$(BIN)/pytest" -q -m "not slow" $(ARGS)

crashes: .venv/.ready packages
	CRASH_POINTS=$${CRASH_POINTS:-all} "$(BIN)/pytest" --matrix tests/protocol/test_crashes.py

# `make test` runs the two ends. This runs the versions between, and the slower tests.
matrix: environments packages browser .venv/wandb $(foreach v,torch-2.1 4.37 4.38 4.39 4.57,.venv-$(v)/.ready)
	"$(BIN)/pytest" -n 2 --dist loadgroup --matrix -m matrix $(ARGS)

# Real network file systems and Open MPI 5. Needs root.
sites: .venv/.ready
	slurm/install-sites
	"$(BIN)/pytest" --sites tests/sites $(ARGS)

# The real trl, axolotl and LLaMA-Factory. Needs root.
front-ends: .venv/.ready .venv-axolotl/.front-end .venv-llamafactory/.front-end packages
	"$(BIN)/pytest" --front_ends tests/front_ends $(ARGS)

# It installs nothing, since a GPU machine may have no network. It runs PYTHON, or else .venv's.
gpu:
	"$(GPU_PYTHON)" tests/gpu/run.py $(ARGS)

benchmarks: .venv/.ready .venv/dlrover
	"$(BIN)/python" benchmarks/speed.py $(ARGS)

goodput: .venv/.ready .venv/ft-launcher
	"$(BIN)/python" benchmarks/goodput.py $(ARGS)

scale: .venv/.ready
	"$(BIN)/python" benchmarks/scale.py $(ARGS)

lint: .venv/.ready
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

environments: .venv/.ready .venv/triton .venv-4.36/.ready

packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then slurm/install-packages; fi

browser: packages
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then slurm/install-packages chromium; fi

# torch goes in first and alone, so that no other package chooses its build.
define make-environment
	@echo "== installing $< into $(@D)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PIP_FLAGS) "$$(grep '^torch==' $<)"
	$(@D)/bin/pip install $(PIP_FLAGS) -r $< -e .
	touch $@
endef

.venv/.ready: requirements/dev.txt pyproject.toml
	$(make-environment)

# Apart from the rest, since torch and DeepSpeed would import it in every test.
.venv/triton: | .venv/.ready
	$(BIN)/pip install -q --no-deps --target $@ triton==3.9.0

.venv/dlrover: | .venv/.ready
	$(BIN)/pip install -q --target $@ dlrover==0.6.1 grpcio protobuf

# With no dependencies, since it would fetch another torch.
.venv/ft-launcher: | .venv/.ready
	$(BIN)/pip install -q --no-deps --target $@ nvidia-resiliency-ext==0.4.1 defusedxml nvidia-ml-py

.venv/wandb: | .venv/.ready
	$(BIN)/pip install -q --target $@ wandb==0.32.0

# Python 3.9 and a CPU build of torch, in 140 MB of downloads. PyPI's build needs gigabytes of CUDA.
.venv-torch-2.1/.ready: requirements/torch-2.1.txt pyproject.toml
	$(if $(CONDA),,$(error torch 2.1 comes from conda-forge: install micromamba, mamba or conda))
	rm -rf $(@D)
	"$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels -c conda-forge \
		python=3.9 'pytorch=2.1.2=cpu_generic*' 'numpy<2' pip
	$(@D)/bin/python -m pip install $(PIP_FLAGS) -r $< -e .
	touch $@

# Both go in with no dependencies, since they would fetch another torch and CUDA.
# With several ranks, axolotl puts the model on GPU number LOCAL_RANK, even where there is none.
.venv-axolotl/.front-end: .venv-axolotl/.ready
	$(@D)/bin/pip install -q --no-deps axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7
	sed -i 's/cfg.device_map = {"": int(.*/cfg.device_map = None/' \
		$(@D)/lib/*/site-packages/axolotl/utils/config/__init__.py
	touch $@

# It imports torchaudio, which loads without its CUDA libraries if they are not there.
.venv-llamafactory/.front-end: .venv-llamafactory/.ready
	$(@D)/bin/pip install -q --no-deps llamafactory==0.9.5 torchaudio==2.11.1
	rm -f $(@D)/lib/*/site-packages/torchaudio/lib/*.so
	touch $@

.PRECIOUS: .venv-%/.ready
.venv-%/.ready: requirements/%.txt pyproject.toml
	$(make-environment)
