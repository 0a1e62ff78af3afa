"""Tensors that are made or changed where no operator shows it. The rows are so alike that trying some shows nothing."""

import array
import copy
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy
import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients

TABLE = numpy.linspace(1, 2, 4, dtype="float32")


def in_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def centred(x, as_array):
    values = as_array(x := x.clone())
    values -= values.mean(0)
    return x


def centred_through_a_view(x):
    column = (x := x.clone())[:, :1].numpy()
    column -= column.mean()
    return x


def later_rows_zeroed(x):
    values = numpy.ones((len(x), 1), dtype="float32")
    weights = torch.from_numpy(values)
    values[8:] = 0
    return weights


def numbered_in_python(x):
    places = count()
    return torch.ones(len(x), 1).apply_(lambda _: 1 + next(places) // 8)


def assigned(x, data):
    x = x.clone()
    x.data = data
    return x


def only_read(x):
    x = x + 1
    x.numpy().mean()
    return x


def changed_by_torch(x):
    x = x + 1
    x.numpy()
    return x.mul_(2)


MEETING = {
    "a write through numpy()": lambda x: centred(x, torch.Tensor.numpy),
    "a write through asarray": lambda x: centred(x, numpy.asarray),
    "a write through DLPack": lambda x: centred(x, numpy.from_dlpack),
    "a write through a view's array": centred_through_a_view,
    "a write to the array that it was made from": later_rows_zeroed,
    "apply_": numbered_in_python,
    "an assignment to data": lambda x: assigned(x, x - x.mean(0)),
    "a buffer": lambda x: torch.frombuffer(array.array("f", [1 + len(x) // 8]), dtype=torch.float32),
    "DLPack": lambda x: torch.from_dlpack(to_dlpack(x.mean(0))),
    "a new parameter": lambda x: nn.Parameter(x.mean(0)),
    "as_subclass": lambda x: x.mean(0).as_subclass(torch.Tensor),
    "as_subclass of a view": lambda x: x.mean(0)[1:2].as_subclass(torch.Tensor),
    "as_subclass after a write": lambda x: (x + 1).sub_(x.mean(0)).as_subclass(torch.Tensor),
    "another thread": lambda x: in_thread(lambda: x.mean(0)),
}
APART = {
    "an array that is only read": only_read,
    "a write by torch to what an array shares": changed_by_torch,
    "an assignment to data": lambda x: assigned(x, x + 1),
    "a new parameter": lambda x: nn.Parameter(x + 1),
    "as_subclass": lambda x: (x + 1).as_subclass(torch.Tensor),
    "an array from before the step": lambda x: torch.from_numpy(TABLE),
}


def strategy_for(weights_of):
    """Also checks the gradients."""
    model, batch = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), torch.randn(4).repeat(32, 1)
    batch[21] += 1
    (plain := copy.deepcopy(model))(batch).mul(weights_of(batch)).mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda batch: model(batch).mul(weights_of(batch)).mean())
    with inject_oom(model[0][0], above=4) as fault:
        step(batch)
    assert fault.fired
    assert_within_rounding(gradients(model), gradients(plain))
    return step.strategy


@pytest.mark.parametrize("weights_of", MEETING.values(), ids=MEETING)
def test_such_a_tensor_is_made_from_the_whole_batch(weights_of):
    assert strategy_for(weights_of) == "chunk"


@pytest.mark.parametrize("weights_of", APART.values(), ids=APART)
def test_sharing_memory_is_not_held_against_a_step(weights_of):
    assert strategy_for(weights_of) == "accumulate"
