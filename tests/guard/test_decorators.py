"""`custom_step`, `infer_step`, methods, and what is refused."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, oom, state_of, weights
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.workloads import SMALL, language_model


def adversarial_step(decorate):
    torch.manual_seed(0)
    models = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    rows, updates = [], ([], [])
    for optimizer, made in zip(optimizers, updates, strict=True):
        optimizer.register_step_post_hook(lambda *_, made=made: made.append(rows[-1]))

    def step(batch):
        rows.append(batch.flatten().tolist())
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return batch * 2

    return decorate(models, *optimizers)(step), models, updates


def test_custom_step_uses_each_sample_once_and_never_repeats_an_update():
    step, models, updates = adversarial_step(autobatch.custom_step)
    batch = torch.arange(8.0)[:, None]
    with inject_oom(models[1], phase="backward", above=2) as fault, logged() as log:
        assert_identical(step(batch), batch * 2)
    assert fault.fired == 2
    assert updates == ([[0, 1, 2, 3, 4, 5, 6, 7]], [[0, 1], [2, 3], [4, 5], [6, 7]])
    assert sum("more updates, each from fewer samples" in line for line in log) == 1


def test_custom_step_equals_plain_steps_on_the_micro_batches():
    step, models, _ = adversarial_step(autobatch.custom_step)
    plain_step, plain, _ = adversarial_step(lambda *_: lambda function: function)
    batch = torch.arange(8.0)[:, None]
    with inject_oom(models[0], phase="backward", above=4) as fault:
        step(batch)
    for micro_batch in batch.split(4):
        plain_step(micro_batch)
    assert fault.fired
    assert_identical(weights(models), weights(plain))
    assert (step.micro_batch_size, step.stats.steps) == (4, 1)


@pytest.mark.parametrize(("evaluations_that_pass", "is_recovered"), [(0, True), (1, False)])
def test_lbfgs_can_be_redone_only_from_its_first_evaluation(evaluations_that_pass, is_recovered):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    @autobatch.custom_step(model, optimizer)
    def step(batch):
        return optimizer.step(lambda: (optimizer.zero_grad(), loss := classify(model, batch), loss.backward())[1])

    with inject_oom(model[0], after=evaluations_that_pass) as fault:
        if is_recovered:
            assert step(batch_of(8)).isfinite()
        else:
            with pytest.raises(autobatch.UpdateInterruptedError):
                step(batch_of(8))
    assert fault.fired
    assert "step" not in vars(optimizer)


def test_a_failure_between_unscale_and_update_resets_the_scalers_stage():
    model, scaler, failures = mlp(), torch.amp.GradScaler("cpu", 128.0), [oom()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain = Twins(copy.deepcopy(model), optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))

    @autobatch.custom_step(model)  # the optimizer is found although it is not named
    def step(batch):
        scaler.scale(classify(model, batch)).backward()
        scaler.unscale_(optimizer)
        if failures:
            raise failures.pop()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(batch := batch_of(8))
    plain.plain_step(batch)
    assert (failures, scaler.get_scale()) == ([], 128)
    assert_within_rounding(weights(model), weights(plain.plain))


@pytest.mark.parametrize("rows", [4, 7])
def test_infer_step_joins_the_outputs_and_keeps_gradients(rows):
    model = nn.GRU(5, 3, batch_first=True)
    batch = torch.randn(rows, 6, 5)
    model(batch)[0].sum().backward()
    before = gradients(model)

    def infer(batch):
        output, hidden = model(batch)
        return {
            "pair": (output, hidden),
            "list": [f"{row.sum():.1f}" for row in batch],
            "array": output.detach().numpy(),
        }

    with inject_oom(model, above=2) as fault, torch.inference_mode():
        joined = autobatch.infer_step(model)(infer)(batch)
    expected = infer(batch)
    assert fault.fired
    assert joined.pop("list") == expected.pop("list")
    torch.testing.assert_close(joined, expected)
    assert_identical(gradients(model), before)


def test_infer_step_keeps_a_hugging_face_output():
    work = language_model("gpt2", 6, n_layer=1, n_embd=16, n_head=2, vocab_size=500)
    model, batch = work.model.eval(), next(iter(work.loader(5)))
    with inject_oom(model, above=2) as fault:
        output = autobatch.infer_step(model)(lambda batch: model(**batch))(batch)
    assert fault.fired
    assert not output.logits.requires_grad
    torch.testing.assert_close((output.loss, output.logits), (model(**batch).loss, model(**batch).logits))


def test_outputs_that_cannot_be_joined_are_named():
    model = nn.Linear(1, 1)
    step = autobatch.infer_step(model)(lambda batch: {"ids": model(batch).expand(-1, int(batch.max()))})
    with inject_oom(model, above=2), pytest.raises(autobatch.InvalidArgumentError, match=r"output\['ids'\] differs"):
        step(torch.arange(4.0)[:, None])


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9)

    @autobatch.train_step("self", "optimizer")
    def step(self, batch, factor, *, offset=0):
        """Its own docstring."""
        return classify(self.net, batch) * factor + offset


def test_each_instance_has_a_step_of_its_own_and_further_arguments_pass_through():
    first, second = Trainer(), Trainer()
    twins = Twins(copy.deepcopy(first.net), lambda model, batch: classify(model, batch) * 2 + 1)
    with inject_oom(first.net[0], above=3):
        loss = first.step(batch=batch_of(8), factor=2, offset=1)
    assert_within_rounding([loss, *weights(first)], [twins.plain_step(batch_of(8)), *weights(twins.plain)])
    assert (first.step.stats.steps, second.step.stats.steps, first.step.__doc__) == (1, 0, "Its own docstring.")
    for duplicate in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        before = weights(first)
        duplicate.step(batch_of(8), 1)
        assert_identical(weights(first), before)


def test_the_users_split_for_a_time_first_batch():
    def time_first(model, batch):
        return F.cross_entropy(model(batch[1]).mean(0), batch[0])

    batch = batch_of(7)[1], torch.randn(9, 7, 5)
    twins = Twins(
        loss=time_first, limit=3, split=lambda b, size: zip(b[0].split(size), b[1].split(size, 1), strict=True)
    )
    assert_within_rounding([twins.step(batch), *weights(twins.model)], [twins.plain_step(batch), *weights(twins.plain)])
    assert twins.sizes == [7, 4, 2, 2, 2, 1]


def test_a_function_may_take_entries_out_of_the_batch():
    twins = Twins(loss=lambda model, batch: classify(model, (batch["x"], batch.pop("y"))), limit=4)
    twins.step(dict(zip("xy", batch_of(8), strict=True)))
    assert twins.sizes == [8, 4, 4]


def own_backward(model, batch):
    loss = classify(model, batch)
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("loss", "options", "cause"),
    [
        (own_backward, {}, "custom_step"),
        (lambda model, batch: classify(model, batch).item(), {}, "returned float"),
        (lambda model, batch: model(batch[0]), {}, r"shape \(8, 3\)"),
        (classify, {"exact": 1}, "exact=1"),
        (classify, {"multiple_of": 0}, "multiple_of=0"),
        (classify, {"micro_batch_size": 2.5}, "micro_batch_size=2.5"),
        (classify, {"weight": lambda micro_batch: micro_batch[1]}, "one finite number"),
        (classify, {"weight": "mean"}, "weight must be"),
        (
            classify,
            {"split": lambda batch, count: list(zip(*(t.chunk(count) for t in batch), strict=True))},
            "rows in each micro-batch",
        ),
        (classify, {"split": 4}, "split must be a function"),
        (classify, {"on_unfit": "ignore"}, "on_unfit='ignore'"),
        (classify, {"min_micro_batch_size": 0}, "min_micro_batch_size=0"),
        (classify, {"memory_limit": 10}, "no unit"),
        (classify, {"clip_grad_norm": -1}, "clip_grad_norm=-1"),
        (classify, {"clip_grad_norm": 1, "optimizer": None}, "needs an optimizer"),
        (classify, {"scaler": True}, "GradScaler"),
        (classify, {"optimizer": torch.optim.LBFGS}, "custom_step"),
    ],
)
def test_what_would_go_wrong_later_is_refused_by_the_first_call(loss, options, cause):
    model = mlp()
    before = weights(model)
    with pytest.raises(autobatch.InvalidArgumentError, match=cause):
        Twins(model, loss, **options).step(batch_of(8))
    assert_identical(weights(model), before)
    assert gradients(model) == [None] * 4


def test_ignored_labels_that_first_appear_late_need_no_weight():
    inputs, targets = batch_of(8)
    twins = Twins(limit=4)
    for batch in ((inputs, targets), (inputs, targets.index_fill(0, torch.tensor([0, 1, 2]), -100))):
        assert_within_rounding(
            [twins.step(batch), *weights(twins.model)], [twins.plain_step(batch), *weights(twins.plain)]
        )
    assert (twins.step.strategy, twins.step.stats.split_steps) == ("accumulate", 2)


def test_the_decorator_used_without_its_model_says_so():
    with pytest.raises(autobatch.InvalidArgumentError, match=r"torch\.nn\.Module, not Mock"):
        autobatch.train_step(mock.Mock())


def test_the_search_measures_a_decorated_step_unsplit_and_leaves_it_as_it_was():
    twins = Twins(limit=20, clip_grad_norm=1.0)
    before = state_of(twins.model, twins.optimizer, twins.step)
    loader = DataLoader(TensorDataset(*batch_of(64)))
    assert autobatch.find_batch_size(twins.model, loader, step=twins.step, headroom=0) == 20
    assert_identical(state_of(twins.model, twins.optimizer, twins.step), before)


def test_the_search_counts_the_copy_of_gradients_that_accumulation_needs():
    work = SMALL["heavy-mlp"][0]()
    steps = work.loss, autobatch.train_step(work.model)(work.loss)
    plain, accumulating = (autobatch.tune(work.model, work.loader(), step=step, max_batch_size=4000) for step in steps)
    assert accumulating.peak_bytes - plain.peak_bytes >= plain.breakdown.gradients_bytes
