# Each target sets up its own environment under .venv/ on first use.
PYTHON ?= $(shell sh scripts/find_python.sh)
VENV ?= .venv/dev
DEMO := .venv/demo
# Further requirements, such as jax==0.11.2.
PINS ?=
# Dependency groups. cross-compile holds JAX at the newest release that has a CUDA plugin.
GROUPS ?= test columns cross-compile lint
# The CUDA extra, where there is an NVIDIA driver.
PACKAGE := $(if $(wildcard /dev/nvidiactl),.[cuda],.)

.PHONY: demo test lint bench clean

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/next_word.py "The capital of France is" \
		"She poured the tea and opened the"

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile \
		--no-loadscope-reorder $(or $(ARGS),-m "not slow")

lint: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

bench: $(VENV)/installed .venv/peers
	$(VENV)/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv

# $(call environment,FOLDER,REQUIREMENTS). Dependency groups need pip 25.1.
define environment
	$(or $(PYTHON),$(error jaxops needs Python 3.11 or later)) -m venv $(1)
	$(1)/bin/python -m pip install --quiet "pip>=25.1"
	$(1)/bin/python -m pip install --quiet --editable "$(PACKAGE)" $(2)
endef

$(DEMO)/installed: pyproject.toml
	$(call environment,$(DEMO),--group examples)
	touch $@

# The tests read trl's copies of chat templates. They never import it, so PyTorch is left out.
$(VENV)/installed: pyproject.toml
	$(call environment,$(VENV),$(addprefix --group ,$(GROUPS)) $(PINS))
	$(VENV)/bin/python -m pip install --quiet --no-deps trl==1.20.0
	touch $@

# The benchmarks' newer peers, kept apart from the tokenizers 0.23 that the tests compare with.
.venv/peers: | $(VENV)/installed
	$(VENV)/bin/python -m pip install --quiet --target $@ "tokenizers>=1,<2" gigatoken tokie matplotlib
