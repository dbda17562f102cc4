# Each target installs what it needs into .venv first.
PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
INSTALL = $(RUN) -m pip install --quiet --disable-pip-version-check

PLATFORMS ?= $(HOME)/.cache/tensorweld-platforms

.PHONY: demo test slow platforms models gpu lint bench clean

demo: $(VENV)/demo.installed
	$(RUN) examples/demo.py

test: $(VENV)/test.installed
	$(RUN) -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

slow: $(VENV)/ci.installed
	$(RUN) -m pytest --numprocesses 2 -m "slow and not models and not gpu" $(ARGS)

# Arm under qemu, and Windows under wine. ARGS=quick runs a few tests only.
platforms: $(VENV)/test.installed
	cmp --silent tests/platforms/install.sh $(PLATFORMS)/installed \
		|| PIP="$(abspath $(RUN)) -m pip" bash tests/platforms/install.sh $(PLATFORMS)
	PYTHON=$(RUN) bash tests/platforms/run.sh $(PLATFORMS) $(ARGS)

# Downloads and exports real models: a few GB.
models: $(VENV)/models.installed
	$(RUN) -m pytest -m models $(ARGS)

# Needs an NVIDIA GPU.
gpu: $(VENV)/test.installed
	$(RUN) -m pytest -m gpu $(ARGS)
	$(RUN) -m benchmarks.gpu

lint: $(VENV)/ci.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# openvino brings a telemetry package with it, and works without.
bench: $(VENV)/bench.installed
	$(RUN) -m pip uninstall --quiet --yes openvino-telemetry
	$(RUN) -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist

$(VENV)/package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/%.installed: requirements/%.txt $(VENV)/package
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/test.installed: $(VENV)/torch.installed
$(VENV)/ci.installed $(VENV)/models.installed: $(VENV)/test.installed
$(VENV)/bench.installed: $(VENV)/models.installed
# llama.cpp is built for this processor, which takes some minutes. A kept wheel may be another's.
$(VENV)/bench.installed: export CMAKE_ARGS = -DLLAVA_BUILD=OFF -DGGML_NATIVE=ON
$(VENV)/bench.installed: export PIP_NO_CACHE_DIR = 1
