"""Containers that are saved side by side each come back as they were, whatever happens to their neighbours."""

from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from autobatch.state.containers import SavedContainers

# Some are equal without being the same, and some cannot be compared at all.
VALUES = [1, 1.0, True, None, "a", torch.ones(1), torch.ones(2), np.ones(2), []]
KEYS = ["a", "b", 0, torch.ones(2)]
MAPPINGS = [dict, OrderedDict, Counter, partial(defaultdict, list)]
entries = st.lists(st.tuples(*(st.integers(0, len(each) - 1) for each in (KEYS, VALUES))), max_size=5)
cases = st.lists(
    st.tuples(st.sampled_from([*MAPPINGS, list, set, partial(deque, maxlen=3)]), entries, st.none() | entries)
)


def fill(container, entries):
    container.clear()
    for key, value in entries:
        if isinstance(container, dict):
            container[KEYS[key]] = VALUES[value]
        elif isinstance(container, set):
            container.add(KEYS[key])
        else:
            container.append(VALUES[value])
    return container


def identities(container):
    if isinstance(container, dict):
        return [(id(key), id(value)) for key, value in container.items()]
    return (set if isinstance(container, set) else list)(map(id, container))


@given(cases, st.integers(0, 4))
def test_any_change_is_seen_and_undone(cases, split):
    containers, saved = [fill(kind(), before) for kind, before, _ in cases], SavedContainers()
    saved.add(containers[:split])
    saved.add(containers[split:])
    expected = list(map(identities, containers))
    for _ in range(2):
        for container, (_, _, after) in zip(containers, cases, strict=True):
            if after is not None:
                fill(container, after)
        changed = {id(each) for each, before in zip(containers, expected, strict=True) if identities(each) != before}
        assert {id(container) for container, _ in saved.changed()} == changed
        saved.restore()
        assert list(map(identities, containers)) == expected


def test_an_item_that_moves_to_the_next_container_is_seen():
    first, second, ordered, saved = [1, 2], [3], OrderedDict(a=1, b=1), SavedContainers()
    saved.add([first, second, ordered])
    second.insert(0, first.pop())
    ordered.move_to_end("a")
    saved.restore()
    assert (first, second, list(ordered)) == ([1, 2], [3], ["a", "b"])
