PYTHON ?= python3
BIN := .venv/bin
TRAINING := .venv-training
OLDEST := .venv-oldest
HOSTS := .venv-hosts
# The tests start hundreds of Python processes, which would each compile all that they import.
unexport PYTHONDONTWRITEBYTECODE
# Follows the reason for leaving a part out. It fails where no part may be left out.
MAY_SKIP := test -z "$$OPTGRAPH_TEST_EVERYTHING"
# The tests take ADOPT from timm. As a whole it needs torchvision, so it goes where no import looks.
INSTALL_TIMM := install --quiet --no-deps --upgrade timm==1.0.32 --target

.PHONY: test test-host test-emulated test-training test-slow test-huge test-cross test-oldest
.PHONY: test-hosts test-windows test-pythons wheels demo lint format wheel-check bench gpu

demo: .venv/installed
	$(BIN)/optgraph compile tools/workloads/minilm.yaml
	$(BIN)/optgraph inspect build/minilm
	$(BIN)/optgraph bench build/minilm --peer torch-fused

# The three parts run side by side, so that no core is idle, and share one new cache of kernels.
test: .venv/installed
	@$(MAKE) --no-print-directory $(TRAINING)/installed || $(MAY_SKIP)
	@echo 'Testing. Each of three parts prints its results when it ends.'
	@cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && OPTGRAPH_TEST_CACHE=$$cache \
		$(MAKE) --no-print-directory -j3 --keep-going --output-sync test-host test-emulated test-training

test-host: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal -q

test-emulated: .venv/installed
	$(BIN)/python tests/cuda/emulate.py $(BIN)/pytest -m 'gpu and not slow' -q

test-training:
	@if [ -e $(TRAINING)/installed ]; then $(TRAINING)/bin/pytest -q tests/training; else \
		echo 'Skipped tests/training: `make $(TRAINING)/installed` has not installed onnxruntime-training.'; \
		$(MAY_SKIP); fi

test-slow: .venv/installed $(TRAINING)/installed
	$(BIN)/pytest -m slow -n 2 -q
	$(BIN)/python tests/cuda/emulate.py $(BIN)/pytest -m 'gpu and slow' -n 2 -q
	$(TRAINING)/bin/pytest -m slow -q tests/training

# Needs Debian's qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross, and micromamba.
test-cross: .venv/installed
	$(BIN)/pytest -m cross -n 2 -q
	tools/test_on_arm64.sh $(BIN)/python

# Needs Debian's wine and wine64, and micromamba. Its environment takes 2.3 GB of build/platforms.
test-windows: .venv/installed
	tools/test_on_windows.sh $(BIN)/python

test-huge: .venv/installed
	$(BIN)/pytest -m huge

# On x86-64, PyPI has the oldest torch only as a CUDA build, which is a download of 3 GB.
# Tests that need what it lacks are left out: FSDP2 on a CPU, its own Muon and Adam's
# decoupled_weight_decay to compare with, and flattened checkpoints of tied weights.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -q tests/torch_optimizer --ignore tests/torch_optimizer/test_ranks.py \
		@tests/torch_optimizer/needs_newer_torch.txt
	$(OLDEST)/bin/pytest -q tests/torch_optimizer/test_ranks.py -m '' -k 'ddp_alone or deepspeed'

# TRL, sentence-transformers, diffusers and stable-baselines3, on tiny models and offline.
test-hosts: $(HOSTS)/installed
	$(HOSTS)/bin/pytest -q tests/hosts

# On a machine with a card. Once .venv is installed it needs no network.
gpu: .venv/installed
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "torch finds no card"'
	$(BIN)/pytest -m 'gpu and not slow' -n logical --maxprocesses 8 --dist worksteal -q
	$(BIN)/python tools/gpu_bundle.py --run

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows --follow-imports silent optgraph/base/system

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# For Linux x86-64 and Arm64, macOS Arm64 and Windows, into dist/. Needs micromamba.
wheels: .venv/installed
	tools/build_wheels.sh $(BIN)/python dist

wheel-check: .venv/installed
	tools/check_wheel.sh $(BIN)/python

# The same on the oldest and the newest Python that optgraph allows. Needs micromamba.
test-pythons: .venv/installed
	for version in 3.11 3.15; do \
		micromamba create -qy -p "$$PWD/build/python$$version" -c conda-forge python=$$version && \
		tools/check_wheel.sh $(BIN)/python build/python$$version/bin/python || exit; \
	done

# Measures the docs' tables, or with ONLY="step loop" just those of some benchmarks.
# DeepSpeed looks for ninja on the path.
bench: .venv/installed $(TRAINING)/installed
	$(BIN)/pip install --quiet matplotlib bitsandbytes==0.51.0
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m tools.benchmarks --publish $(ONLY)

# Installing builds the C runtime. Not every platform has CUDA's wheels.
.venv/installed: pyproject.toml hatch_build.py $(wildcard optgraph/native/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,cuda]' || \
		{ echo 'Trying again without CUDA.'; $(MAY_SKIP) && $(BIN)/pip install --quiet --editable '.[dev]'; }
	$(BIN)/pip $(INSTALL_TIMM) .venv/no-deps
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable '.[ort,dev-oldest]'
	$(OLDEST)/bin/pip $(INSTALL_TIMM) $(OLDEST)/no-deps
	touch $@

$(HOSTS)/installed: pyproject.toml
	$(PYTHON) -m venv $(HOSTS)
	$(HOSTS)/bin/pip install --quiet --editable '.[ort,dev-hosts]'
	touch $@

# onnxruntime-training cannot share an environment with onnxruntime. It has wheels up to Python 3.12.
$(TRAINING)/installed: pyproject.toml
	$(PYTHON) -m venv $(TRAINING)
	$(TRAINING)/bin/pip install --quiet --editable '.[training,dev-training]'
	touch $@
