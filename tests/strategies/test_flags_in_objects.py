"""A flag in an object that a module holds may be set once, as `Seq2SeqTrainer` sets one in the generation config."""

from types import SimpleNamespace

import pytest
from torch import nn

from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, weights
from tests.guard.twins import Twins, batch_of, classify, mlp


def set_once(model, batch):
    model.config.is_new = False
    return classify(model, batch)


def set_with_a_default(model, batch):
    model.config.temperature = model.config.temperature or 1.0
    return set_once(model, batch)


def set_after_another_first_call(model, batch):
    scale = 2.0 if model.config.is_new else 1.0
    return scale * set_once(model, batch)


def toggled(model, batch):
    model.config.is_new = not model.config.is_new
    return classify(model, batch)


def toggled_and_read(model, batch):
    return (2.0 if model.config.is_new else 1.0) * toggled(model, batch)


@pytest.mark.parametrize("fitting_rows", [2, 3, 6])
@pytest.mark.parametrize(
    "loss", [set_once, set_with_a_default, set_after_another_first_call, toggled, toggled_and_read]
)
def test_only_a_flag_that_is_set_once_and_changes_nothing_is_accumulated(loss, fitting_rows):
    model = mlp()
    model.config = SimpleNamespace(is_new=True, temperature=None)
    twins = Twins(model, loss, exact=True)
    with inject_oom(model[2], above=fitting_rows) as fault:
        for index in range(3):
            twins.step(batch_of(12, index))
            twins.plain_step(batch_of(12, index))
            assert model.config == twins.plain.config
            if not index:
                assert (twins.step.strategy == "accumulate") == (loss in (set_once, set_with_a_default))
    assert fault.fired
    assert_within_rounding(weights(model), weights(twins.plain))


@pytest.mark.parametrize("fitting_rows", [2, 4, 6])
def test_a_module_that_toggles_one_does_so_once_for_each_batch(fitting_rows):
    class Toggling(nn.Sequential):
        def forward(self, inputs):
            self.config.is_odd = not self.config.is_odd
            return super().forward(inputs)

    model = Toggling(mlp())
    model.config = SimpleNamespace(is_odd=False)
    twins = Twins(model, exact=True)
    with inject_oom(model[0][2], above=fitting_rows) as fault:
        for index in range(3):
            twins.step(batch_of(12, index))
            twins.plain_step(batch_of(12, index))
            assert model.config == twins.plain.config
    assert fault.fired
    assert_within_rounding(weights(model), weights(twins.plain))
