# Each target does its own set-up. The README lists the variables.
N ?= 64
SCENE ?= reference
OUT ?= data/$(basename $(notdir $(SCENE)))$(if $(filter test,$(SPLIT)),-test)
RENDERER ?= blender
SEED ?= 0
SPLIT ?= train
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(PYTHON_VERSION) || uv python find $(PYTHON_VERSION) 2>/dev/null),python3)
MINUTES ?= 4
TEST_IMAGES ?= 48

# The environment of environment.yml if it is active, and otherwise .venv.
ifneq ($(if $(CONDA_PREFIX),$(wildcard $(CONDA_PREFIX)/bin/activepose)),)
ENV := $(CONDA_PREFIX)
SYSTEM :=
else
ENV := .venv
SYSTEM := libegl1 libegl-dev libgl1 libgl-dev libgl1-mesa-dri \
	libxi6 libxrender1 libxxf86vm1 libxfixes3 libsm6 libxkbcommon0
endif
BIN := $(ENV)/bin

shell_quote = '$(subst ','\'',$(1))'

# Installs missing Debian packages when run as root, and otherwise prints the command that does.
define system_packages
@missing=$$(command -v dpkg-query >/dev/null && for package in $(1); do \
	dpkg-query -W -f '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || printf '%s ' $$package; done); \
if [ -z "$$missing" ]; then :; \
elif [ "$$(id -u)" = 0 ]; then apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $$missing; \
else echo "If a library or program is missing below, run: sudo apt-get install $$missing" >&2; fi
endef

.PHONY: dataset demo test test-fast lint install

dataset: $(ENV)/.installed-base
	$(call system_packages,$(SYSTEM))
	$(BIN)/activepose $(if $(filter 1,$(SLURM)),submit $(if $(SBATCH),--sbatch $(call shell_quote,$(SBATCH))) -- )generate \
		$(call shell_quote,$(SCENE)) -n $(N) -o $(call shell_quote,$(OUT)) --renderer $(RENDERER) --seed $(SEED) --split $(SPLIT) \
		$(if $(ADDRESS),--address $(call shell_quote,$(ADDRESS))) $(OPTIONS)

# Every run has its own directory. A rejected pose is a result too, so capture's status 3 does not end the demo.
demo: RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: install
	$(call system_packages,$(SYSTEM))
	mkdir -p $(RUN) && cp examples/demo.yaml $(RUN)/cell.yaml
	$(BIN)/activepose teach $(RUN)/cell.yaml --robot simulated 2>$(RUN)/teach.log || { cat $(RUN)/teach.log; exit 1; }
	$(BIN)/activepose preview $(RUN)/cell.yaml -o $(RUN)/sheet.png
	$(BIN)/activepose learn $(RUN)/cell.yaml --minutes $(MINUTES) -o $(RUN)/model
	$(BIN)/activepose capture $(RUN)/cell.yaml -n 5 --model $(RUN)/model -o $(RUN)/captures || [ $$? = 3 ]
	$(BIN)/activepose generate $(RUN)/cell.yaml -n $(TEST_IMAGES) --split test --renderer $(RENDERER) -o $(RUN)/test
	$(BIN)/activepose evaluate $(RUN)/model $(RUN)/test --tolerance 1mm -o $(RUN)/report
	$(BIN)/activepose estimate $(RUN)/model $(RUN)/captures --overlay $(RUN)/poses.jpg
	@echo The report is $(call shell_quote,$(abspath $(RUN))/report/report.html)
	@echo The poses are drawn in $(call shell_quote,$(abspath $(RUN))/poses.jpg)

test: lint
test-fast: PYTEST_OPTIONS := -m 'not slow'
test test-fast: install
	$(call system_packages,$(SYSTEM) chromium iproute2 libusb-1.0-0 strace)
	$(BIN)/pytest -n 2 $(PYTEST_OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(ENV)/.installed-all

$(ENV)/.installed-base: pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(ENV)/.installed-all: pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable '.[train,robot,serve,dev]'
	@touch $@ $(ENV)/.installed-base

# Replaces a .venv that another Python version built.
.venv/bin/python$(PYTHON_VERSION):
	@$(PYTHON) -c 'import ensurepip, sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null || { \
		echo "activepose needs Python $(PYTHON_VERSION) with venv, and '$(PYTHON)' is not that. Run one of these:"; \
		echo "  uv python install $(PYTHON_VERSION)"; \
		echo "  conda env create -f environment.yml && conda activate activepose"; \
		echo "  make PYTHON=/path/to/python$(PYTHON_VERSION)"; exit 2; } >&2
	$(PYTHON) -m venv --clear .venv
