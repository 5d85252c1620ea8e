# Each command makes an environment of its own, with the versions in constraints.txt.
PYTHON ?= python3
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*.h csrc/*/*)

.PHONY: demo test test-metaworld lint sanitize benchmarks

demo: .venv-demo/ready
	.venv-demo/bin/maskedrl demo $(ARGS)

test: .venv-test/ready
	.venv-test/bin/pytest $(ARGS)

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

# Meta-World pins an older MuJoCo, so the two go in a folder that only their tests see.
.venv-test/metaworld/ready: .venv-test/ready
	.venv-test/bin/pip install --quiet --no-deps --upgrade --target $(@D) metaworld==3.1.2 mujoco==3.3.0
	touch $@

.venv-%/ready: $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0
	$(@D)/bin/pip install --quiet --constraint constraints.txt $(INSTALL_$*)
	touch $@
