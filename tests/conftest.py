"""Tests marked `referee`, `cuda` or `ranks` run in worker processes, so their arguments must be picklable."""

import gc
import inspect
import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.rigs.pool import Pool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
_TIMEOUT_SECONDS = 200
_pools = {}


@pytest.fixture(autouse=True)
def _seeded_with_quick_collections():
    torch.manual_seed(0)
    gc.freeze()  # recovery collects garbage, which would otherwise walk all of torch each time
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _no_analysis_fails(request, caplog):
    """The guard survives such a failure, which would hide it from a test that only compares results."""
    yield
    if not request.node.get_closest_marker("breaks_analysis"):
        assert not [each for each in caplog.get_records("call") if "analysis of this step failed" in str(each.msg)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports set variables that workers would inherit. MONAI's, for one, makes cuBLAS's workspaces larger."""
    with mock.patch.dict(os.environ):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):  # tests on a real card must not share it
            item.add_marker(pytest.mark.xdist_group("cuda"))
        elif (ranks := item.get_closest_marker("ranks")) and ranks.args[0] > 2:  # start so many workers only once
            item.add_marker(pytest.mark.xdist_group(f"{ranks.args[0]} ranks"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    ranks, cuda, referee = map(pyfuncitem.get_closest_marker, ("ranks", "cuda", "referee"))
    if not (ranks or cuda or referee):
        return None
    key = ("cuda" if cuda else "referee", ranks.args[0] if ranks else 0)
    if pyfuncitem.get_closest_marker("fresh_workers") and key in _pools:
        _pools.pop(key).close()
    pool = _pools.pop(key, None) or Pool(*key)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    try:
        pool.run(pyfuncitem.function, arguments, _TIMEOUT_SECONDS)
        if not pyfuncitem.get_closest_marker("spoils_workers"):
            _pools[key] = pool
    finally:
        if key not in _pools:
            pool.close()
    return True


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()
