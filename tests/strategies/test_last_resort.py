"""What is said, counted and remembered when no exact strategy fits, and when memory comes back."""

import copy
import gc
import json
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autobatch
from autobatch.guard import analyses
from autobatch.testing import inject_oom, memory_limit
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, state_of, weights
from tests.guard.twins import Twins, batch_of, classify, mlp
from tests.rigs import card, referee
from tests.strategies import kinds
from tests.workloads import MiB, contrastive_loss


def root(model, batch):
    return classify(model, batch).sqrt()


def test_an_inexact_split_says_why_and_where_at_growing_intervals():
    twins = Twins(loss=root, limit=4)
    with logged() as log:
        for _ in range(12):
            twins.step(batch_of(8))
    warnings = [line for line in log if line.startswith("Inexact step")]
    assert [line.split(":")[0] for line in warnings] == ["Inexact step 1", "Inexact step 10"]
    assert f"`sqrt` at {__file__}, line {root.__code__.co_firstlineno + 1} " in warnings[0]
    assert "exact=True" in warnings[0]
    assert (twins.step.strategy, twins.step.stats.inexact_steps) == ("inexact", 12)


def test_exact_raises_or_skips_instead():
    twins = Twins(loss=root, limit=4, exact=True)
    before = state_of(twins.model)
    with pytest.raises(autobatch.NothingFitsError, match=r"No exact strategy fits.*`sqrt` at"):
        twins.step(batch_of(8))
    assert_identical(state_of(twins.model), before)
    assert Twins(loss=root, limit=4, exact=True, on_unfit="skip").step(batch_of(8)) is None


@pytest.mark.referee
def test_chunks_stop_shrinking_where_that_frees_next_to_nothing():
    model, rows = mlp(), []
    model[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    step = autobatch.train_step(model, exact=True)(lambda batch: contrastive_loss(model(batch[0]), None))
    with referee.capacity(referee.live() + 32 * MiB), pytest.raises(autobatch.NothingFitsError) as raised:
        step(batch_of(4096))  # the loss alone takes 64 MiB
    tried = [trial.batch_size for trial in raised.value.report.trials]
    assert 2048 in tried
    assert min(tried) >= 64
    assert len(rows) < 256


def masked(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], ignore_index=0)


def halves(batch, size):
    return zip(batch[0].split(size), batch[1].split(size), strict=True)


@pytest.mark.parametrize(
    ("loss", "options", "is_contradicted"),
    [
        (classify, {"weight": "rows"}, False),
        (masked, {"weight": lambda batch: (batch[1] != 0).sum()}, False),
        (masked, {"split": halves}, False),
        (classify, {"weight": "sum"}, True),
        (masked, {"weight": "rows"}, True),
        (root, {"weight": "rows"}, True),
        (root, {"split": halves}, True),
    ],
)
def test_the_users_word_is_obeyed_and_contradicted_once(loss, options, is_contradicted):
    twins, batch = Twins(loss=loss, limit=6, exact=True, **options), batch_of(12, seed=2)
    with logged() as log:
        for _ in range(3):
            twins.step(batch)
            twins.plain_step(batch)
    assert (twins.step.strategy, twins.step.stats.inexact_steps) == ("accumulate", 3 * is_contradicted)
    assert sum("as weight= or split= says" in line for line in log) == is_contradicted
    if not is_contradicted:
        assert_within_rounding(weights(twins.model), weights(twins.plain))


def test_extras_of_a_summed_loss_are_joined_as_they_were_reduced():
    def loss(model, batch):
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return losses.sum(), {"total": losses.sum(), "mean": losses.mean()}

    twins = Twins(loss=loss, limit=4, weight="sum")
    torch.testing.assert_close(twins.step(batch_of(11)), loss(twins.plain, batch_of(11)))


def test_the_analysis_is_made_once_and_never_for_a_healthy_step():
    twins = Twins(loss=masked)
    with mock.patch.object(analyses, "analyse", side_effect=analyses.analyse) as analyse:
        for seed in range(20):
            twins.limit = None if seed < 5 else 4
            twins.step(batch_of(8 + seed % 3, seed))
            assert analyse.call_count == (seed >= 5)


@pytest.mark.parametrize("change", ["a new term", "batch norm", "reduction"])
def test_a_step_that_changes_later_is_analysed_again(change):
    later = []

    def loss(model, batch):
        scores = model(batch[0])
        value = F.cross_entropy(scores, batch[1], reduction="sum" if later and change == "reduction" else "mean")
        return value + scores.var(0).sum() if later and change == "a new term" else value

    twins = Twins(mlp(nn.BatchNorm1d(16).eval()), loss, limit=4)
    for index in range(2):
        twins.step(batch_of(8))
        twins.plain_step(batch_of(8))
        if not index:
            later.append(True)
            twins.model.train(change == "batch norm")
    assert twins.step.strategy == ("accumulate" if change == "reduction" else "inexact")
    if change == "reduction":
        assert_within_rounding(weights(twins.model), weights(twins.plain))


def test_the_strategy_is_remembered_and_given_up_when_memory_allows():
    model, batch = kinds.KINDS["batch_norm"].model(), kinds.batch_of()
    first, second = (autobatch.train_step(model)(lambda batch: kinds.mean(model, batch)) for _ in range(2))
    with memory_limit("6MiB"):
        first(batch)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert second.strategy == "checkpoint"
        second(batch)
    assert (second.strategy, second.stats.recoveries) == ("checkpoint", first.stats.recoveries)
    with logged() as log:
        for _ in range(9):
            second(batch)
    assert second.strategy == "whole"
    assert "from checkpoint back to whole" in log[-1]
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_recomputation_sees_the_forward_passs_masks():
    model, seen = kinds.Net(lambda: kinds.Block(nn.Dropout())), SimpleQueue()  # a list would be put back
    model.head.register_forward_pre_hook(lambda _, given: seen.put(given[0].detach()))
    step = autobatch.train_step(model)(lambda batch: kinds.root_mean_square(model, batch))
    with inject_oom(model.blocks[0], above=24) as fault:
        step(kinds.batch_of())
    assert (fault.fired, step.strategy) == (1, "chunk")
    outputs = [seen.get() for _ in range(seen.qsize())]
    first, second, second_again, first_again = [each for each in outputs if len(each) == 24]
    assert_identical([first_again, second_again], [first, second])


def test_one_row_that_does_not_fit_is_checkpointed_inside_accumulation():
    model, batch = kinds.Net(), torch.randn(3, 600, 16)
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: model(batch).square().mean())
    plain(batch).square().mean().backward()
    with memory_limit("5.5MiB") as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy, step.micro_batch_size) == (True, "checkpoint", 1)
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.parametrize(("name", "strategy"), [("batch_norm", "checkpoint"), ("mean", "chunk")])
def test_a_custom_step_keeps_its_updates_whole_where_it_can(name, strategy):
    model, inputs = kinds.KINDS[name].model().requires_grad_(False), kinds.batch_of()["x"]

    def attack(inputs):
        change = torch.zeros_like(inputs, requires_grad=True)
        optimizer = torch.optim.Adam([change], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs + change).square().mean().sqrt().backward()
            optimizer.step()
        return change.detach()

    expected, step = attack(inputs), autobatch.custom_step(model)(attack)
    with memory_limit("4MiB") as fault:
        actual = step(inputs)
    assert (bool(fault.fired), step.strategy) == (True, strategy)
    assert_within_rounding([actual], [expected], 1e-3)


@pytest.mark.parametrize("decorator", ["train_step", "custom_step"])
def test_an_optimizer_that_has_stepped_from_a_hook_is_never_passed_over(decorator):
    model = mlp()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    finish = (lambda loss: loss) if decorator == "train_step" else torch.Tensor.backward
    step = getattr(autobatch, decorator)(model)(lambda batch: finish(classify(model, batch)))
    with (
        inject_oom(model[0], phase="backward") as fault,
        pytest.raises(autobatch.UpdateInterruptedError, match="SGD had stepped"),
    ):
        step(batch_of(8))
    assert fault.fired


class Collector:
    def __init__(self):
        self.net, self.steps, self._losses = kinds.Net(), 0, {"train": []}

    @autobatch.train_step("net")
    def step(self, batch):
        self.steps += 1
        self._losses["train"].append(self.steps)
        return kinds.mean(self.net, batch)


def test_what_a_method_or_a_closure_collects_is_there_once_for_each_batch():
    owner, model, losses, total, seen = Collector(), kinds.Net(), [], 0.0, torch.zeros(())

    @autobatch.train_step(model)
    def step(batch):
        nonlocal total
        seen.add_(len(batch["x"]))
        losses.append((loss := kinds.mean(model, batch)).item())
        total += losses[-1]
        return loss

    with (
        inject_oom(model.blocks[0], phase="backward", above=24),
        inject_oom(owner.net.blocks[0], phase="backward", above=24),
    ):
        returned = [float(step(kinds.batch_of(seed))) for seed in range(2)]
        for seed in range(2):
            owner.step(kinds.batch_of(seed))
    assert (step.stats.recoveries, owner.step.stats.recoveries) == (1, 1)
    assert (losses, total, seen) == (returned, sum(returned), 96)
    assert (owner.steps, owner._losses) == (2, {"train": [1, 2]})


def test_other_side_effects_are_pointed_out():
    twins = Twins(limit=4)
    with logged() as log:
        for _ in range(2):
            twins.step(batch_of(8))
    assert sum("changes `sizes`, which belongs to no module" in line for line in log) == 1


def test_autocast_as_a_decorator_is_no_side_effect():
    model = mlp()
    step = autobatch.train_step(model)(torch.autocast("cpu")(lambda batch: classify(model, batch)))
    with inject_oom(model, above=4) as fault, logged() as log:
        step(batch_of(8))
    assert fault.fired
    assert not [line for line in log if "belongs to no module" in line]


@pytest.mark.parametrize("name", ["own_mask", "dice", "batch_norm"])
@pytest.mark.parametrize("setting", ["scaler", "compiled model", "compiled loss"])
def test_under_a_scaler_and_compiled(name, setting):
    torch.compiler.reset()
    kind, batch = kinds.KINDS[name], kinds.batch_of()
    model = kind.model()
    plain, loss, options, run = copy.deepcopy(model), kind.loss, {}, model
    if setting == "scaler":
        loss, options = torch.autocast("cpu", torch.float16)(loss), {"scaler": torch.amp.GradScaler("cpu", 256.0)}
    (loss(plain, batch) * (256 if options else 1)).backward()
    if setting == "compiled model":
        run = torch.compile(model, backend="aot_eager")
    elif setting == "compiled loss":
        loss = torch.compile(loss, backend="aot_eager")

    def limited(batch):
        """As if only half the rows fitted, unless the blocks are recomputed."""
        if len(batch["x"]) > 24 and not any("forward" in vars(module) for module in (model, *model.blocks)):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss(run, batch)

    step = autobatch.train_step(run, exact=True, **options)(limited)
    step(batch)
    assert step.strategy in kind.strategies
    assert_within_rounding(gradients(model), gradients(plain), 1e-2 if options else 1e-5)


@pytest.mark.referee
@pytest.mark.parametrize("name", ["own_mask", "contrastive", "batch_norm"])
def test_memory_limit_on_a_cpu_chooses_an_exact_strategy_before_anything_fails(name):
    kind, batch = kinds.KINDS[name], kinds.batch_of(rows=192)
    model = kind.model()
    plain = copy.deepcopy(model)
    kind.loss(plain, batch).backward()
    gc.unfreeze()  # or the referee would count tensors from earlier tests that the guard cannot find
    limit = referee.live() + 16 * MiB
    step = autobatch.train_step(model, memory_limit=limit)(lambda batch: kind.loss(model, batch))
    assert referee.peak_of(lambda: step(batch)) <= limit
    assert (step.strategy in kind.strategies, step.stats.recoveries) == (True, 0)
    assert_within_rounding(gradients(model), gradients(plain))


@pytest.mark.cuda
def test_on_a_gpu_offloading_comes_last():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(40))).cuda()
    batch, plain = SimpleNamespace(x=torch.randn(8192, 256).cuda()), copy.deepcopy(model)
    plain(batch.x).square().mean().backward()
    card.fresh()
    limit = torch.cuda.memory_reserved() + 200 * MiB
    step = autobatch.train_step(model, memory_limit=limit)(lambda batch: model(batch.x).square().mean())
    step(batch)
    assert step.strategy == "offload"
    if not card.IS_DRY:
        assert_within_rounding(gradients(model), gradients(plain))


def test_a_loop_that_waits_for_a_value_ends_when_only_shapes_are_worked_out():
    model = nn.Linear(1, 1)

    def count_up(batch):
        total = model(batch).abs() + 1
        while not (total > 3).all():
            total = total + 1
        return model(batch)

    batch, step = torch.randn(8, 1), autobatch.infer_step(model)(count_up)
    with inject_oom(model, above=4) as fault:
        output = step(batch)
    assert fault.fired
    torch.testing.assert_close(output, count_up(batch))


def test_the_error_asks_for_split_when_every_split_breaks_the_step():
    model = nn.Linear(2, 1)

    def loss(batch):
        return model(batch).view(4, 4).sum()

    with (
        inject_oom(model, above=8) as fault,
        pytest.raises(autobatch.NothingFitsError, match=r"(?s)no way to split it.*shape.*Out of memory.*split="),
    ):
        autobatch.train_step(model)(loss)(torch.ones(16, 2))
    assert fault.fired


def test_a_size_to_start_from_does_not_make_longer_rows_inexact():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    plain = copy.deepcopy(model)
    step = autobatch.train_step(model, micro_batch_size=2)(lambda batch: model(batch).mean(1).std())
    for length in (2, 7, 20):
        plain(batch := torch.randn(16, length, 4)).mean(1).std().backward()
        step(batch)
        assert (step.strategy, step.stats.inexact_steps) == ("chunk", 0)
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_size_to_start_from_does_not_make_a_batch_that_fits_inexact():
    model, batch = nn.BatchNorm1d(4), torch.randn(16, 4)
    (plain := copy.deepcopy(model))(batch).pow(3).mean().backward()
    step = autobatch.train_step(model, micro_batch_size=4)(lambda batch: model(batch).pow(3).mean())
    step(batch)
    assert (step.strategy, step.stats.inexact_steps) == ("whole", 0)
    assert_identical(gradients(model), gradients(plain))
    with inject_oom(model, above=4) as fault:
        step(batch)
    assert (bool(fault.fired), step.strategy, step.micro_batch_size) == (True, "inexact", 4)


@pytest.mark.parametrize("is_sum", [True, False], ids=["sum", "mean"])
def test_with_the_users_split_a_sum_is_told_from_a_mean_on_any_rows(is_sum):
    def loss(model, rows):
        total = sum(model(row).square().sum() for row in rows)
        return total if is_sum else total / len(rows)

    def split(rows, size):
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    plain, row = copy.deepcopy(model := nn.Linear(4, 4)), torch.randn(1, 4)
    # The mean of the first three rows is 1.5 times that of the first two, as the sum of three copies is.
    rows = [row.repeat(length, 1) for length in (2, 2, 5, 1, 3, 2, 4, 1)]
    loss(plain, rows).backward()
    step = autobatch.train_step(model, split=split)(lambda rows: loss(model, rows))
    with inject_oom(model, after=5) as fault:
        step(rows)
    assert (fault.fired, step.strategy) == (1, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))


def with_flat_boxes(model, images, boxes):
    """As YOLO has them: the first column says whose each box is."""
    targets = torch.stack([boxes[boxes[:, 0] == row, 1].sum() for row in range(len(images))])
    return F.mse_loss(model(images)[:, 0], targets)


def with_edges(model, nodes, edges):
    senders, receivers = edges[:, (edges < len(nodes)).all(0)]
    features = model(nodes)
    return features.index_add(0, receivers, features[senders]).square().mean()


def with_table(model, rows, table):
    return (model(rows) * table.float().mean()).square().mean()


def split_with_batch_norm(loss, entry):
    """The step, after a batch of 16 rows of which only 8 fit."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    step = autobatch.train_step(model)(lambda batch: loss(model, *batch))
    with inject_oom(model, above=8) as fault:
        step((torch.randn(16, 3), entry))
    assert fault.fired
    return step


@pytest.mark.parametrize(
    ("loss", "entry"),
    [
        (with_flat_boxes, torch.stack([torch.arange(23) * 16 // 23, torch.linspace(0, 1, 23)], 1)),
        (with_edges, torch.stack([torch.arange(21) % 16, torch.arange(21) * 5 % 16])),
    ],
    ids=["boxes", "edges"],
)
def test_rows_are_not_parted_from_an_entry_that_names_them_by_number(loss, entry):
    with pytest.raises(autobatch.NothingFitsError, match=r"(?s)batch\[1\] seems to name rows.*split="):
        split_with_batch_norm(loss, entry)


@pytest.mark.parametrize("table", [torch.tensor([1.0, 5.0, 2.0]), torch.ones(7, 7).tril(), torch.arange(7) * 100])
def test_other_whole_numbers_do_not_stand_in_the_way_of_the_last_resort(table):
    assert split_with_batch_norm(with_table, table).strategy == "inexact"
