"""Steps that freeze and unfreeze weights."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, run_out_unless_checkpointed
from tests.strategies.kinds import Block, Net, batch_of, each_token


def flags_of(model):
    return [each.requires_grad for each in model.parameters()]


def frozen_and_put_back(model, batch):
    block = model.blocks[2]
    before = flags_of(block)
    block.requires_grad_(False)
    terms = each_token(model, batch)
    for parameter, flag in zip(block.parameters(), before, strict=True):
        parameter.requires_grad_(flag)
    return terms


def frozen_for_one_of_two_passes(model, batch):
    first = each_token(model, batch)
    model.blocks[1:].requires_grad_(False)
    second = each_token(model, {**batch, "x": batch["x"].flip(1)})
    model.blocks[1:].requires_grad_(True)
    return first + second


def frozen_and_left(model, batch):
    model.blocks[2].requires_grad_(False)
    model.blocks[0].requires_grad_(True)
    return each_token(model, batch)


def unfrozen_once(model, batch):
    if not model.is_warm:
        model.is_warm = True
        model.blocks[0].requires_grad_(True)
    return each_token(model, batch)


def frozen_in_turn(model, batch):
    model.blocks[2].requires_grad_(not flags_of(model.blocks[2])[0])
    return each_token(model, batch)


def unfrozen_for_next_time(model, batch):
    terms = each_token(model, batch)
    model.blocks[0].requires_grad_(True)
    return terms


STEADY = [frozen_and_put_back, frozen_for_one_of_two_passes, frozen_and_left, unfrozen_once]
UNSTEADY = [frozen_in_turn, unfrozen_for_next_time]
LOSSES = {"mean": torch.mean, "root": lambda terms: terms.square().mean().sqrt()}


def first_strategy(terms_of, reduce, shortage, model=None):
    """Train beside a plain twin through a shortage of memory, which is a context manager that gives its fault."""
    model = model or Net()
    model.is_warm = False
    model.blocks[0].requires_grad_(False)
    plain, strategies = copy.deepcopy(model), []
    step = autobatch.train_step(model, exact=True)(lambda batch: reduce(terms_of(model, batch)))
    with shortage(model) as fault:
        for seed in range(3):
            model.zero_grad(), plain.zero_grad()
            step(batch := batch_of(seed, rows=8))
            reduce(terms_of(plain, batch)).backward()
            assert flags_of(model) == flags_of(plain)
            assert_within_rounding(gradients(model), gradients(plain), 2e-5)
            strategies.append(step.strategy)
    assert fault.fired
    return strategies[0]


def two_rows_fit(model):
    return inject_oom(model.head, above=2)


def one_failure(model):
    return inject_oom(model.head)


@pytest.mark.parametrize("terms_of", STEADY)
@pytest.mark.parametrize(("loss", "strategy"), [("mean", "accumulate"), ("root", "chunk")])
def test_the_weights_that_train_are_those_of_a_plain_step(terms_of, loss, strategy):
    assert first_strategy(terms_of, LOSSES[loss], two_rows_fit) == strategy


@pytest.mark.parametrize("terms_of", UNSTEADY)
def test_micro_batches_that_would_train_different_weights_are_not_accumulated(terms_of):
    assert first_strategy(terms_of, torch.mean, two_rows_fit) == "chunk"


class NetThatFreezes(Net):
    def __init__(self, terms_of):
        super().__init__()
        self.is_in_turn = terms_of is frozen_in_turn

    def forward(self, x):
        scores, block = super().forward(x), self.blocks[0]
        block.requires_grad_(not (self.is_in_turn and flags_of(block)[0]))
        return scores


@pytest.mark.parametrize("terms_of", UNSTEADY)
def test_nor_are_chunks_that_would(terms_of):
    assert first_strategy(each_token, LOSSES["root"], one_failure, NetThatFreezes(terms_of)) == "checkpoint"


@pytest.mark.parametrize("terms_of", STEADY + UNSTEADY)
def test_a_recomputed_block_is_as_frozen_as_it_was(terms_of):
    def loss_of(model, batch):
        terms = terms_of(model, batch)
        if model is guarded:
            run_out_unless_checkpointed(model)
        return terms

    guarded = Net(lambda: Block(nn.BatchNorm1d(12)))
    assert first_strategy(loss_of, torch.mean, one_failure, guarded) == "checkpoint"
