"""State in any kind of container moves once for each batch: subclasses, the standard library's wrappers, long ones."""

import copy
import dataclasses
import heapq
import itertools
from argparse import Namespace
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Normal
from torch.utils.data import DataLoader

import autobatch
from tests.checks import assert_within_rounding, logged, weights
from tests.state.test_objects import Helper, batch_of, network, trained

LONG = 300


def floats(count):
    return [1 + index / count for index in range(count)]


class Meter(list):
    total = 0.0

    def append(self, value):
        super().append(value)
        self.total += value

    def extend(self, values):
        for value in values:
            self.append(2 * value)


class Window(deque):
    pass


class Seen(set):
    pass


class Averages(dict):
    decay = 1.0


class Recent(OrderedDict):
    def __getitem__(self, key):
        self.move_to_end(key)
        return super().__getitem__(key)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: float = 1.0


def append(items):
    items.append(0.9 * items[-1])
    return items[-1] + items[0] + getattr(items, "total", 0)


def slide(items):
    items.append(0.9 * items[-1])
    return items.pop(0) + items[-1]


def prepend(items):
    items.insert(0, 0.9 * items[0])
    return items[0] + items[-1]


def rotate(items):
    items.rotate()
    return items[0]


def push(items):
    heapq.heappush(items, 0.9 * items[0])
    return items[0] + items[-1]


def assign(container):
    container[1] *= 0.9
    return container[1]


def add_entry(table):
    table[len(table)] = 0.9 * table[len(table) - 1]
    return table[len(table) - 1]


def replace_oldest(table):
    newest = next(reversed(table))
    table[newest + 1] = 0.9 * table[newest]
    return table.pop(next(iter(table))) + table[newest]


def add_member(members):
    members.add(0.9 * min(members))
    return min(members)


def assign_with_decay(table):
    table.decay *= 0.9
    return assign(table) + table.decay


def append_inside(items):
    return append(items[0])


def decay(holder):
    object.__setattr__(holder, "value", 0.9 * holder.value)
    return holder.value


def function_with_a_value():
    def function():
        pass

    function.value = 1.0
    return function


def decay_keyword(function):
    function.keywords["value"] *= 0.9
    return function.keywords["value"]


def replacing(make, read):
    """An object whose attribute is replaced by a new value, made from the old one."""

    def replace(holder):
        holder.value = make(0.9 * read(holder.value))
        return read(holder.value)

    return lambda: SimpleNamespace(value=make(1.0)), replace


# How to make each, and a function that moves it on and returns a number that depends on all earlier moves.
KINDS = {
    "list subclass": (lambda: Meter(floats(3)), append),
    "list in a list subclass": (lambda: Meter([floats(3)]), append_inside),
    "deque subclass": (lambda: Window(floats(3), 3), append),
    "set subclass": (lambda: Seen(floats(3)), add_member),
    "dict subclass with an attribute": (lambda: Averages(enumerate(floats(3))), assign_with_decay),
    "dict subclass that reorders when read": (lambda: Recent(enumerate(floats(3))), assign),
    "UserDict": (lambda: UserDict(enumerate(floats(3))), assign),
    "UserList": (lambda: UserList(floats(3)), append),
    "ChainMap": (lambda: ChainMap({}, dict(enumerate(floats(3)))), assign),
    "Namespace": (lambda: Namespace(value=1.0), decay),
    "slots": (Slotted, decay),
    "a partial's keywords": (lambda: partial(dict, value=1.0), decay_keyword),
    "a function's attribute": (function_with_a_value, decay),
    "replaced object": replacing(lambda value: SimpleNamespace(value=value), lambda each: each.value),
    "replaced deque": replacing(lambda value: deque([value]), min),
    "replaced distribution": replacing(lambda value: Normal(value, 1.0), lambda each: float(each.mean)),
    "rotating deque": (lambda: deque(floats(7)), rotate),
    "list that is used up": (lambda: floats(40), list.pop),
    "dict that is used up": (lambda: dict(enumerate(floats(40))), lambda table: table.pop(next(iter(table)))),
    "dict that slides": (lambda: dict(enumerate(floats(3))), replace_oldest),
    "long dict that slides": (lambda: dict(enumerate(floats(LONG))), replace_oldest),
    "long list that is used up": (lambda: floats(LONG), list.pop),
    "long list that grows": (lambda: floats(LONG), append),
    "long list that slides": (lambda: floats(LONG), slide),
    "long list that grows at its start": (lambda: floats(LONG), prepend),
    "long list that is assigned to": (lambda: floats(LONG), assign),
    "long heap": (lambda: floats(LONG), push),
    "long full deque": (lambda: deque(floats(LONG), LONG), append),
    "long list subclass that grows": (lambda: Meter(floats(LONG)), append),
    "long dict that is assigned to": (lambda: dict(enumerate(floats(LONG))), assign),
    "long dict that grows": (lambda: dict(enumerate(floats(LONG))), add_entry),
    "long set": (lambda: set(floats(LONG)), add_member),
}


def on_the_model(model, container, move):
    model.held = container
    return lambda: move(model.held)


def in_a_closure(_, container, move):
    return lambda: move(container)


def in_an_object(_, container, move):
    run = SimpleNamespace(statistics=SimpleNamespace(held=container))
    return lambda: move(run.statistics.held)


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("place", [on_the_model, in_a_closure, in_an_object])
@pytest.mark.parametrize("kind", KINDS)
def test_a_retry_moves_it_once(kind, place, failing_step):
    def run(failing_step):
        make, move = KINDS[kind]
        advance = place(model := network(), make(), move)
        trained(model, lambda x: model(x * advance()).square().mean(), map(batch_of, range(4)), failing_step, above=4)
        return weights(model), advance()

    with logged() as log:
        (actual, value), (expected, expected_value) = run(failing_step), run(None)
    assert value == expected_value
    assert_within_rounding(actual, expected)
    assert not [text for text in log if text.startswith("The step changes")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_that_moves_it_is_not_chunked(kind):
    def run(failing_step):
        make, move = KINDS[kind]
        model = network()
        advance = model[0].each_call = on_the_model(model[0], make(), move)
        step = trained(model, lambda x: model(x).std(), map(batch_of, range(3)), failing_step, above=4)
        return advance(), step.stats.split_steps

    value, split_steps = run(1)
    assert (value, bool(split_steps)) == (run(None)[0], True)


@pytest.mark.parametrize("fails_before_the_move", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpointed_block_moves_it_once(kind, fails_before_the_move):
    make, move = KINDS[kind]
    model, plain = network(), make()
    advance = model[0].each_call = on_the_model(model[0], make(), move)

    def loss(batch):
        is_checkpointed = "forward" in vars(model[0])
        scores = model(batch.rows) if is_checkpointed or not fails_before_the_move else None
        if not is_checkpointed:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return scores.std()

    step = autobatch.train_step(model)(loss)
    for seed in range(2):
        step(SimpleNamespace(rows=batch_of(seed)))
    assert (step.strategy, advance()) == ("checkpoint", [move(plain) for _ in range(3)][-1])


@pytest.mark.parametrize("kind", [name for name, (make, _) in KINDS.items() if not callable(make())])
def test_a_search_puts_it_back(kind):
    """It does not follow functions."""
    make, move = KINDS[kind]
    advance, calls = on_the_model(model := network(), make(), move), []
    autobatch.find_batch_size(model, DataLoader(batch_of(0)), step=lambda x: calls.append(advance()) or model(x).std())
    assert len(calls) > 1
    assert advance() == move(make())


@pytest.mark.parametrize(("failing_step", "is_warned"), [(6, True), (9, False)])
def test_a_window_that_fills_up_later_is_found_before_an_error_or_warned_of(failing_step, is_warned):
    def run(failing_step):
        model, window = network(), deque(floats(LONG - 5), LONG)
        trained(model, lambda x: model(x * append(window)).std(), map(batch_of, range(10)), failing_step)
        return list(window)

    with logged() as log:
        actual = run(failing_step)
    assert any("changes a deque" in text and "may be made twice" in text for text in log) == is_warned
    assert (actual == run(None)) != is_warned


def test_a_long_container_that_is_only_read_or_caches_a_modules_masks_costs_no_accumulation():
    model, vocabulary = network(), dict(enumerate(floats(LONG)))
    model.masks = {-key: torch.ones(1) for key in range(LONG)}

    def loss(batch):
        if len(batch) == 3 * 7 and len(batch) not in model.masks:  # only a real micro-batch has that many rows
            model.masks[len(batch)] = model.masks[0]
        return model(batch * vocabulary[1]).square().mean()

    step = trained(model, loss, [batch_of(0, 42)], 0, above=21)
    assert (step.strategy, len(model.masks)) == ("accumulate", LONG + 1)


@pytest.mark.parametrize("place", [on_the_model, in_a_closure, in_an_object])
def test_a_float_that_the_analysis_runs_down_to_a_whole_number_is_seen_to_change(place):
    def count_down(holder):
        holder.value = max(0, holder.value - 1)
        return 1 + holder.value

    def run(failing_step):
        advance = place(model := network(), SimpleNamespace(value=2.5), count_down)
        trained(model, lambda x: model(x * advance()).square().mean(), map(batch_of, range(3)), failing_step, above=4)
        return weights(model)

    assert_within_rounding(run(0), run(None))


@pytest.mark.parametrize("place", [on_the_model, in_a_closure, in_an_object])
@pytest.mark.parametrize(
    ("make", "clear"),
    [
        (lambda: UserDict(features=torch.ones(1)), UserDict.clear),
        (lambda: Meter([torch.ones(1)]), list.clear),
        (lambda: SimpleNamespace(features=torch.ones(1)), lambda holder: vars(holder).update(features=None)),
    ],
)
def test_clearing_what_an_evaluation_has_left_costs_no_accumulation(make, clear, place):
    advance = place(model := network(), make(), clear)
    step = trained(model, lambda x: advance() or model(x).square().mean(), [batch_of(0)], 0, above=4)
    assert step.strategy == "accumulate"


def test_using_up_a_list_contradicts_the_users_weights():
    model, schedule = network(), [0.5] * 40
    step = autobatch.train_step(model, weight="rows", micro_batch_size=4)(lambda x: model(x * schedule.pop()).mean())
    with logged() as log:
        step(batch_of(0))
    assert step.stats.inexact_steps == 1
    assert any("uses up stored values" in text for text in log)


def test_a_connection_that_the_step_replaces_does_not_come_back():
    model, numbers = network(), itertools.count()
    model.client = Helper(connection=Helper(number=next(numbers), timeout=5.0))

    def loss(batch):
        model.client.connection = Helper(number=next(numbers), timeout=5.0)
        return model(batch).square().mean()

    step = trained(model, loss, [batch_of(0)], 0, above=4)
    assert (step.strategy, model.client.connection.number) == ("accumulate", next(numbers) - 1)


def test_a_block_changes_an_argument_with_slots_once():
    class Decaying(torch.nn.Linear):
        def forward(self, x, holder):
            return super().forward(x).tanh() * decay(holder)

    blocks, holder = torch.nn.ModuleList(Decaying(4, 4) for _ in range(2)), Slotted()
    plain = copy.deepcopy(blocks)
    with autobatch.checkpoint_activations(blocks, list(blocks)):
        blocks[1](blocks[0](batch_of(0), holder), holder).sum().backward()
    plain[1](plain[0](batch_of(0), other := Slotted()), other).sum().backward()
    assert holder == other
    assert_within_rounding(*([each.grad for each in model.parameters()] for model in (blocks, plain)))
