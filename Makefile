# Each target makes the virtual environment that it needs. ARGS goes to the demo, pytest, the benchmark or the engine:
#   make demo ARGS=--keep      make test ARGS=tests/unit
PYTHON ?= python3
IMAGE_PYTHON ?= python3.13
DEV := .venv
DEMO := .venv-demo
INSTALL_INTO_DEV := $(DEV)/bin/python -m pip install --no-compile
# For `make image` and `make release`. EXTRAS=ebs adds boto3 to the image.
ENGINE ?= docker
EXTRAS ?=
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' provisioner/__init__.py)
IMAGE ?= csi-provisioner:$(VERSION)$(if $(EXTRAS),-$(EXTRAS))
EBS_IMAGE ?= $(IMAGE)-ebs
# Two processes have a control plane each, and spend much of their time waiting. The third takes the other tests.
IN_PARALLEL := --numprocesses=3 --dist=loadgroup

# The tests start Python hundreds of times. It compiles what they import once, which is far less than pip would compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-oldest test-image-python test-oldest-kubernetes lint mutants bench image release e2e
.PHONY: constraints clean
.DELETE_ON_ERROR:

demo: $(DEMO)/installed $(if $(findstring ebs,$(ARGS)),$(DEMO)/installed-moto)
	@$(DEMO)/bin/csi-provisioner demo $(ARGS)

test: lint pytest

pytest: $(DEV)/installed
	$(DEV)/bin/pytest $(IN_PARALLEL) $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# The tests again, on the lower bounds of pyproject.toml. The stub generator needs a newer gRPC than those.
test-oldest: .venv-oldest/bin/pip
	sed -n '/^dependencies/,$$p' pyproject.toml | sed 's/\[[a-z0-9]*\]//g' | grep -o '[A-Za-z0-9-]*>=[0-9.]*' \
	  | sed 's/>=/==/' > .venv-oldest/pins
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/pins --editable '.[test]'
	.venv-oldest/bin/pytest $(IN_PARALLEL) --ignore tests/unit/csi/test_stubs.py $(ARGS)

# The tests again, on the Python of the image. Name that interpreter with IMAGE_PYTHON, if it is not on the PATH.
test-image-python:
	$(MAKE) test PYTHON=$(IMAGE_PYTHON) DEV=.venv-image-python

# The tests that use a control plane, on the oldest Kubernetes that is supported.
test-oldest-kubernetes: $(DEV)/installed
	KUBE_VERSION=1.31 $(DEV)/bin/pytest tests/cluster $(ARGS)

# ARGS names a module or a package.
mutants: $(DEV)/installed-mutmut
	$(DEV)/bin/python -m hack.mutants $(ARGS)

# The import compiles the sidecar and its libraries, so that the first start that is timed does not.
bench: $(DEV)/installed
	@$(DEV)/bin/python -c 'import provisioner.cli.main, provisioner.cli.sidecar.start, provisioner.sidecar.run'
	$(DEV)/bin/python -m hack.bench $(ARGS)

image:
	$(ENGINE) build --file deploy/Containerfile --tag '$(IMAGE)' --build-arg EXTRAS='$(EXTRAS)' \
	  --build-arg VERSION=$(VERSION) --build-arg REVISION="$$(git rev-parse HEAD 2>/dev/null)" $(ARGS) .

# It publishes nothing, and builds no image.
release: $(DEV)/wheels/fetched
	$(DEV)/bin/python -m hack.release '$(IMAGE)' '$(EBS_IMAGE)'
	$(DEV)/bin/pytest tests/release $(ARGS)
	@echo "The release is in dist/."

# Three real kubelets in namespaces of their own. It needs root: see docs/CONTRIBUTING.md.
e2e: $(DEV)/installed
	$(DEV)/bin/python -m hack.e2e build
	$(DEV)/bin/python -m hack.e2e test $(ARGS)

# Moves every pin to the newest release that pyproject.toml allows.
constraints: .venv-constraints/bin/pip
	.venv-constraints/bin/python -m pip install --quiet --editable '.[dev]'
	.venv-constraints/bin/python -m pip freeze --exclude-editable > .venv-constraints/pins
	{ echo '# The versions that the tests and the image use. `make constraints` renews them.'; \
	  cat .venv-constraints/pins; } > constraints.txt
	rm -rf .venv-constraints

clean:
	rm -rf $(DEV) $(DEMO) .venv-oldest .venv-image-python .venv-constraints build dist *.egg-info

$(DEV)/bin/pip $(DEMO)/bin/pip .venv-oldest/bin/pip .venv-constraints/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "This needs Python 3.11 or later, but $(PYTHON) is $$($(PYTHON) -V 2>&1 | grep '^Python' || echo 'not installed')."; \
	  echo "Name another one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv $(@:/bin/pip=)

$(DEV)/installed: pyproject.toml constraints.txt | $(DEV)/bin/pip
	$(INSTALL_INTO_DEV) --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

$(DEV)/installed-mutmut: $(DEV)/installed
	$(DEV)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[mutants]'
	@touch $@

# The tests of a release install from these, so that no test needs the network.
$(DEV)/wheels/fetched: $(DEV)/installed
	rm -rf $(@D)
	$(DEV)/bin/python -m pip download --quiet --constraint constraints.txt --dest $(@D) . setuptools
	@touch $@

$(DEMO)/installed: pyproject.toml | $(DEMO)/bin/pip
	@echo "Installing into $(DEMO), once."
	@$(DEMO)/bin/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(DEMO)/installed-moto: $(DEMO)/installed
	@echo "Installing boto3 and moto into $(DEMO), once."
	@$(DEMO)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[demo]'
	@touch $@
