"""What a step changes is put back, and what it leaves alone is not copied."""

import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn

import autobatch
from autobatch.state.backup import Backup
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, gradients, logged, oom, state_of
from tests.guard.test_failures import FRAGMENTED
from tests.guard.twins import batch_of, classify, mlp
from tests.rigs import referee
from tests.workloads import MiB

WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "through data": lambda tensor: tensor.data.add_(1),
    "through a view": lambda tensor: tensor[:5].add_(1),
    "foreach": lambda tensor: torch._foreach_add_([tensor], 1),
    "out": lambda tensor: torch.add(tensor, 1, out=tensor),
}


class WithTable(nn.Module):
    """Holds a large tensor that gets no gradient, and changes it if `write` is set."""

    def __init__(self, kind="buffer", mebibytes=20, write=None):
        super().__init__()
        self.net, self.write, table = mlp(), write, torch.zeros(mebibytes * MiB // 4)
        if kind == "buffer":
            self.register_buffer("table", table)
        else:
            self.table = nn.Parameter(table, requires_grad=False) if kind == "frozen" else table

    def forward(self, inputs):
        if self.write:
            WRITES[self.write](self.table)
        return self.net(inputs) * (1 + self.table[0].item())


def copied_bytes():
    """A patch, and the sizes of the storages that were backed up under it."""
    sizes, copy_of = [], Backup._copy_of
    return mock.patch.object(
        Backup, "_copy_of", lambda *given: sizes.append(given[1].nbytes()) or copy_of(*given)
    ), sizes


def failing_once(model):
    """An error at the end of backward, after which the same size is tried again."""
    errors = [torch.OutOfMemoryError(FRAGMENTED)]

    def fail(_):
        if errors:
            raise errors.pop()

    model.net[0].weight.register_hook(fail)
    return errors


@pytest.mark.referee
@pytest.mark.parametrize("kind", ["buffer", "frozen", "attribute"])
@pytest.mark.parametrize("decorator", ["train_step", "infer_step"])
def test_a_large_tensor_that_does_not_change_is_never_copied(kind, decorator):
    model, (patch, sizes) = WithTable(kind), copied_bytes()
    step = getattr(autobatch, decorator)(model)(lambda batch: classify(model, batch))
    gc.collect()
    with patch, referee.capacity(referee.live() + MiB), inject_oom(model.net[0], after=2) as fault, logged() as log:
        for _ in range(4):
            step(batch_of(8))
    assert step.stats.recoveries == fault.fired == 1
    assert max(sizes, default=0) < 1000
    assert not any("in place" in line for line in log)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("kind", "steps_before"), [("buffer", 0), ("frozen", 0), ("frozen", 2), ("attribute", 1)])
def test_a_large_tensor_that_does_change_is_put_back(kind, write, steps_before):
    model = WithTable(kind, 1, write)
    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: classify(model, batch))
    for index in range(steps_before + 1):
        errors = failing_once(model) if index == steps_before else []
        step(batch_of(8))
        classify(plain, batch_of(8)).backward()
    assert (errors, step.stats.recoveries) == ([], 1)
    assert_identical([model.table, *gradients(model)], [plain.table, *gradients(plain)])


@pytest.mark.parametrize("write", ["in place", "through data"])
def test_a_first_write_that_comes_with_the_error_is_reported_and_the_next_is_undone(write):
    model = WithTable("frozen", 1)
    step = autobatch.train_step(model, min_micro_batch_size=8)(lambda batch: classify(model, batch))
    step(batch_of(8))
    model.write = write
    for expected, warnings in ((2, 1), (3, 0)):
        errors = failing_once(model)
        with logged() as log:
            step(batch_of(8))
        assert (errors, model.table[0]) == ([], expected)
        assert sum("changes WithTable.table in place" in line for line in log) == warnings


def test_watching_the_first_call_neither_stops_nor_repeats_a_compilation():
    torch.compiler.reset()
    model, graphs = WithTable("frozen", 1), []
    model.net.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    model.net.forward = lambda inputs, forward=model.net.forward: forward(inputs)
    step, counts = autobatch.train_step(model)(lambda batch: classify(model, batch)), []
    for _ in range(3):
        step(batch_of(8))
        counts.append(len(graphs))
    assert counts == [1, 1, 1]


@pytest.mark.parametrize("way", ["argument", "keyword in a list", "variable", "submodule"])
def test_a_module_that_was_not_in_the_first_call_is_put_back_too(way):
    model, head = mlp(), nn.Identity()

    @autobatch.train_step(model)
    def step(batch, given=None, *, several=()):
        heads = [given or nn.Identity(), *several, head, model]
        return classify(nn.Sequential(*heads), batch)

    step(batch_of(8))
    model.zero_grad()
    late = nn.Linear(5, 5)
    plain = copy.deepcopy(nn.Sequential(late, model))
    if way == "variable":
        head = late
    elif way == "submodule":
        model.insert(0, late)
    errors = [oom()]
    late.weight.register_post_accumulate_grad_hook(lambda _: mock.Mock(side_effect=errors.pop())() if errors else None)
    step(batch_of(8), late if way == "argument" else None, several=[late] * (way == "keyword in a list"))
    classify(plain, batch_of(8)).backward()
    assert (errors, step.stats.recoveries) == ([], 1)
    assert_within_rounding(gradients(late), gradients(plain[0]))


@pytest.mark.parametrize("kind", ["buffer", "frozen"])
@pytest.mark.parametrize("options", [{}, {"start": 6}])
def test_the_search_does_not_back_up_frozen_weights(kind, options):
    model, (patch, sizes) = WithTable(kind), copied_bytes()
    optimizer = torch.optim.AdamW(model.parameters())  # the frozen weights too, as many programs have it
    before = state_of(model, optimizer)
    with patch:
        autobatch.find_batch_size(model, [batch_of(8)], optimizer=optimizer, **options)
    assert 0 < max(sizes) < 1000
    assert_identical(state_of(model, optimizer), before)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("first_write", [1, 5])
def test_the_search_puts_back_frozen_weights_that_the_step_changes(write, first_write):
    model, calls = WithTable("frozen"), []

    def step(batch):
        calls.append(None)
        model.write = write if len(calls) >= first_write else None
        return classify(model, batch)

    autobatch.find_batch_size(model, [batch_of(64)], step=step)
    assert len(calls) >= first_write
    assert not model.table.any()


def test_the_search_puts_back_what_compiled_code_changes():
    torch.compiler.reset()
    model = WithTable("buffer")
    bump = torch.compile(lambda table: table.add_(1), backend="aot_eager")
    autobatch.tune(model, [batch_of(8)], step=lambda batch: (bump(model.table), classify(model, batch))[1], start=8)
    assert not model.table.any()


def test_a_write_that_bypasses_torch_is_reported():
    model = WithTable("frozen")
    array = model.table.numpy()
    with pytest.raises(autobatch.AutobatchError, match=r"changed WithTable\.table .* load it again"):
        autobatch.tune(model, [batch_of(8)], step=lambda batch: (array.fill(1), classify(model, batch))[1])
