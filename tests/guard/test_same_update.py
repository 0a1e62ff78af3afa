"""However the batch is split, the update is the whole batch's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, weights
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.workloads import language_model


@pytest.mark.slow
@settings(max_examples=150)
@given(
    rows=st.integers(2, 40),
    data=st.data(),
    layer=st.integers(0, 2),
    phase=st.sampled_from(["forward", "backward"]),
    clip=st.sampled_from([None, 0.05]),
    has_optimizer=st.booleans(),
    has_earlier_gradients=st.booleans(),
)
def test_any_size_split_and_failure_point(rows, data, layer, phase, clip, has_optimizer, has_earlier_gradients):
    twins = Twins(**({"clip_grad_norm": clip} if has_optimizer else {"optimizer": None}))
    for model in (twins.model, twins.plain) if has_earlier_gradients else ():
        classify(model, batch_of(4, seed=9)).backward()
    with (
        inject_oom(twins.model[layer], phase=phase, above=data.draw(st.integers(1, rows - 1))) as lasting,
        inject_oom(twins.model[0], phase="backward", after=data.draw(st.integers(0, 4))),
    ):
        for seed in range(2):
            loss = twins.step(batch_of(rows, seed))
            assert not loss.requires_grad
            assert_within_rounding([loss], [twins.plain_step(batch_of(rows, seed))])
    assert lasting.fired or twins.step.stats.recoveries
    assert twins.step.stats.split_steps
    assert_within_rounding(weights(twins.model), weights(twins.plain))
    if not has_optimizer:
        assert_within_rounding(gradients(twins.model), gradients(twins.plain))


def test_a_healthy_step_is_bit_identical():
    twins = Twins(mlp(nn.BatchNorm1d(16)), optimizer=torch.optim.AdamW, clip_grad_norm=0.1)
    for seed in range(3):
        assert_identical(twins.step(batch_of(8, seed)), twins.plain_step(batch_of(8, seed)))
    assert_identical(twins.model.state_dict(), twins.plain.state_dict())
    assert (twins.step.micro_batch_size, twins.sizes) == (8, [8, 8, 8])


_TRANSFORMERS = {
    "gpt2": {"n_layer": 1, "n_embd": 16, "n_head": 2},
    "t5": {"num_layers": 1, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": {"encoder_layers": 1, "decoder_layers": 1, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*_TRANSFORMERS, "bart decoder"])
@settings(max_examples=12)
@given(counted=st.lists(st.integers(0, 6), min_size=3, max_size=9), limit=st.integers(1, 2))
def test_padded_labels_of_hugging_face_models(name, counted, limit):
    import transformers

    kind = name.split()[0]
    model = language_model(kind, 6, vocab_size=50, **_TRANSFORMERS[kind]).model
    model = (transformers.BartForCausalLM(model.config) if name == "bart decoder" else model).eval()
    ids = torch.randint(3, 50, (len(counted) + 1, 6))
    labels = ids.masked_fill(torch.arange(6) >= torch.tensor([*counted, 4])[:, None], -100)
    batch = transformers.BatchEncoding({"input_ids": ids, "labels": labels})
    twins = Twins(model, lambda model, batch: model(**batch).loss, optimizer=None)
    with inject_oom(model.lm_head, above=limit) as fault:
        assert_within_rounding([twins.step(batch)], [twins.plain_step(batch)])
    assert_within_rounding(gradients(twins.model), gradients(twins.plain))
    assert (bool(fault.fired), twins.step.strategy) == (True, "accumulate")


def test_the_users_weight_with_a_micro_batch_whose_own_mean_is_nan():
    def masked_mean(model, batch):
        return (model(batch[0]).square().sum(1) * batch[1]).sum() / batch[1].sum()

    batch = batch_of(10)[0], torch.tensor([1.0, 3, 1, 0, 0, 0, 2, 0, 1, 1])
    twins = Twins(loss=masked_mean, limit=4, weight=lambda micro_batch: micro_batch[1].sum())
    assert_within_rounding([twins.step(batch)], [twins.plain_step(batch)])
    assert_within_rounding(weights(twins.model), weights(twins.plain))
    assert twins.sizes == [10, 5, 3, 3, 3, 1]


def test_a_summed_loss():
    twins = Twins(loss=lambda model, batch: model(batch[0]).square().sum(), limit=3, weight="sum")
    assert_within_rounding([twins.step(batch_of(7))], [twins.plain_step(batch_of(7))])
    assert_within_rounding(weights(twins.model), weights(twins.plain))


@pytest.mark.parametrize("initial_scale", [256.0, 2.0**40])
def test_autocast_with_a_gradient_scaler(initial_scale):
    def half(model, batch):
        with torch.autocast("cpu", torch.float16):
            return classify(model, batch)

    scaler, plain_scaler = (torch.amp.GradScaler("cpu", initial_scale, growth_interval=2) for _ in range(2))
    twins = Twins(loss=half, limit=5, scaler=scaler, clip_grad_norm=0.1)
    for seed in range(4):
        twins.step(batch_of(12, seed))
        plain_scaler.scale(half(twins.plain, batch_of(12, seed))).backward()
        plain_scaler.unscale_(twins.plain_optimizer)
        nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1)
        plain_scaler.step(twins.plain_optimizer)
        plain_scaler.update()
        twins.plain_optimizer.zero_grad()
    assert twins.step.stats.split_steps == 4
    assert scaler.state_dict() == plain_scaler.state_dict()
    assert_within_rounding(weights(twins.model), weights(twins.plain), share=2e-3)


def test_the_callers_own_autocast_sees_the_new_weights():
    twins = Twins(limit=5)
    with torch.autocast("cpu", torch.bfloat16):
        losses = [twins.step(batch_of(8)) for _ in range(5)]
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize("failing", ["model", "encoder", "nothing"])
def test_a_graph_from_outside_is_traversed_once(failing):
    results = []
    for is_guarded in (False, True):
        torch.manual_seed(0)
        model, encoder, passes = mlp(), nn.Linear(5, 5), []
        leaf, targets = batch_of(9)
        leaf.requires_grad_().grad = torch.ones(9, 5)
        encoder.weight.register_hook(passes.append)

        def loss(batch, bias, model=model):
            return F.cross_entropy(model(batch[0] + batch[2]) + bias, batch[1])

        if not is_guarded:
            loss((encoder(leaf).tanh(), targets, leaf), encoder.bias.exp()[:3]).backward()
        else:
            places = {"model": (model[0], {"above": 4}), "encoder": (encoder, {}), "nothing": (nn.Tanh(), {})}
            with inject_oom(places[failing][0], phase="backward", **places[failing][1]) as fault:
                autobatch.train_step(model)(loss)((encoder(leaf).tanh(), targets, leaf), bias=encoder.bias.exp()[:3])
            assert bool(fault.fired) == (failing != "nothing")
        assert len(passes) == 1
        results.append([*gradients(model), *gradients(encoder), leaf.grad])
    assert_within_rounding(results[1], results[0])


def test_a_trainable_tensor_outside_the_model_and_sparse_gradients():
    results = []
    for limit in (None, 3):
        torch.manual_seed(0)
        model, temperature = nn.Embedding(9, 3, sparse=True), torch.ones(3, requires_grad=True)
        step = autobatch.train_step(model)(lambda ids, m=model, t=temperature: (m(ids) / t).square().mean())
        step(torch.arange(2))
        with inject_oom(model, phase="backward", above=limit or 99) as fault:
            step(torch.arange(9))
        assert bool(fault.fired) == bool(limit)
        results.append([model.weight.grad.to_dense(), temperature.grad])
    assert_within_rounding(*results)


def test_extras_are_joined():
    def with_extras(model, batch):
        scores = model(batch[0])
        is_right = scores.argmax(1) == batch[1]
        extras = {"scores": scores, "right": is_right.sum(), "accuracy": is_right.float().mean(), "phase": "train"}
        return F.cross_entropy(scores, batch[1]), extras

    twins = Twins(loss=with_extras, limit=4)
    expected = with_extras(twins.plain, batch_of(11))
    loss, extras = twins.step(batch_of(11))
    assert extras.pop("phase") == expected[1].pop("phase")
    torch.testing.assert_close((loss, extras), expected)
    assert not extras["scores"].requires_grad


@pytest.mark.parametrize("limit", [32, 5])
def test_a_schedule_and_a_late_failure_change_nothing(limit):
    twins = Twins(limit=limit)
    schedules = [torch.optim.lr_scheduler.LinearLR(o, 1, 0.1, 40) for o in (twins.optimizer, twins.plain_optimizer)]
    with inject_oom(twins.model[0], after=20) as fault:
        for seed in range(40):
            twins.step(batch_of(32, seed))
            twins.plain_step(batch_of(32, seed))
            for schedule in schedules:
                schedule.step()
    assert fault.fired
    assert twins.step.stats.steps == 40
    assert_within_rounding(weights(twins.model), weights(twins.plain))
