"""NumPy's scalars and arrays that torch cannot hold, such as the name that indexing an array of classes gives."""

import numpy as np
import pytest
import torch

import autobatch
from autobatch.testing import inject_oom
from tests.guard.twins import batch_of, mlp

TABLES = {
    "strings": np.array(["ox", "cat", "horse"]),
    "bytes": np.array([b"ox", b"cat", b"horse"]),
    "dates": np.array(["2020-01-01", "2021-01-01", "2022-01-01"], dtype="datetime64[D]"),
    "records": np.array([(1, 0.5), (2, 1.5), (3, 2.5)], dtype=[("id", "i4"), ("price", "f4")]),
    "big-endian rows": np.arange(6).reshape(3, 2).astype(">f4"),
}
each_table = pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)


def run_split(model, function, batch):
    step = autobatch.infer_step(model)(function)
    with inject_oom(model[2], above=4) as fault:
        output = step(batch)
    assert (fault.fired > 0, step.stats.inexact_steps) == (True, 0)
    return output, step.strategy


@each_table
def test_a_step_may_return_one_for_each_row(table):
    model, (inputs, _) = mlp(), batch_of(8)
    found, _ = run_split(model, lambda rows: [table[index] for index in model(rows).argmax(1).tolist()], inputs)
    assert np.array_equal(found, table[model(inputs).argmax(1).numpy()])


@each_table
def test_a_step_may_return_one_for_all_rows(table):
    model, (inputs, _) = mlp(), batch_of(8)
    (scores, first), _ = run_split(model, lambda rows: (model(rows), table[0]), inputs)
    torch.testing.assert_close(scores, model(inputs))
    assert np.array_equal(first, table[0])


@each_table
def test_a_list_of_them_is_split_with_the_rows(table):
    model, (inputs, labels) = mlp(), batch_of(8)
    given = [table[label] for label in labels.tolist()]

    def scores_of(batch):
        assert len(batch[0]) == len(batch[1])
        return model(batch[0])

    scores, strategy = run_split(model, scores_of, (inputs, given))
    torch.testing.assert_close(scores, model(inputs))
    assert strategy == "accumulate"
