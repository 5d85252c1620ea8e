# Each command makes an environment of its own, with the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
WORKERS ?= 2
# Modules are compiled on first import. Without the cache, each new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
SOURCES := .python-version pyproject.toml setup.py constraints.txt $(wildcard csrc/*.h csrc/*/*)

.PHONY: demo test test-metaworld lint sanitize benchmarks

demo: .venv-demo/ready
	.venv-demo/bin/maskedrl demo $(ARGS)

# Toy sizes gain more from processes than from threads. Tests of threading set their own count.
test: .venv-test/ready
	OMP_NUM_THREADS=1 .venv-test/bin/pytest --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

test-metaworld: .venv-test/metaworld/ready
	PYTHONPATH=$(<D) .venv-test/bin/python -c 'import metaworld'
	PYTHONPATH=$(<D) .venv-test/bin/pytest tests/envs $(ARGS)

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

sanitize: .venv-test/ready
	scripts/sanitize.sh .venv-test/bin/python $(ARGS)

benchmarks: .venv-test/ready
	.venv-test/bin/pytest benchmarks $(ARGS)

# The demo runs an installed copy, and the tests the checkout itself.
INSTALL_demo := '.[sim]'
INSTALL_test := --editable '.[sim,dev]'
.venv-demo/ready: $(shell find maskedrl -name "*.py")

# Meta-World needs an older MuJoCo, so the two go in a folder that only their tests see.
.venv-test/metaworld/ready: .venv-test/ready
	.venv-test/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(@D) metaworld==3.1.2 mujoco==3.17.0
	touch $@

.venv-%/ready: $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.13.0
	$(@D)/bin/pip install --quiet --no-compile --constraint constraints.txt $(INSTALL_$*)
	touch $@
