"""What a release stored must open whole in every later one. The files in stored/ are never edited, only added to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from torch import nn

import autobatch
from autobatch.lightning import AutoBatch
from autobatch.search.cache import Cache
from autobatch.testing import inject_oom

STORED = Path(__file__).parent / "stored"


def stored(name):
    return json.loads((STORED / name).read_text())


def migrated(state):
    """A step's state of version 1, as version 2 holds it."""
    strategy = "whole" if state["policy"]["failed_cost"] is None else "accumulate"
    return state | {
        "format_version": 2,
        "stats": state["stats"] | {"inexact_steps": 0},
        "strategy": strategy,
        "limits": {},
    }


def test_a_report():
    report = autobatch.Report.model_validate_json((STORED / "report-1.json").read_text())
    assert json.loads(report.model_dump_json()) == stored("report-1.json")
    assert (report.accumulation_steps, report.is_estimate) == (1, False)
    assert report.forecast(report.limit_bytes) == report.batch_size == 1241
    assert "expandable_segments" in str(report)


def test_an_estimate():
    report = autobatch.Report.model_validate_json((STORED / "report-2.json").read_text())
    assert json.loads(report.model_dump_json()) == stored("report-2.json")
    assert (report.is_estimate, report.accumulation_steps) == (True, 4)
    assert report.forecast(report.limit_bytes) == report.batch_size


def test_a_steps_state():
    model = nn.Linear(64, 1)
    step = autobatch.train_step(model)(lambda batch: model(batch).mean())
    step.load_state_dict(stored("step-1.json"))
    assert step.state_dict() == migrated(stored("step-1.json"))
    with inject_oom(model, above=4) as fault:
        step(torch.ones(16, 64))
    assert (step.micro_batch_size, step.stats.steps, fault.fired) == (4, 4, 0)


def test_a_steps_state_with_its_strategy():
    model = nn.Sequential(nn.Linear(64, 1))
    step = autobatch.train_step(model)(lambda batch: model(batch).std())
    step.load_state_dict(stored("step-2.json"))
    assert step.state_dict() == stored("step-2.json")
    with inject_oom(model[0], above=4) as fault:
        step(torch.randn(16, 64))
    assert (step.strategy, step.micro_batch_size, fault.fired) == ("chunk", 4, 0)


def test_the_callbacks_entry_in_a_checkpoint():
    callback = AutoBatch()
    callback.load_state_dict(stored("callback-1.json"))
    assert callback.state_key == "AutoBatch"
    guards = {stage: migrated(state) for stage, state in stored("callback-1.json")["guards"].items()}
    assert callback.state_dict() == stored("callback-1.json") | {"guards": guards}


def test_a_cache_keeps_its_entries_when_another_is_added(tmp_path):
    path = Path(shutil.copy(STORED / "cache-1.json", tmp_path))
    ((key, entry),) = stored("cache-1.json")["reports"].items()
    assert Cache(path, key).read().batch_size == 1241
    autobatch.find_batch_size(nn.Linear(2, 2), [torch.ones(3, 2)], cache=path)
    entries = json.loads(path.read_text())["reports"]
    assert (len(entries), entries[key]) == (2, entry)


def test_a_newer_format_is_refused():
    with pytest.raises(ValidationError, match="format_version"):
        autobatch.Report.model_validate(stored("report-1.json") | {"format_version": 99})
    for owner, name in ((AutoBatch(), "callback-1.json"), (autobatch.infer_step(nn.Identity())(print), "step-1.json")):
        with pytest.raises(autobatch.InvalidArgumentError, match="upgrade"):
            owner.load_state_dict(stored(name) | {"format_version": 99})
