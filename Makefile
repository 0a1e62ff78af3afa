PYTHON ?= python3
RANKS ?= 2

TORCHRUN = -m torch.distributed.run --standalone --nproc-per-node $(RANKS)
DRY_GPU = tests/rigs/with-dry-gpu
BENCH = .venv-bench/bin/python

.PHONY: demo test test-all lint bench sweep gpu-check

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py

test: .venv-test/installed
	.venv-test/bin/python -m pytest -q -n 2 --dist loadgroup -m "not slow" $(ARGS)

test-all: .venv-test/installed
	.venv-test/bin/python -m pytest -q -n 2 --dist loadgroup $(ARGS)

lint: .venv-test/installed
	.venv-test/bin/python -m pip install -q -e ".[lint]"
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

bench: .venv-bench/installed
	tests/rigs/with-referee $(BENCH) -m benchmarks.finders cpu
	$(DRY_GPU) $(BENCH) -m benchmarks.finders gpu
	tests/rigs/with-referee $(BENCH) -m benchmarks.accuracy cpu
	$(DRY_GPU) $(BENCH) -m benchmarks.accuracy gpu
	$(DRY_GPU) $(BENCH) -m benchmarks.compiled
	$(BENCH) -m benchmarks.guard
	$(BENCH) $(TORCHRUN) -m benchmarks.guard
	tests/rigs/with-referee $(BENCH) -m benchmarks.strategies
	tests/rigs/with-referee $(BENCH) -m benchmarks.splitting
	tests/rigs/with-referee $(BENCH) -m benchmarks.lengths
	tests/rigs/with-referee $(BENCH) -m benchmarks.trainer
	DRY_GPU_MIB=40960 $(DRY_GPU) $(BENCH) -m benchmarks.estimate
	$(BENCH) -m benchmarks.estimate commands
	$(BENCH) -m benchmarks.scaling
	$(BENCH) -m benchmarks.searches
	$(BENCH) $(TORCHRUN) -m benchmarks.searches
	$(BENCH) -m benchmarks.traffic

sweep: .venv-bench/installed
	tests/rigs/with-referee $(BENCH) $(TORCHRUN) -m benchmarks.sweep $(ARGS)

gpu-check: .venv-bench/installed
	$(BENCH) -m benchmarks.gpu_check

# Each environment is named after the extra that it holds.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q -e ".[$*]"
	touch $@
