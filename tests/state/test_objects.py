"""State outside tensors and modules' own attributes: in plain objects, classes, NumPy's arrays and the batch."""

import copy
import dataclasses
import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, logged, weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.each_call = nn.Linear(4, 8), nn.Linear(8, 4), None

    def forward(self, x):
        if self.each_call is not None:
            self.each_call()
        return self.second(self.first(x).tanh())


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def batch_of(seed, rows=12):
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)) + 1


class Helper:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def decaying(holder):
    """A function that moves some state on, and returns it."""

    def advance():
        holder().value = holder().value * 0.9
        return float(holder().value)

    return advance


def decaying_in_place(array):
    return lambda: float(np.multiply(array(), 0.9, out=array())[0])


def float_in_a_modules_helper(model):
    model.helper = Helper(value=1.0)
    return decaying(lambda: model.helper)


def tensor_in_a_helper_in_a_modules_list(model):
    model.helpers = [Helper(inner=Helper(value=torch.ones(())))]
    return decaying(lambda: model.helpers[0].inner)


def counter_in_a_modules_helper(model):
    model.helper = Helper(steps=0)

    def advance():
        model.helper.steps += 1
        return 1 / model.helper.steps

    return advance


def helper_that_is_replaced_and_changed(model):
    model.helper = Helper(value=1.0)

    def advance():
        value = decaying(lambda: model.helper)()
        model.helper = Helper(value=value)
        return value

    return advance


def tensor_in_a_modules_helper(model, size=3):
    model.helper = Helper(averages=[torch.ones(size)])
    return lambda: float(model.helper.averages[0].mul_(0.9)[0])


def large_tensor_in_a_modules_helper(model):
    return tensor_in_a_modules_helper(model, 2**15)


def array_of_a_module(model):
    model.array = np.ones(3)
    return decaying_in_place(lambda: model.array)


def array_in_a_closure(_):
    array = np.ones(3)
    return decaying_in_place(lambda: array)


def float_deep_in_a_closure(_):
    config = SimpleNamespace(loss=SimpleNamespace(temperature=SimpleNamespace(value=1.0)))
    return decaying(lambda: config.loss.temperature)


def slot(_):
    holder = Slotted()
    return decaying(lambda: holder)


def class_attribute(_):
    kind = type("Schedule", (), {"value": 1.0})
    return decaying(lambda: kind)


def growing_set(_):
    seen = set()
    return lambda: seen.add(len(seen) + 0.5) or 1 / len(seen)


def float_that_begins_as_none(model):
    model.helper = Helper(value=None)

    def advance():
        model.helper.value = 0.9 * (model.helper.value or 1)
        return model.helper.value

    return advance


def flag_above_a_tensor(model):
    model.helper = Helper(is_ready=False, inner=Helper(value=None))

    def advance():
        if not model.helper.is_ready:
            model.helper.is_ready, model.helper.inner.value = True, torch.ones(())
        return decaying(lambda: model.helper.inner)()

    return advance


MODELS_OWN = [
    float_in_a_modules_helper,
    tensor_in_a_helper_in_a_modules_list,
    counter_in_a_modules_helper,
    helper_that_is_replaced_and_changed,
    tensor_in_a_modules_helper,
    large_tensor_in_a_modules_helper,
    array_of_a_module,
    float_that_begins_as_none,
    flag_above_a_tensor,
]
STATES = [*MODELS_OWN, array_in_a_closure, float_deep_in_a_closure, slot, class_attribute, growing_set]


def trained(model, loss, batches, failing_step=None, **fault):
    """Returns the step. With no `failing_step`, it is plain torch."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    step = autobatch.train_step(model, optimizer, exact=True)(loss)
    for index, batch in enumerate(batches):
        if failing_step is None:
            loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        elif index == failing_step:
            with inject_oom(model[1].second, **fault) as injected:
                step(batch)
            assert injected.fired
        else:
            step(batch)
    return step


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("state", STATES)
def test_state_that_the_step_changes_moves_once_for_each_batch(state, failing_step):
    def run(failing_step):
        advance = state(model := network())
        trained(model, lambda x: model(x * advance()).square().mean(), map(batch_of, range(4)), failing_step, above=4)
        return weights(model), advance()

    with logged() as log:
        (actual, value), (expected, expected_value) = run(failing_step), run(None)
    assert_within_rounding(actual, expected)
    assert value == expected_value
    assert not [text for text in log if text.startswith("The step changes")]


@pytest.mark.parametrize("state", [float_in_a_modules_helper, counter_in_a_modules_helper, array_of_a_module])
def test_a_module_that_changes_such_state_is_not_chunked_and_its_recomputation_changes_nothing(state):
    def run(failing_step):
        model = network()
        advance = model[0].each_call = state(model[0])
        step = trained(model, lambda x: model(x).std(), map(batch_of, range(3)), failing_step, above=4)
        return weights(model), advance(), step.stats.split_steps

    (actual, value, split_steps), (expected, expected_value, _) = run(1), run(None)
    assert_within_rounding(actual, expected)
    assert (value, bool(split_steps)) == (expected_value, True)


@pytest.mark.parametrize("state", [float_in_a_modules_helper, array_of_a_module])
def test_a_checkpointed_block_changes_it_once(state):
    model = network()
    advance = model[0].each_call = state(model[0])

    def loss(batch):
        scores = model(batch.rows)
        if "forward" not in vars(model[0]):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return scores.std()

    step = autobatch.train_step(model)(loss)
    step(SimpleNamespace(rows=batch_of(0)))
    assert (step.strategy, advance()) == ("checkpoint", pytest.approx(0.9**2))


@pytest.mark.parametrize("state", MODELS_OWN)
def test_a_search_puts_back_what_the_model_holds(state):
    model, calls = network(), []
    advance = state(model)
    autobatch.find_batch_size(model, DataLoader(batch_of(0)), step=lambda x: calls.append(advance()) or model(x).std())
    assert len(calls) > 1
    assert advance() == state(network())()


@pytest.mark.parametrize("state", STATES)
def test_a_forecast_under_a_limit_leaves_it_alone(state):
    model = network()
    advance, plain = state(model), state(network())
    autobatch.train_step(model, memory_limit="8GiB")(lambda x: model(x * advance()).std())(batch_of(0))
    assert advance() == [plain(), plain()][-1]


def test_a_change_that_begins_in_the_step_that_fails_is_warned_of():
    model = network()
    advance, batches = float_in_a_modules_helper(model), [(batch_of(index), index >= 4) for index in range(5)]
    with logged() as log:
        trained(model, lambda batch: model(batch[0] * (advance() if batch[1] else 1)).std(), batches, 4, above=4)
    assert any("changes Helper.value" in text and "may be made twice" in text for text in log)


def test_a_change_that_begins_later_is_found_before_an_error():
    def run(failing_step):
        model = network()
        advance, batches = float_in_a_modules_helper(model), [(batch_of(index), index >= 4) for index in range(10)]
        trained(model, lambda batch: model(batch[0] * (advance() if batch[1] else 1)).std(), batches, failing_step)
        return weights(model)

    assert_within_rounding(run(9), run(None))


@pytest.mark.parametrize(("factor", "strategy"), [(None, "accumulate"), (0.5, "chunk")])
def test_setting_a_default_costs_no_accumulation_unless_it_moves_on(factor, strategy):
    model = network()
    model.config = Helper(temperature=None)

    def loss(batch):
        config = model.config
        if config.temperature is None:
            config.temperature = 1.0
        elif factor:
            config.temperature *= factor
        return model(batch).square().mean()

    step = trained(model, loss, [batch_of(0)], 0, above=4)
    assert (step.strategy, model.config.temperature) == (strategy, 1.0)


def test_a_connection_is_not_rewound_and_costs_no_accumulation():
    model, sent = network(), []
    model.client = Helper(connection=Helper(sequence_number=0, is_open=False))

    def loss(batch):
        connection = model.client.connection
        connection.sequence_number, connection.is_open = connection.sequence_number + 1, True
        Sink.write(connection.sequence_number)
        return model(batch).square().mean()

    Sink = SimpleNamespace(write=sent.append)
    step = trained(model, loss, [batch_of(0)], 0, above=4)
    assert (step.strategy, sent) == ("accumulate", list(range(1, len(sent) + 1)))


def test_what_another_thread_or_process_writes_is_left_alone(tmp_path):
    model = network()
    model.shared = np.memmap(tmp_path / "shared", float, "w+", shape=1)
    model.prefetcher = type("Prefetcher", (threading.Thread,), {})()
    model.prefetcher.loaded = 0.0

    def loss(batch):
        model.shared += 1
        model.prefetcher.loaded += 1
        return model(batch).square().mean()

    step = trained(model, loss, [batch_of(0)], 0, above=4)
    assert step.strategy == "accumulate"
    assert model.shared[0] == model.prefetcher.loaded > 3


def test_an_update_that_a_custom_step_has_made_stands():
    def run(fails):
        model, array = network(), np.ones(4, np.float32)
        scale = nn.Parameter(torch.from_numpy(array))
        first, second = (torch.optim.Adam(each, 0.1) for each in ([scale], model.parameters()))
        model.wrapper = Helper(
            array=array, view=scale.detach(), optimizer=first, state=first.state, param_groups=first.param_groups
        )

        @autobatch.custom_step(model, first, second)
        def step(batch):
            for optimizer, loss in ((first, lambda: scale.square().sum()), (second, lambda: model(batch).std())):
                loss().backward()
                optimizer.step()
                optimizer.zero_grad()

        with inject_oom(model[1].second if fails else nn.Identity()) as fault:
            step(batch_of(0))
        assert fault.fired == fails
        return scale.detach(), first.state_dict()["state"]

    assert_identical(run(True), run(False))


def halve_an_array(batch):
    batch["x"] *= 0.5
    return torch.from_numpy(batch["x"])


def halve_through_a_tensor(batch):
    return torch.from_numpy(batch["x"]).mul_(0.5)


def halve_an_attribute(batch):
    batch.x = batch.x * 0.5
    return batch.x


def halve_each_samples_attribute(batch):
    return torch.stack(list(map(halve_an_attribute, batch)))


BATCHES = {
    halve_an_array: lambda seed: {"x": batch_of(seed).numpy()},
    halve_through_a_tensor: lambda seed: {"x": batch_of(seed).numpy()},
    halve_an_attribute: lambda seed: Helper(x=batch_of(seed)),
    halve_each_samples_attribute: lambda seed: [Helper(x=row) for row in batch_of(seed, 300)],
}


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("change", BATCHES)
def test_a_batch_that_the_step_changes_is_put_back(change, failing_step):
    def run(failing_step):
        model = network()
        trained(model, lambda batch: model(change(batch)).square().mean(), map(BATCHES[change], range(3)), failing_step)
        return weights(model)

    assert_within_rounding(run(failing_step), run(None))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_batch_of_graphs_whose_features_the_step_replaces():
    from torch_geometric import data

    def run(failing_step):
        model, graphs = network(), [data.Data(batch_of(seed, 3)) for seed in range(8)]
        batches = [data.Batch.from_data_list(graphs) for _ in range(3)]
        trained(model, lambda batch: model(halve_an_attribute(batch)).square().mean(), batches, failing_step, above=12)
        return weights(model)

    assert_within_rounding(run(2), run(None))


@pytest.mark.parametrize(
    ("batch", "rows_of", "warning", "error"),
    [
        (lambda: Helper(x=batch_of(0)), lambda batch: batch.x.mul_(0.5), "changes batch in place", "after changing"),
        (lambda: iter([batch_of(0)]), lambda batch: torch.cat([*batch]), "batch is an iterator", "partly used up"),
    ],
)
def test_a_batch_that_cannot_be_put_back_is_not_run_again(batch, rows_of, warning, error):
    model = network()
    step = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.1))(lambda x: model(rows_of(x)).std())
    with logged() as log:
        step(batch())
    assert warning in log[0]
    before = copy.deepcopy(weights(model))
    with inject_oom(model), pytest.raises(autobatch.AutobatchError, match=error):
        step(batch())
    assert_identical(weights(model), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.data.mul_(0.5),
        lambda x: setattr(x, "data", x.data * 0.5),
        lambda x: np.multiply(x.numpy(), 0.5, out=x.numpy()),
        None,
    ],
)
def test_a_write_to_the_batch_that_no_version_counter_shows_is_warned_of(change):
    def loss(batch):
        (change or torch.Tensor.numpy)(batch["x"])
        return F.mse_loss(model(batch["x"]), batch["x"])

    model = network()
    with logged() as log:
        trained(model, loss, [{"x": batch_of(0)}], 0, above=4)
    assert any("changes batch['x'] in place" in text for text in log) == (change is not None)


def test_objects_that_refer_to_each_other_keep_no_batch_alive():
    model = network()
    step = autobatch.train_step(model)(lambda batch: model(batch.x).std())
    shared, batch = Helper(), Helper(x=batch_of(0))
    shared.itself, batch.shared, rows = shared, shared, weakref.ref(batch.x)
    gc.disable()
    try:
        step(batch)
        del batch
        assert rows() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("holder", [SimpleNamespace, dict])
def test_a_count_goes_back_with_the_running_mean_beside_it(holder):
    model, statistics = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), holder(mean=torch.zeros(2), count=0)

    @autobatch.train_step(model)
    def step(rows):
        entries = statistics if holder is dict else vars(statistics)
        entries["count"] += 1
        entries["mean"] = entries["mean"].lerp(rows.mean(0), 1 / entries["count"])
        return model(rows - entries["mean"]).mean()

    batches = torch.randn(3, 8, 2)
    with inject_oom(model, after=1) as fault:
        for rows in batches:
            step(rows)
    entries = statistics if holder is dict else vars(statistics)
    assert (fault.fired, entries["count"]) == (1, 3)
    torch.testing.assert_close(entries["mean"], batches.mean((0, 1)))


@pytest.mark.filterwarnings("ignore::UserWarning")  # some of these are prototypes
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        lambda: torch.ones(3, device="meta"),
    ],
    ids=["sparse", "compressed", "nested", "meta"],
)
def test_an_object_may_hold_a_tensor_of_any_layout(make):
    model, rows, holder = nn.Linear(2, 2), torch.randn(8, 2), SimpleNamespace(tensor=(tensor := make()))

    def loss(rows):
        return model(rows).mean() * holder.tensor.dim()

    step = autobatch.train_step(model)(loss)
    with inject_oom(model, above=4) as fault:
        step(rows)
        assert autobatch.find_batch_size(model, [rows], step=loss) <= 4
    assert (fault.fired > 1, step.strategy, holder.tensor is tensor) == (True, "accumulate", True)
