# Every target sets up what it needs in .venv.
PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin
# `===` refuses a build with a local label, such as `+cpu`.
CUDA_TORCH ?= $(subst ==,===,$(shell grep '^torch==' constraints.txt))
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
# The tests start many processes, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo examples docs bench bench-cpu bench-card bench-card-small bench-bystander bench-npbench bench-jobs bench-scaling bench-serving bench-parallel test test-all lint test-newest test-toolkit test-packaging test-ecosystem test-cluster test-endurance test-model test-gpu

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

examples: .venv/has-examples
	TAPEWIRE_DEVICES=$${TAPEWIRE_DEVICES:-cpu:0,cpu:1} $(BIN)/python examples/digits_parallel.py
	$(BIN)/python examples/lynx_hare.py
	$(BIN)/python examples/cavity.py
	$(BIN)/python examples/finetune_gpt2.py README.md --steps 10 --prompt Tapewire
	$(BIN)/python examples/finetune_resnet.py

# The site has the repository's layout, so that the same links work in both.
docs: .venv/has-docs
	$(BIN)/python -m tests.support.supported
	rm -rf build/pages && mkdir -p build/pages
	cd build/pages && ln -s $(addprefix ../../,README.md CHANGELOG.md docs examples deploy) .
	$(BIN)/mkdocs build

bench:
	@if nvidia-smi -L >/dev/null 2>&1; then $(MAKE) bench-card; else $(MAKE) bench-cpu; fi
	@if [ -z "$(BENCH)" ]; then $(MAKE) bench-bystander; fi

bench-cpu: .venv/has-bench
	$(BIN)/python -m benchmarks $(BENCH)

bench-card: .venv/has-examples .venv/peers-$(CUDA)/ready
	$(INSTALL) --editable ".[$(CUDA)]"
	$(BIN)/python -m benchmarks.card --peers .venv/peers-$(CUDA)/bin/python $(BENCH)

bench-card-small: .venv/has-bench
	$(BIN)/python -m benchmarks.card --small $(BENCH)

bench-bystander: .venv/has-test
	$(BIN)/python -m benchmarks.bystander $(BENCH)

bench-npbench: .venv/has-npbench
	$(BIN)/python -m benchmarks.npbench $(NPBENCH) $(BENCH)

bench-scaling: .venv/has-test
	$(BIN)/python -m benchmarks.scaling

bench-jobs: .venv/has-test
	$(BIN)/python -m benchmarks.jobs

bench-serving: .venv/has-test
	$(BIN)/python -m benchmarks.serving

bench-parallel: .venv/has-cluster
	$(BIN)/python -m benchmarks.parallel

test: .venv/has-test
	$(PYTEST)

test-all: test
	$(PYTEST) -m 'exhaustive and not (toolkit or gpu or packaging or model or cluster or ecosystem)'

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-newest: .venv/newest/ready
	.venv/newest/bin/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal tests/client

test-toolkit: .venv/has-test .venv/has-cuda-check
	$(PYTEST) -m toolkit

test-packaging: .venv/has-deploy .venv/tools
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.venv/tools/bin" pytest -q -m packaging

test-ecosystem: .venv/has-ecosystem
	$(PYTEST) -m ecosystem

test-cluster: .venv/has-cluster
	$(BIN)/pytest -q -m cluster

test-endurance: .venv/has-test
	$(BIN)/pytest -v -s --long -m exhaustive tests/endurance

test-model: .venv/has-model
	$(BIN)/pytest -q -m model

test-gpu: .venv/has-test
	@nvidia-smi -L || { echo "make test-gpu needs an NVIDIA card, and found none" >&2; exit 1; }
	$(INSTALL) --editable ".[$(CUDA)]"
	$(BIN)/pytest -q -m gpu

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.version_info < (3, 11) and sys.exit('Python 3.11 or later is needed: make PYTHON=...')"
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	@touch $@

# PyTorch's CUDA build pins NVIDIA's libraries to other versions than ours, so the peers live apart.
.venv/peers-%/ready: .venv/ready
	$(PYTHON) -m venv $(@D)
	grep -v -e '^nvidia-' -e '^cuda-' -e '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt \
		$(CUDA_TORCH) "jax[$*]" transformers
	@touch $@

# The newest Python and NumPy, which are left unpinned on purpose. It needs micromamba.
.venv/newest/ready: pyproject.toml | .venv/ready
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) -c conda-forge python=3.14 pip
	$(@D)/bin/python -m pip install --quiet --editable . --group test
	@touch $@

# Compose, nginx, Prometheus and sshd. With no micromamba, they must be on the PATH.
.venv/tools: | .venv/ready
	@if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/$@ -c conda-forge \
			docker-compose nginx prometheus openssh nss_wrapper; \
	fi

.venv/has-%: .venv/ready
	$(INSTALL) --group $*
	@touch $@
