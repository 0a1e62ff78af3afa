import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import autobatch
from autobatch.memory.backends import memory_of
from autobatch.testing import inject_oom
from tests.checks import logged
from tests.distributed.test_guard import on_rank
from tests.distributed.wrapping import batch_for, build
from tests.rigs import referee
from tests.workloads import SMALL


def search(path, model=None, columns=4, **options):
    return autobatch.tune(model or nn.Linear(4, 2), DataLoader(torch.ones(40, 3, columns)), cache=path, **options)


def is_hit(report):
    return len(report.trials) == 1 and "from the cache" in report.notes[-1]


def test_a_hit_is_confirmed_by_one_trial(tmp_path):
    path = tmp_path / "new folder" / "sizes.json"
    first, second = search(path), search(str(path))
    assert (is_hit(first), is_hit(second)) == (False, True)
    assert (second.batch_size, second.trials[0].batch_size, second.breakdown) == (40, 40, first.breakdown)
    assert [each.name for each in path.parent.iterdir()] == ["sizes.json"]


def test_a_hit_that_no_longer_fits_is_replaced(tmp_path):
    model = nn.Linear(4, 2)
    search(tmp_path / "c", model)
    with inject_oom(model, above=9):
        assert search(tmp_path / "c", model).batch_size == 9
        assert is_hit(search(tmp_path / "c", model))


@pytest.mark.referee
def test_an_answer_from_a_crowded_device_is_not_kept_once_there_is_room(tmp_path):
    work, sizes = SMALL["gru"][0](), []
    for share in (0.5, 0.5, 1):
        with referee.capacity(referee.live() + int(share * SMALL["gru"][1])):
            sizes.append(autobatch.tune(work.model, work.loader(), cache=tmp_path / "c"))
    assert [is_hit(report) for report in sizes] == [False, True, False]
    assert sizes[2].batch_size > 1.9 * sizes[0].batch_size


def test_a_hit_that_now_needs_far_less_is_replaced(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(4)))

    def tune():
        return autobatch.tune(model, DataLoader(torch.ones(20_000, 16)), memory_limit=limit, cache=tmp_path / "c")

    limit = memory_of(torch.device("cpu")).in_use_bytes() + 16 * 2**20
    before = [tune(), tune()]
    autobatch.checkpoint_activations(model)
    after = [tune(), tune()]
    assert list(map(is_hit, before + after)) == [False, True, False, True]
    assert after[0].batch_size > 1.5 * before[0].batch_size


def test_whatever_changes_memory_changes_the_key(tmp_path):
    path, model = tmp_path / "c", nn.Linear(4, 2)
    searches = [
        lambda: search(path, model),
        lambda: search(path, nn.Linear(4, 3)),
        lambda: search(path, nn.Linear(4, 2).double(), step=lambda batch: None),
        lambda: search(path, nn.Linear(5, 2), columns=5),
        lambda: autobatch.tune(model, DataLoader(torch.ones(40, 9, 4)), cache=path),
        lambda: search(path, model, step=lambda batch: model(batch).sum()),
        lambda: search(path, model, step=lambda batch: model(batch).exp().sum()),
        lambda: search(path, model, optimizer=torch.optim.SGD(model.parameters())),
        lambda: search(path, model, optimizer=torch.optim.SGD(model.parameters(), momentum=0.9)),
        lambda: search(path, model, mode="eval"),
        lambda: search(path, model, headroom=0.2),
        torch.autocast("cpu")(lambda: search(path, model)),
        mock.patch("torch.__version__", "9.9")(lambda: search(path, model)),
    ]
    assert not any(is_hit(each()) for each in searches)
    assert all(is_hit(each()) for each in searches)
    assert is_hit(search(path, model, optimizer=torch.optim.SGD(model.parameters(), lr=7)))


@pytest.mark.parametrize(
    "content", [b"", b'{"format_version": 1, "repo', b"\0" * 99, b'{"format_version": 1, "reports": 3}']
)
def test_a_damaged_file_is_a_warning_and_a_fresh_search(content, tmp_path):
    (path := tmp_path / "c").write_bytes(content)
    with logged() as log:
        assert search(path).batch_size == 40
    assert "cannot be read" in log[0]
    assert is_hit(search(path))


@pytest.mark.parametrize("content", ['{"format_version": 2, "reports": {}}', '{"my": "settings"}', "[1]", "my notes"])
def test_a_newer_or_foreign_file_is_not_overwritten(content, tmp_path):
    (path := tmp_path / "c").write_text(content)
    assert search(path).batch_size == 40
    assert path.read_text() == content


def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path):
    search(path := tmp_path / "c")
    before = path.read_text()
    with mock.patch("os.replace", side_effect=OSError("disk full")), logged() as log:
        assert search(path, mode="eval").batch_size == 40
    assert "could not be written" in log[0]
    assert path.read_text() == before


@pytest.mark.ranks(2)
def test_ranks_share_one_entry_and_any_of_them_can_refute_it(tmp_path):
    model, net, _ = build("fsdp2")
    path, loader = tmp_path / f"seen by rank {dist.get_rank()}", DataLoader(batch_for(0, 20))
    reports = [autobatch.tune(model, loader, cache=path) for _ in range(2)]
    assert [is_hit(report) for report in reports] == [False, True]
    with on_rank(1, net.head, above=9):
        assert autobatch.find_batch_size(model, loader, cache=path) == 9
    assert len(json.loads(path.read_text())["reports"]) == 1 if dist.get_rank() == 0 else not path.exists()
