# Each target makes the virtual environment that it needs, and keeps it for the next time.
#
#   make test PYTHON=python3.11 JAX=0.10.2     another Python, or one release of JAX
#   make bench ARGS="--models transformer"     flags for the command that the target runs

PYTHON ?= python3
JAX ?=
CUDA ?= cuda13
ARGS ?=

PYTHON_VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
ENVS := .venvs/python$(PYTHON_VERSION)$(if $(JAX),-jax$(JAX))
PIN := $(if $(JAX),==$(JAX))

packages-demo := --no-compile -e . 'jax$(PIN)'
packages-test := -e '.[test]' 'jax$(PIN)'
packages-lint := --no-compile -e '.[lint,docs]' 'jax$(PIN)'
packages-cuda := -e '.[test]' 'jax[$(CUDA)]$(PIN)'
# Later releases of cuDNN refuse XLA's description of a card that is not there.
packages-h100 := --no-compile -e '.[test]' 'jax[cuda13]$(PIN)' nvidia-cudnn-cu13==9.24.1.1
packages-tpu := -e '.[test]' 'jax[tpu]$(PIN)'
# It has no mpjax, and loads what `mpjax convert` wrote.
packages-loader := --no-compile torch==2.13.0 transformers compressed-tensors accelerate

.PHONY: help demo test test-thorough test-env test-all random-programs lint docs bench export-check h100-env test-h100 attention-sweep compilers tpu-compiler gpu gpu-as-installed gpu-in-a-venv clean

help: ## List the targets.
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 18

demo: $(ENVS)/demo/installed ## Train a transformer in f32, and in the leanest and fastest strings.
	$(<D)/bin/python -m examples.demo $(ARGS)

# Much of the tests' time is LLVM's. XLA's own passes, which move roundings, run all the same.
QUICK_COMPILES := XLA_FLAGS="--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"

test: $(ENVS)/test/installed ## Run the quick tests.
	$(QUICK_COMPILES) $(<D)/bin/python -m pytest -q -n 2 -m "not slow and not thorough" $(ARGS)

test-thorough: $(ENVS)/test/installed ## Run the other tests, except the slow ones.
	$(QUICK_COMPILES) $(<D)/bin/python -m pytest -q -n 2 -m "not slow and thorough" $(ARGS)

test-env: $(ENVS)/test/installed ## Only install what the tests need.

test-all: $(ENVS)/test/installed ## Run every test.
	$(<D)/bin/python -m pytest -q -n 2 $(ARGS)

random-programs: $(ENVS)/test/installed ## Compare 2,000 random programs with and without mpjax.
	$(<D)/bin/python -m tests.random_programs $(ARGS)

lint: $(ENVS)/lint/installed ## Check style and types.
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy mpjax

docs: $(ENVS)/lint/installed ## Build the manual into site/.
	NO_MKDOCS_2_WARNING=1 $(<D)/bin/mkdocs build --strict

bench: $(ENVS)/test/installed ## Time train steps against f32, hand-tuned Flax and jmp.
	$(<D)/bin/python -m benchmarks.steps $(ARGS)

export-check: $(ENVS)/test/installed $(ENVS)/loader/installed ## Fine-tune SmolLM2, and load its exports in transformers.
	$(<D)/bin/python -m benchmarks.export $(ENVS)/loader/bin/python $(ARGS)

# cuDNN compiles only with a driver to load. This stand-in is for these commands alone.
H100 := LD_LIBRARY_PATH=$(abspath $(ENVS)/driver) $(ENVS)/h100/bin/python
TPU := TPU_SKIP_MDS_QUERY=1 $(ENVS)/tpu/bin/python

$(ENVS)/driver/libcuda.so.1: benchmarks/compile_only_driver.c
	@mkdir -p $(@D)
	$(CC) -shared -fPIC -o $@ $<

h100-env: $(ENVS)/h100/installed $(ENVS)/driver/libcuda.so.1 ## Only install the CUDA compiler (5 GB).

test-h100: h100-env ## Run the tests that compile for NVIDIA cards with no device, except the slow ones.
	$(H100) -m pytest -q -n 2 --compile-only -m "not slow" tests/compilers $(ARGS)

attention-sweep: h100-env ## Compile 400 sharded attentions for five kinds of card.
	$(H100) -m pytest -q -n 2 --compile-only tests/compilers -k test_the_sweep $(ARGS)

# A benchmark that misses a target fails this, but only after the others have run.
compilers: h100-env ## Test and estimate for an H100 and, if its library installs, a TPU v5e.
	$(H100) -m pytest -q -n 2 --compile-only tests/compilers -k "not test_the_sweep"
	@status=0; \
	$(H100) -m benchmarks.accelerators --targets h100 $(ARGS) || status=1; \
	for name in attention sharded at_scale "budgets fitted" "budgets sweeps"; do \
		$(H100) -m benchmarks.$$name || status=1; done; \
	$(MAKE) --no-print-directory tpu-compiler && exit $$status

tpu-compiler:
	@if $(MAKE) --no-print-directory --silent $(ENVS)/tpu/installed; then \
		$(TPU) -m pytest -q --compile-only tests/compilers && \
		$(TPU) -m benchmarks.accelerators --targets v5e $(ARGS); \
	else \
		echo "The TPU was left out: its library could not be installed here."; \
	fi

# A machine whose JAX sees its GPU may reach no package index, so nothing is installed there.
SEES_GPU = $(shell $(PYTHON) -c 'import jax; jax.devices("gpu")' 2>/dev/null && echo yes)

gpu: ## On a machine with a GPU: test and time there, into gpu-results.md.
	@$(MAKE) --no-print-directory $(if $(SEES_GPU),gpu-as-installed,gpu-in-a-venv)

gpu-as-installed:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-in-a-venv: $(ENVS)/cuda/installed
	$(<D)/bin/python -m benchmarks.gpu $(ARGS)

clean: ## Remove the virtual environments and the built manual.
	rm -rf .venvs site

$(ENVS)/%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "mpjax needs Python 3.11 or newer. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(packages-$*)
	@touch $@
