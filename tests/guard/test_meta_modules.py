"""Modules on the meta device that a step can use all the same: templates, and weights that Accelerate offloads."""

import copy

import accelerate
import pytest
import torch
from torch import nn
from torch.func import functional_call

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients
from tests.rigs import card
from tests.workloads import MiB


def net(width=16):
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8)) for _ in range(3)))


def devices_of(model):
    return {each.device.type for each in model.parameters()}


def test_a_template_for_functional_call():
    model, rows = net(), torch.randn(16, 8)
    plain, template = copy.deepcopy(model), copy.deepcopy(model).to("meta")
    step = autobatch.train_step(model)(lambda x: functional_call(template, dict(model.named_parameters()), x).mean())
    with inject_oom(template[1], above=4) as fault:
        step(rows)
    plain(rows).mean().backward()
    assert (fault.fired > 0, step.strategy, devices_of(template)) == (True, "accumulate", {"meta"})
    assert_within_rounding(gradients(model), gradients(plain))


def test_an_offloaded_teacher():
    model, teacher, rows = net(), net().requires_grad_(False), torch.randn(16, 8)
    plain, targets = copy.deepcopy(model), teacher(rows)
    accelerate.cpu_offload(teacher, torch.device("cpu"))
    step = autobatch.train_step(model, exact=True)(lambda x: (model(x) - teacher(x)).square().mean())
    with inject_oom(model[1][1], above=4) as fault:
        step(rows)
    (plain(rows) - targets).square().mean().backward()
    assert (fault.fired > 0, devices_of(teacher)) == (True, {"meta"})
    assert_within_rounding(gradients(model), gradients(plain))


def test_a_model_that_is_partly_on_disk(tmp_path):
    model, rows = net(), torch.randn(16, 8)
    expected = model(rows).detach()
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "disk"}, "cpu", offload_dir=tmp_path)
    step = autobatch.infer_step(model, exact=True)(model)
    with inject_oom(model[1][1], above=4) as fault:
        torch.testing.assert_close(step(rows), expected)
    assert (fault.fired > 0, devices_of(model[1])) == (True, {"meta"})


@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.parametrize("device", [0, "cuda"])
def test_an_offloaded_model_is_sized_and_guarded_on_the_device_that_runs_it(device):
    model, rows = accelerate.cpu_offload(net(4096), device), torch.ones(50_000, 8)
    step = autobatch.infer_step(model, exact=True)(model)
    with card.leaving(512 * MiB):
        report = autobatch.tune(model, [rows], step=model, mode="eval")
        assert (report.device, report.limited_by) == ("cuda:0", "device_memory")
        step(rows[: report.batch_size])
        assert (step.strategy, step.stats.recoveries) == ("whole", 0)
        assert step(rows).shape == rows.shape
    assert (step.strategy, devices_of(model)) == ("accumulate", {"meta"})
