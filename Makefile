PYTHON ?= python3
BIN := .venv/bin
EXPERIMENTS := validate characterize gap ablation hints levers tiers lifetimes checkpoints leaderboard
AISIMULATE := aisimulate==0.13.0.dev202610270000000085
CYTHON := $(shell find kvsim -name '*.pyx' -o -name '*.pxd')
# The environment with the real vLLM. Name one that exists to use it as it is.
VLLM_ENV ?= .venv-vllm
VLLM_RECIPE := tests/vllm/environment
VLLM_TESTS ?= tests/vllm
# vLLM would warn of them as unknown settings.
unexport VLLM_ENV VLLM_TESTS
BUILD_INPUTS := pyproject.toml setup.py $(CYTHON)

.PHONY: setup data repro $(EXPERIMENTS) test setup-vllm test-vllm real-vllm lint stub docs bench fit-step-time fit-reserve fit-acceptance clusters agents chat clean
# `make -j setup data repro` must still get the data first.
.NOTPARALLEL:

setup: .venv/.built

.venv/.built: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	$(BIN)/python -m compileall -q kvsim policies traces
	touch $@

.venv/.bench: .venv/.built
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[bench]"
	touch $@

# It needs an environment of its own. Without --only-binary, pip would run a stub that asks another index.
.venv/aisimulate: | .venv/.built
	$(PYTHON) -m venv $@ && $@/bin/python -m pip install --quiet --disable-pip-version-check --only-binary :all: $(AISIMULATE) \
		|| { rm -rf $@; exit 1; }

data: setup
	$(BIN)/kvsim data --study

repro: setup
	$(BIN)/kvsim repro

$(EXPERIMENTS): setup
	$(BIN)/kvsim repro $@

test: setup
	$(BIN)/pytest

setup-vllm: $(if $(filter .venv-vllm,$(VLLM_ENV)),.venv-vllm/.installed)

.venv-vllm/.installed: $(addprefix $(VLLM_RECIPE)/,install install-programs requirements.txt pyproject.toml)
	PYTHON=$(PYTHON) $(VLLM_RECIPE)/install .venv-vllm
	touch $@

# PYTHONPATH gives vLLM the stand-in for a GPU, and the kvsim that is built in .venv.
test-vllm: setup setup-vllm
	PYTHONPATH=$(abspath $(VLLM_RECIPE)) $(VLLM_ENV)/bin/python -m pytest $(VLLM_TESTS)

# Writes results/real-vllm.md.
real-vllm: setup setup-vllm
	PYTHONPATH=$(abspath $(VLLM_RECIPE)):tests/vllm:tests $(VLLM_ENV)/bin/python scripts/real_vllm.py

# mypy cannot follow the mapping of policies/ and traces/ into the package, so it checks a staged copy.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	PATH="$(BIN):$$PATH" cython-lint $(CYTHON)
	rm -rf build/typed && mkdir -p build/typed && cp -R kvsim build/typed && cp -R policies build/typed/kvsim
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache kvsim

# Writes the signatures that editors show. Run it after adding or changing an option.
stub: setup
	$(BIN)/python scripts/write_stub.py

# Runs the examples in the README and the manual, and writes their output into the pages.
docs: setup
	$(BIN)/python scripts/manual.py

bench: .venv/.bench setup-vllm $(if $(KVSIM_AISIMULATE),,.venv/aisimulate)
	KVSIM_VLLM_ENV=$(abspath $(VLLM_ENV)) $(BIN)/pytest bench --exitfirst --benchmark-columns=min,median,rounds

# These take MEASURED=FOLDER, the measurements that docs/hardware.md lists.
fit-step-time: setup
	$(BIN)/python scripts/fit_step_time.py --write $(MEASURED)
	$(BIN)/python scripts/fit_step_time.py --write --calibrate $(MEASURED)

fit-reserve: setup
	$(BIN)/python scripts/fit_reserve.py --write $(MEASURED)

fit-acceptance: setup
	$(BIN)/python scripts/fit_acceptance.py --write $(MEASURED)

clusters: setup
	$(BIN)/python scripts/real_clusters.py --write $(MEASURED)

agents: setup
	$(BIN)/python scripts/real_agents.py --write $(MEASURED)

chat: setup
	$(BIN)/python scripts/real_chat.py --write $(MEASURED)

clean:
	rm -rf .venv .venv-vllm build *.egg-info
	find kvsim -name '*.so' -delete
