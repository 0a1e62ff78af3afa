"""A fault inside the analysis costs speed, and not the run."""

from unittest import mock

import pytest
import torch
from torch import nn

import autobatch
from autobatch.strategies.analysis import judge
from autobatch.testing import inject_oom
from tests.checks import assert_identical, logged, weights
from tests.distributed.wrapping import Unit
from tests.guard.twins import Twins

pytestmark = pytest.mark.breaks_analysis


def twins_of(**options):
    return Twins(nn.Sequential(Unit(4), Unit(4)), lambda model, batch: model(batch[0]).std(), **options)


@pytest.mark.parametrize("part", ["_read", "find_chunkable"])
def test_the_step_is_checkpointed_and_the_error_is_logged_once(part):
    twins = twins_of()
    with mock.patch.object(judge, part, side_effect=KeyError("a fault")) as broken, logged() as log:
        for batch in torch.randn(3, 1, 16, 4):
            with inject_oom(twins.model[1].up) as fault:
                twins.step(tuple(batch))
            twins.plain_step(tuple(batch))
            assert (fault.fired, twins.step.strategy) == (1, "checkpoint")
    assert broken.call_count == sum("KeyError: 'a fault'" in line for line in log) == 1
    assert_identical(weights(twins.model), weights(twins.plain))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (autobatch.UnsupportedError("a name is missing"), {}),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), {}),
        (KeyError("a fault"), {"split": lambda batch, rows: [(each,) for each in batch[0].split(rows)]}),
    ],
    ids=["autobatch's own", "a lost device", "with the user's split"],
)
def test_what_is_raised_all_the_same(error, options):
    twins = twins_of(**options)
    with (
        mock.patch.object(judge, "_read", side_effect=error),
        inject_oom(twins.model[1].up),
        pytest.raises(type(error), match=error.args[0]),
    ):
        twins.step((torch.randn(16, 4),))
    assert_identical(weights(twins.model), weights(twins.plain))


def test_if_nothing_fits_the_error_speaks_of_no_micro_batch():
    twins = twins_of()
    with (
        mock.patch.object(judge, "_read", side_effect=KeyError("a fault")),
        inject_oom(twins.model[1].up, above=0),
        pytest.raises(autobatch.NothingFitsError, match="does not fit whole, and no way to split it was found"),
    ):
        twins.step((torch.randn(16, 4),))
