"""Ways to call a step: with other arguments, through other decorators and steps, and with code that runs later."""

import copy
import logging
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged, weights
from tests.guard.twins import Twins, batch_of, mlp
from tests.workloads import language_model


class Base:
    def __init__(self):
        self.net = mlp()

    @autobatch.infer_step("net")
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


class Wrapped(Base):
    @torch.inference_mode()
    @autobatch.infer_step("net")
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


class Delegating(Base):
    def predict(self, *args, **kwargs):
        return Base.predict(self, *args, **kwargs)


class Patched(Base):
    def predict(self, inputs, temperature=1.0):
        return self.net(inputs) / temperature


Patched.predict = autobatch.infer_step("net")(Patched.predict)


@pytest.mark.parametrize("kind", [Wrapped, Delegating, Patched])
def test_a_method_finds_its_instance_however_it_is_called(kind):
    inputs = batch_of(16)[0]
    for each in (kind(), kind()):
        with inject_oom(each.net[0], above=4) as fault:
            outputs = [each.predict(inputs, 2.0), each.predict(inputs=inputs, temperature=2.0)]
        assert fault.fired
        assert_within_rounding(outputs, [each.net(inputs).detach() / 2] * 2)


def test_an_instance_that_has_only_slots_is_refused():
    @dataclass(slots=True)
    class Slotted:
        net: nn.Module

        @autobatch.infer_step("net")
        def predict(self, inputs):
            return self.net(inputs)

    with pytest.raises(autobatch.InvalidArgumentError, match="Slotted has only slots"):
        Slotted(mlp()).predict(batch_of(4)[0])


@pytest.mark.parametrize("is_method", [False, True])
@pytest.mark.parametrize(("finish", "strategy"), [(torch.tanh, "accumulate"), (lambda x: x - x.mean(0), "chunk")])
def test_a_step_that_calls_another_is_exact_when_both_are_short_of_memory(finish, strategy, is_method):
    class Teacher:
        def __init__(self):
            self.net = mlp()

        def plain(self, inputs):
            return finish(self.net(inputs))

        method = autobatch.infer_step("net")(plain)

    model, teacher, inputs = mlp(), Teacher(), batch_of(24)[0]
    plain, function = copy.deepcopy(model), autobatch.infer_step(teacher.net)(teacher.plain)

    @autobatch.train_step(model)
    def step(batch):
        return F.mse_loss(model(batch), teacher.method(batch) if is_method else function(batch))

    with (
        inject_oom(model[0], above=7) as outer,
        inject_oom(teacher.net[0], above=3) as inner,
        logged(logging.WARNING) as messages,
    ):
        step(inputs)
    F.mse_loss(plain(inputs), teacher.plain(inputs).detach()).backward()
    assert (bool(outer.fired), bool(inner.fired), step.strategy) == (True, True, strategy)
    assert_within_rounding(gradients(model), gradients(plain))
    assert [each for each in messages if not each.startswith("Ran out of memory")] == []


@pytest.mark.parametrize(("reduce", "strategy"), [(torch.mean, "accumulate"), (torch.std, "chunk")])
def test_it_may_split_the_rows_of_a_micro_batch_or_a_chunk_further(reduce, strategy):
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = mlp(), mlp().requires_grad_(False)

        def targets(self, inputs):
            return self.teacher(inputs).tanh()

        def forward(self, inputs, targets):
            return self.student(inputs) - targets(inputs)

    model, inputs = Distilled(), batch_of(24)[0]
    plain, targets = copy.deepcopy(model), autobatch.infer_step(model.teacher)(model.targets)
    step = autobatch.train_step(model)(lambda batch: reduce(model(batch, targets).square()))
    with inject_oom(model.student[0], above=7) as outer, inject_oom(model.teacher[0], above=3) as inner:
        step(inputs)
    reduce(plain(inputs, plain.targets).square()).backward()
    assert (bool(outer.fired), bool(inner.fired)) == (True, True)
    assert (step.strategy, targets.strategy) == (strategy, "accumulate")
    assert_within_rounding(gradients(model.student), gradients(plain.student))


@pytest.mark.parametrize("method", ["__call__", "generate"])
def test_a_hugging_face_model_is_called_with_keywords_alone(method):
    model = language_model("gpt2", 16, n_layer=1, n_embd=16, n_head=2, vocab_size=50).model.eval()
    tokens, function = torch.randint(50, (12, 6)), getattr(model, method)
    inputs = {"use_cache": False, "input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs |= {"max_new_tokens": 2, "pad_token_id": 0} if method == "generate" else {}
    step, expected = autobatch.infer_step(model)(function), torch.no_grad()(function)(**inputs)
    with inject_oom(model.lm_head, above=4) as fault:
        output = step(**inputs)
    assert (bool(fault.fired), step.strategy) == (True, "accumulate")
    torch.testing.assert_close(output, expected)


def test_the_batch_may_be_a_keyword_only_argument_but_must_be_there():
    model, inputs = mlp(), batch_of(8)[0]
    step = autobatch.infer_step(model)(lambda *, rows=inputs, scale=1: model(rows) * scale)
    assert torch.equal(step(rows=inputs[:2], scale=2), model(inputs[:2]) * 2)
    with pytest.raises(autobatch.InvalidArgumentError, match="got none"):
        step(scale=2)


def test_a_batch_that_is_not_the_first_argument_is_warned_of_at_once():
    model, inputs = mlp(), batch_of(8)[0]
    wrong = autobatch.infer_step(model)(lambda net, batch: net(batch))
    right = autobatch.infer_step(model)(lambda batch, net: net(batch))
    with logged() as messages:
        for _ in range(2):
            assert torch.equal(wrong(model, inputs), right(inputs, model))
    assert ["no rows are found in this Sequential" in each for each in messages] == [True]


@pytest.mark.parametrize("is_keyword", [False, True])
def test_a_further_argument_that_the_step_changes_in_place_is_put_back(is_keyword):
    def loss(model, inputs, targets):
        return F.cross_entropy(model(inputs), targets.add_(1).remainder_(3))

    model = mlp()
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda x, targets: loss(model, x, targets))
    batches = [batch_of(8, seed) for seed in range(4)]  # all alive, so that no tensor has an earlier one's id
    with inject_oom(model[0], phase="backward", after=2) as fault, logged(logging.WARNING) as messages:
        for inputs, targets in batches:
            loss(plain, inputs, expected := targets.clone()).backward()
            step(inputs, targets=targets) if is_keyword else step(inputs, targets)
            assert torch.equal(targets, expected)
    assert (fault.fired, [each for each in messages if not each.startswith("Ran out of memory")]) == (1, [])
    assert_within_rounding(gradients(model), gradients(plain))


def test_chunks_of_a_time_first_batch_can_be_viewed_as_the_batch_can():
    class Flattening(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.view(-1, 5)).view(*inputs.shape[:2], -1).cumsum(0)[-1]

    model, inputs = Flattening(5, 3), torch.randn(7, 12, 5)
    step = autobatch.infer_step(model)(lambda batch: model(batch).softmax(0))
    with inject_oom(model) as fault:
        output = step(inputs)
    assert (fault.fired, step.strategy) == (1, "chunk")
    torch.testing.assert_close(output, model(inputs).softmax(0))


def generator(batch):
    yield batch


async def coroutine(batch):
    return batch


async def asynchronous_generator(batch):
    yield batch


@pytest.mark.parametrize("function", [generator, torch.no_grad()(generator), coroutine, asynchronous_generator])
def test_code_that_runs_after_the_call_is_warned_of_and_not_measured(function):
    with logged() as messages:
        autobatch.infer_step(mlp())(function)
    assert ["neither guards it" in each for each in messages] == [True]
    with pytest.raises(autobatch.InvalidArgumentError, match="runs nothing that could be measured"):
        autobatch.find_batch_size(mlp(), DataLoader(batch_of(8)[0]), step=function, mode="eval")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_caller_that_caches_parametrized_weights(phase):
    twins, batch = Twins(mlp(nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)))), batch_of(16)
    with inject_oom(twins.model[2], phase=phase, above=4) as fault, nn.utils.parametrize.cached():
        twins.step(batch)
    twins.plain_step(batch)
    assert (fault.fired > 0, twins.step.strategy) == (True, "accumulate")
    assert_within_rounding(weights(twins.model), weights(twins.plain))
