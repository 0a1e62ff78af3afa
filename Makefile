PYTHON ?= python3

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py

test: .venv-test/installed
	.venv-test/bin/python -m pytest -q -n 2 --dist loadgroup $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/python -m pip install -q -e ".[lint]"
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

# Each environment is named after the extra that it holds.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q -e ".[$*]"
	touch $@
