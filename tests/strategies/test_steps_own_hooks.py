"""A step that registers a forward hook for one call, to read or steer a layer inside the model."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding
from tests.guard.twins import batch_of, mlp

# What the hook keeps, and how the step then reads that.
USES = {
    "the features": (lambda inputs, output: output, lambda kept: kept),
    "the features in an object": (lambda inputs, output: output, lambda kept: SimpleNamespace(kept=kept)),
    "a loss on the features": (lambda inputs, output: output, lambda kept: [kept[-1].std()]),
    "a loss on the inputs": (lambda inputs, output: inputs[0], lambda kept: [kept[0].std()]),
    "the shape": (lambda inputs, output: output.shape, lambda kept: [torch.tensor(kept, dtype=torch.float)]),
}


@pytest.mark.parametrize("hooked", ["0", "1", "1.2"])
@pytest.mark.parametrize("name", USES)
def test_what_the_hook_keeps_is_the_whole_batchs(name, hooked):
    def function(inputs):
        kept = []
        with model.get_submodule(hooked).register_forward_hook(lambda _, *call: kept.append(keep(*call))):
            spread = model(inputs).std()
        return spread, read(kept)

    def flat(spread, kept):
        return [spread, *getattr(kept, "kept", kept)]

    model, inputs, (keep, read) = nn.Sequential(mlp(), mlp(), mlp()), batch_of(32)[0], USES[name]
    for block in model[:2]:
        block[2] = nn.Linear(16, 5)
    step = autobatch.infer_step(model, exact=True)(function)
    with inject_oom(model[2][0], above=8) as fault:
        output = step(inputs)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    with torch.no_grad():
        assert_within_rounding(flat(*output), flat(*function(inputs)))


def test_a_hook_that_keeps_nothing_costs_no_chunking():
    def function(inputs):
        with model[1].register_forward_hook(lambda _, __, output: output + direction):
            return model(inputs).std()

    model, inputs, direction = mlp(), batch_of(32)[0], torch.randn(16)
    step = autobatch.infer_step(model, exact=True)(function)
    with inject_oom(model[0], above=8) as fault:
        output = step(inputs)
    assert (bool(fault.fired), step.strategy) == (True, "chunk")
    assert_within_rounding([output], [function(inputs).detach()])
