import copy
import gc

import pytest
import torch
from torch import nn

import autobatch
from tests.checks import assert_identical, gradients
from tests.distributed.wrapping import batch_for, build
from tests.rigs import card, referee
from tests.workloads import SMALL, Bottleneck, Images, Workload, language_model


def residual_net(blocks=6, width=16):
    body = [Bottleneck(width) for _ in range(blocks)]
    return nn.Sequential(nn.Conv2d(3, width, 1), *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


BUILDERS = {
    "conv": lambda: Workload(residual_net(), Images(16)),
    "transformer": SMALL["transformer"][0],
    "gpt2": lambda: language_model("gpt2", 64, n_layer=4, n_embd=32, n_head=2, vocab_size=500),
}


@pytest.mark.referee
@pytest.mark.parametrize("name", BUILDERS)
def test_checkpointing_saves_memory_changes_no_value_and_can_be_taken_back(name):
    work = BUILDERS[name]()
    batch, start = next(iter(work.loader(32))), copy.deepcopy(work.model.state_dict())

    def step():
        work.model.load_state_dict(start)
        work.model.zero_grad()
        torch.manual_seed(0)
        gc.collect()
        held = referee.live()
        peak = referee.peak_of(lambda: work.loss(batch).backward()) - held
        return peak, (gradients(work.model), copy.deepcopy(work.model.state_dict()))

    peak, expected = step()
    with autobatch.checkpoint_activations(work.model):
        lower, actual = step()
    assert lower < 0.8 * peak
    assert_identical(actual, expected)
    assert step()[0] == peak


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_checkpointing_a_wrapped_model(name):
    results = []
    for is_checkpointed in (False, True):
        model, _, _ = build(name)
        if is_checkpointed:
            autobatch.checkpoint_activations(model)
        model(batch_for(0)).square().mean().backward()
        results.append(gradients(model))
    assert_identical(*results)


def test_a_model_with_no_blocks_is_asked_for_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with pytest.raises(autobatch.InvalidArgumentError, match="Name the modules"):
        autobatch.checkpoint_activations(model)
    autobatch.checkpoint_activations(model, [model]).remove()
    assert "forward" not in vars(model)
    assert autobatch.tune(model, [torch.ones(4, 2)], try_remedies=True).remedies == {}


@pytest.mark.cuda
def test_offloading_moves_activations_but_not_weights():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8))).cuda()
    batch, held, results = torch.randn(4096, 512).cuda(), [], []
    for forward in (model, autobatch.offload_activations()(model)):
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        loss = forward(batch).sum()
        held.append(torch.cuda.memory_allocated() - before)
        loss.backward()
        results.append(gradients(model))
    assert held[1] < 0.1 * held[0]
    if not card.IS_DRY:
        assert_identical(*results)


@pytest.mark.cuda
def test_offloading_gives_backward_the_very_values_that_forward_saved():
    """Copies are real on the dry GPU too, unlike kernels."""
    received = []

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, activation):
            context.save_for_backward(activation)
            return weight.clone()

        @staticmethod
        def backward(context, gradient):
            received.append(context.saved_tensors[0].cpu())
            return gradient, None

    values, weight = torch.randn(256, 256), torch.ones((), device="cuda", requires_grad=True)
    activation = values.cuda()
    with autobatch.offload_activations():
        output = Saving.apply(weight, activation)
    activation.data.copy_(torch.zeros(256, 256))  # so that only the offloaded copy has the values
    output.backward()
    assert_identical(received, [values])


@pytest.mark.cuda
@pytest.mark.parametrize("columns", [slice(None), slice(0, 300), slice(0, None, 2), slice(0, 40)], ids=str)
def test_offloading_keeps_the_strides_on_which_compiled_code_relies(columns):
    whole = torch.randn(512, 512)
    activation, weight = whole.cuda()[:, columns], torch.ones((), device="cuda", requires_grad=True)
    with autobatch.offload_activations():
        output = activation * weight
    saved = output.grad_fn._saved_self
    assert saved.stride() == activation.stride()
    is_thin = saved.shape[1] == 40  # its gaps would take more memory than it does
    assert (saved.data_ptr() == activation.data_ptr()) == is_thin
    if not card.IS_DRY:
        assert_identical(saved.cpu(), whole[:, columns])


@pytest.mark.slow
@pytest.mark.cuda
def test_remedies_are_measured_and_not_left_applied():
    work = Workload(residual_net(12, 64).cuda(), Images(32))
    card.fresh()
    report = autobatch.tune(work.model, work.loader(), memory_limit="512MiB", try_remedies=True, max_batch_size=120)
    assert report.batch_size < 70
    assert (
        min(report.remedies["checkpoint_activations"], report.remedies["offload_activations"]) > 1.3 * report.batch_size
    )
    assert "autobatch.offload_activations" in str(report)
    assert autobatch.find_batch_size(work.model, work.loader(), memory_limit="512MiB") == report.batch_size
