"""Trainers that change weights, or keep tensors of their own, inside a step."""

import pytest
import torch
import transformers

from autobatch.testing import inject_oom
from autobatch.transformers import attach
from tests.checks import assert_identical, assert_within_rounding, logged, weights
from tests.trainers.runs import WORDS, causal

pytestmark = pytest.mark.xdist_group("trainers")
OPTIONS = {"max_steps": 3, "per_device_train_batch_size": 4}


class Adversarial(transformers.Trainer):
    """Adds the gradient at embeddings that are moved along their own."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, dict(inputs), num_items_in_batch)
        embeddings = model.get_input_embeddings().weight
        change = 0.1 * embeddings.grad / embeddings.grad.norm()
        embeddings.data.add_(change)
        super().training_step(model, dict(inputs), num_items_in_batch)
        embeddings.data.sub_(change)
        return loss


class Centred(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.centre = torch.zeros(WORDS)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        self.centre.lerp_(output.logits.detach().mean((0, 1)), 0.5)
        return output.loss + (output.logits - self.centre).square().mean()


class TwoModes(torch.optim.SGD):
    """As a schedule-free optimizer does, it evaluates at other weights than it trains at."""

    def train(self):
        self._switch(is_evaluating=False, factor=2)

    def eval(self):
        self._switch(is_evaluating=True, factor=0.5)

    @torch.no_grad()
    def _switch(self, is_evaluating, factor):
        for group in self.param_groups:
            if group.get("is_evaluating", False) != is_evaluating:
                group["is_evaluating"] = is_evaluating
                for weight in group["params"]:
                    weight.mul_(factor)


def with_two_modes():
    options = {"optimizer_cls_and_kwargs": (TwoModes, {"lr": 0.1})}
    return causal(trainer_options=options, eval_strategy="steps", eval_steps=1, **OPTIONS)


def trained(make, before=lambda trainer: None):
    transformers.set_seed(0)
    trainer = make()
    before(trainer)
    trainer.train()
    return weights(trainer.model)


@pytest.mark.parametrize("passes_before", [1, 2])
@pytest.mark.parametrize("make", [lambda: causal(Adversarial, **OPTIONS), with_two_modes], ids=["adversarial", "modes"])
def test_a_retry_does_not_move_the_weights_again(make, passes_before):
    expected = trained(make)
    transformers.set_seed(0)
    trainer = make()
    attach(trainer)
    with inject_oom(trainer.model.lm_head, phase="backward", after=passes_before) as fault, logged() as log:
        trainer.train()
    assert (fault.fired, [line for line in log if "no copy" in line]) == (1, [])
    assert_within_rounding(weights(trainer.model), expected)


def test_the_search_puts_back_a_trainers_own_tensors():
    def make():
        return causal(Centred, **OPTIONS)

    assert_identical(trained(make, lambda trainer: attach(trainer, find_batch_size=True)), trained(make))


class OnlyTheHead(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**self._prepare_inputs(inputs)).loss
        loss.backward(torch.tensor(3.0), inputs=[model.lm_head.weight])
        return loss.detach()


def test_the_arguments_of_backward_hold_for_each_micro_batch():
    def make():
        return causal(OnlyTheHead, **OPTIONS)

    handles = []
    assert_within_rounding(trained(make, lambda each: handles.append(attach(each, micro_batch_size=2))), trained(make))
    assert handles[0].stats.split_steps == 3
