PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo demo-cluster test quick crashes matrix benchmarks scale lint environments packages

demo: .venv/.ready
	PATH="$(BIN):$$PATH" examples/demo.sh demo-output launch-safe --num_processes 2

demo-cluster: .venv/.ready packages
	PATH="$(BIN):$$PATH" examples/demo-cluster.sh

# Without root, the tests that need the cluster are skipped with that reason.
test: environments packages
	"$(BIN)/pytest" -n 2 --dist loadgroup $(ARGS)

quick: .venv/.ready
	"$(BIN)/pytest" -q -m "not slow" $(ARGS)

crashes: .venv/.ready packages
	CRASH_POINTS=$${CRASH_POINTS:-all} "$(BIN)/pytest" --matrix tests/test_crashes.py

# `make test` runs the two ends. This runs the versions between, and the slower tests.
matrix: environments packages .venv/wandb $(foreach v,4.37 4.38 4.39 4.57,.venv-$(v)/.ready)
	"$(BIN)/pytest" -n 2 --dist loadgroup --matrix -m matrix $(ARGS)

benchmarks: .venv/.ready
	"$(BIN)/python" benchmarks/speed.py $(ARGS)

scale: .venv/.ready
	"$(BIN)/python" benchmarks/scale.py $(ARGS)

lint: .venv/.ready
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"

environments: .venv/.ready .venv/triton .venv-4.36/.ready

packages:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then slurm/install-packages; fi

# torch goes in first and alone, so that no other package chooses its build.
define make-environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q "$$(grep '^torch' $<)"
	$(@D)/bin/pip install -q -r $< -e .
	touch $@
endef

.venv/.ready: requirements/dev.txt pyproject.toml
	$(make-environment)

# Apart from the rest, since torch and DeepSpeed would import it in every test.
.venv/triton: | .venv/.ready
	$(BIN)/pip install -q --no-deps --target $@ triton==3.9.0

.venv/wandb: | .venv/.ready
	$(BIN)/pip install -q --target $@ wandb==0.32.0

.venv-%/.ready: requirements/%.txt pyproject.toml
	$(make-environment)
