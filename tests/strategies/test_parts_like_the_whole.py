"""What code can ask of an input beside its values: its class, its attributes, and whether it is another input."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import autobatch
from autobatch.data.padding import trimmed
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, seed_everything


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.other = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, memory):
        return x + (self.own if memory is x else self.other)(memory).tanh()


def compare(model, loss, batch, failing, **fault):
    """Returns the guarded step's strategy, its gradients and the undisturbed ones."""
    plain = copy.deepcopy(model)
    seed_everything(1)
    loss(plain, batch).backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: loss(model, batch))
    seed_everything(1)
    with inject_oom(failing, **fault) as injected:
        step(batch)
    assert injected.fired
    return step.strategy, gradients(model), gradients(plain)


@pytest.mark.parametrize("has_graph", [False, True])
@pytest.mark.parametrize("is_same", [False, True])
def test_a_tensor_given_twice_in_a_batch_that_is_split(is_same, has_graph):
    model, x = Block(), torch.randn(16, 4, requires_grad=has_graph)
    batch = x, x if is_same else x.detach().clone()
    strategy, *both = compare(model, lambda model, batch: model(*batch).square().mean(), batch, model, above=4)
    assert strategy == "accumulate"
    assert_within_rounding(*both)


def test_a_tensor_given_twice_in_a_module_that_is_chunked():
    model = Block()
    strategy, *both = compare(model, lambda model, x: model(x, x).std(), torch.randn(16, 4), model.own, above=4)
    assert strategy == "chunk"
    assert_within_rounding(*both)


@pytest.mark.parametrize("failures", [1, 2])
def test_attention_is_checkpointed_inside_transformer_layers(failures):
    """That is after the second failure. `nn.MultiheadAttention` tests whether `key is query`."""
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)))
    unsplittable = SimpleNamespace(x=torch.randn(6, 5, 8))
    strategy, *both = compare(
        model,
        lambda model, batch: model(batch.x).pow(3).mean(),
        unsplittable,
        model[0],
        phase="backward",
        times=failures,
    )
    assert strategy == "checkpoint"
    assert_identical(*both)


def test_a_tensor_given_twice_in_blocks_that_are_checkpointed_by_hand_and_offloaded():
    def loss(model):
        x = torch.ones(3, 4)
        for block in model:
            x = block(x, x)
        return x.square().mean()

    model = nn.ModuleList(Block() for _ in range(3))
    loss(plain := copy.deepcopy(model)).backward()
    with autobatch.checkpoint_activations(model), autobatch.offload_activations():
        loss(model).backward()
    assert_identical(gradients(model), gradients(plain))


def test_a_tensor_given_twice_in_a_further_argument():
    model, x = Block(), torch.randn(16, 4)
    (plain := copy.deepcopy(model))(x, x).square().mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda x, memory: model(x, memory).square().mean())
    with inject_oom(model, above=4) as fault:
        step(x, x)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_tensor_given_twice_in_each_item_of_a_list():
    def loss(model, items):
        x, memory = (torch.stack(each) for each in zip(*items, strict=True))
        return model(x, x if items[0][0] is items[0][1] else memory).square().mean()

    model = Block()
    _, *both = compare(model, loss, [(x, x) for x in torch.randn(20, 4)], model, above=5)
    assert_within_rounding(*both)


def test_a_tensor_given_twice_in_a_batch_that_loses_its_padding():
    ids = (torch.arange(24) < torch.tensor([[3], [5]])).long()
    shorter = trimmed({"input_ids": ids, "labels": ids, "attention_mask": ids.clone()}, 5)
    assert shorter["labels"].shape == (2, 8)
    assert shorter["labels"] is shorter["input_ids"] is not shorter["attention_mask"]


@pytest.mark.parametrize("reduce", [torch.mean, torch.std])
def test_transforms_inside_the_model_tell_an_image_from_a_mask(reduce):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.normalize, self.conv = v2.Normalize([0.5] * 3, [0.2] * 3), nn.Conv2d(3, 3, 1)

        def forward(self, mask, image):
            mask, image = self.normalize(mask, image)
            return (self.conv(image) - mask).square()

    model, batch = Segmenter(), (tv_tensors.Mask(torch.rand(16, 3, 4, 4)), tv_tensors.Image(torch.rand(16, 3, 4, 4)))
    strategy, *both = compare(model, lambda model, batch: reduce(model(*batch)), batch, model.conv)
    assert strategy != "inexact"
    assert_within_rounding(*both)


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward((x if isinstance(x, torch.Tensor) else torch.stack(x)) * getattr(x, "scale", 1))


class Items(list):
    def __init__(self, items, scale):
        super().__init__(items)
        self.scale = scale

    def __setitem__(self, *_):
        raise TypeError("read-only")


class Fields(tuple):
    def __new__(cls, items, scale):
        made = super().__new__(cls, items)
        made.scale = scale
        return made


def tagged(tensor, scale):
    tensor.scale = scale
    return tensor


@pytest.mark.parametrize(
    ("make", "reduce", "expected"),
    [
        (tagged, torch.mean, "accumulate"),
        (lambda x, scale: tagged(x.requires_grad_().add(1), scale), torch.mean, "accumulate"),
        (tagged, torch.std, "chunk"),
        (Items, torch.mean, "accumulate"),
        (Fields, torch.mean, "accumulate"),
    ],
)
def test_attributes_reach_every_part(make, reduce, expected):
    model, batch = Scaled(nn.Linear(4, 4), nn.Tanh()), make(torch.randn(20, 4), 3.0)
    strategy, *both = compare(model, lambda model, batch: reduce(model(batch)), batch, model[0], above=5)
    assert strategy == expected
    assert_within_rounding(*both)


@pytest.mark.parametrize("change", ["features", "weights", "more edges", "fewer edges"])
def test_a_batch_of_graphs_that_was_changed_after_it_was_collated(change):
    from torch_geometric import data, transforms
    from torch_geometric import nn as geometric

    def loss(model, batch):
        nodes = model[0](batch.x, batch.edge_index, batch.edge_weight).tanh()
        return model[1](geometric.global_add_pool(nodes, batch.batch)).square().mean()

    batch = data.Batch.from_data_list([data.Data(torch.randn(n, 3), torch.randint(n, (2, n))) for n in range(3, 11)])
    if change == "features":
        batch.x = batch.x * 2
    elif change == "weights":
        batch.edge_weight = torch.rand(batch.num_edges)
    elif change == "more edges":
        batch = transforms.AddSelfLoops()(batch)
    else:
        batch.edge_index = batch.edge_index[:, ::2]
    model = nn.ModuleList([geometric.GraphConv(3, 8), nn.Linear(8, 1)])
    strategy, *both = compare(model, loss, batch, model[1])
    assert (strategy == "accumulate") == (change == "features")
    assert_within_rounding(*both)


def test_a_batch_of_graphs_is_checked_once_in_each_step():
    from torch_geometric import data
    from torch_geometric import nn as geometric

    def loss(model, batch):
        nodes = model[0](batch.x, batch.edge_index, batch.edge_weight).tanh()
        return model[1](geometric.global_add_pool(nodes, batch.batch)).square().mean()

    batch = data.Batch.from_data_list([data.Data(torch.randn(n, 3), torch.randint(n, (2, n))) for n in range(3, 11)])
    model = nn.ModuleList([geometric.GraphConv(3, 8), nn.Linear(8, 1)])
    plain = copy.deepcopy(model)
    step = autobatch.train_step(model, exact=True, micro_batch_size=4)(lambda batch: loss(model, batch))
    step(batch)
    with mock.patch.object(type(batch), "from_data_list", wraps=data.Batch.from_data_list) as collate:
        step(batch)
    assert [len(call.args[0]) for call in collate.call_args_list] == [8, 4, 4]

    batch.edge_weight = torch.rand(batch.num_edges)
    model.zero_grad()
    step(batch)
    loss(plain, batch).backward()
    assert step.strategy != "accumulate"
    assert_within_rounding(gradients(model), gradients(plain))
