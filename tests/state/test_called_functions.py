"""State in the variables of functions that a step reaches through attributes: methods, helpers and trainers' hooks."""

import copy
import gc
import importlib
import logging
import sys
import tempfile
import weakref
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients, logged, reset_accelerate, weights
from tests.guard.twins import batch_of, mlp

state, teacher = SimpleNamespace(), None


@pytest.fixture(autouse=True)
def fresh_globals():
    yield
    start()


def start():
    global teacher
    torch.manual_seed(0)
    state.centre, teacher = None, nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)).requires_grad_(False)


def centred_loss(outputs, batch):
    mean = outputs.detach().mean(0)
    state.centre = mean if state.centre is None else state.centre.lerp(mean, 0.5)
    return F.cross_entropy(outputs - 5 * state.centre + teacher(batch[0]), batch[1])


class Criterion:
    def __call__(self, outputs, batch):
        return centred_loss(outputs, batch)

    def compute(self, outputs, batch):
        return centred_loss(outputs, batch)

    @staticmethod
    def static(outputs, batch):
        return centred_loss(outputs, batch)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.criterion = mlp(), Criterion()

    def forward(self, inputs):
        return self.layers(inputs)

    def loss(self, batch):
        return self._loss(batch)

    def _loss(self, batch):
        return centred_loss(self(batch[0]), batch)

    def loss_of_helper(self, batch):
        return self.criterion.compute(self(batch[0]), batch)


criterion, utils = Criterion(), ModuleType("utils")
utils.loss = centred_loss
STEPS = {
    "method": lambda model: lambda batch: model.loss(batch),
    "bound method": lambda model: model.loss,
    "helper's method": lambda model: lambda batch: model.loss_of_helper(batch),
    "callable": lambda model: lambda batch: criterion(model(batch[0]), batch),
    "static method": lambda model: lambda batch: Criterion.static(model(batch[0]), batch),
    "Python module": lambda model: lambda batch: utils.loss(model(batch[0]), batch),
}


def result(model):
    return [*weights(model), state.centre, teacher[1].running_mean]


def train(name, *, searches=False, failing_call=None):
    start()
    model = Net()
    loss, optimizer = STEPS[name](model), torch.optim.SGD(model.parameters(), 0.1)
    step = autobatch.train_step(model, optimizer)(loss)
    if searches:
        autobatch.tune(model, [batch_of(4)], step=loss)
    for call in range(4):
        with inject_oom(model.layers[2], phase="backward", above=4 if call == failing_call else 8) as fault:
            step(batch_of(8, call))
        assert bool(fault.fired) == (call == failing_call)
    assert not step.stats.inexact_steps
    return result(model)


@pytest.mark.parametrize("disturbance", [{"searches": True}, {"failing_call": 0}, {"failing_call": 2}], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_it_moves_once_for_each_batch(name, disturbance):
    assert_within_rounding(train(name, **disturbance), train(name))


def in_a_package(model, package):
    def loss(batch):
        outputs = model(batch[0])
        mean = outputs.detach().mean(0)
        package.store.centre = mean if package.store.centre is None else package.store.centre.lerp(mean, 0.5)
        package.history.append(mean)
        return F.cross_entropy(outputs - 5 * package.store.centre + package.teacher(batch[0]), batch[1])

    return loss


@pytest.mark.parametrize("disturbed_call", ["search", 0, 2])
def test_so_do_the_variables_of_another_file(disturbed_call):
    results = []
    for disturbed in (disturbed_call, None):
        start()
        model, package = mlp(), ModuleType("package")
        package.store, package.teacher, package.history = ModuleType("package.store"), teacher, []
        package.store.centre, loss = None, in_a_package(model, package)
        step = autobatch.train_step(model, torch.optim.SGD(model.parameters(), 0.1))(loss)
        if disturbed == "search":
            autobatch.tune(model, [batch_of(4)], step=loss)
            package.history.clear()  # a search leaves logs alone
        for call in range(4):
            with inject_oom(model[2], phase="backward", above=4 if call == disturbed else 8) as fault:
                step(batch_of(8, call))
            assert bool(fault.fired) == (call == disturbed)
        results.append([*weights(model), package.store.centre, teacher[1].running_mean, *package.history])
    assert_within_rounding(*results)


def test_a_file_that_the_step_imports_keeps_its_variables(tmp_path, monkeypatch):
    (tmp_path / "tables.py").write_text("import torch\nscale = torch.full((3,), 2.0)\n")
    package, model = ModuleType("late"), mlp()
    package.__path__ = [str(tmp_path)]

    def loss(model, batch):
        importlib.import_module("late.tables")
        return F.cross_entropy(model(batch[0]) * package.tables.scale, batch[1])

    plain, step = copy.deepcopy(model), autobatch.train_step(model)(lambda batch: loss(model, batch))
    monkeypatch.setitem(sys.modules, "late", package)
    try:
        with inject_oom(model[2], phase="backward", above=4) as fault:
            step(batch_of(8))
        loss(plain, batch_of(8)).backward()
    finally:
        del sys.modules["late.tables"]
    assert (fault.fired, step.strategy) == (1, "accumulate")
    assert_within_rounding(gradients(model), gradients(plain))


class Taught(nn.Module):
    def forward(self, inputs):
        return inputs + teacher(inputs.repeat(1, 2)[:, :5])


def test_a_module_that_only_an_inner_forward_names_may_be_replaced():
    global teacher
    start()
    model = nn.Sequential(mlp(), Taught())
    step = autobatch.train_step(model)(lambda batch: model(batch[0]).square().mean())
    step(batch_of(8))
    first, teacher = weakref.ref(teacher), copy.deepcopy(teacher)
    with inject_oom(model[0], phase="backward") as fault:
        step(batch_of(8))
    gc.collect()
    assert (fault.fired, teacher[1].num_batches_tracked, first()) == (1, 2, None)


def under_lightning(model, how):
    import lightning

    from autobatch.lightning import AutoBatch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return centred_loss(self.net(batch[0]), batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [] if how == "plain" else [AutoBatch(max_batch_size=8, keep_batch_size=how == "retried")]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(Module(), DataLoader(TensorDataset(*batch_of(32)), 8))


def under_transformers(model, how):
    import transformers

    from autobatch.transformers import attach

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return centred_loss(model(inputs["x"]), (inputs["x"], inputs["labels"]))

    options = {"learning_rate": 0.1, "optim": "sgd", "use_cpu": True, "remove_unused_columns": False, "report_to": []}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, disable_tqdm=True, **options)
        trainer = Trainer(
            model, arguments, train_dataset=[{"x": x, "labels": y} for x, y in zip(*batch_of(32), strict=True)]
        )
        if how != "plain":
            attach(trainer, **({"find_batch_size": True, "max_batch_size": 8} if how == "searched" else {}))
        try:
            trainer.train()
        finally:
            reset_accelerate()


@pytest.mark.parametrize("how", ["searched", "retried"])
@pytest.mark.parametrize("fit", [under_lightning, under_transformers])
def test_the_same_holds_in_a_trainers_step(fit, how):
    results = []
    for each in (how, "plain"):
        start()
        model = mlp()
        with inject_oom(model[2], phase="backward", above=4 if each == "retried" else 8) as fault:
            fit(model, each)
        assert bool(fault.fired) == (each == "retried")
        results.append(result(model))
    assert_within_rounding(*results)


class SetUpOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.setup = mlp(), SimpleNamespace(is_done=False)
        self.register_buffer("scale", torch.ones(()))

    def loss(self, batch):
        if not self.setup.is_done:
            self.scale.mul_(3)
            self.setup.is_done = True
        return F.cross_entropy(self.layers(batch[0]) * self.scale, batch[1])


@pytest.mark.parametrize("searches", [False, True])
def test_a_flag_in_a_modules_object_goes_back_with_what_it_stands_for(searches):
    model = SetUpOnce()
    step = autobatch.train_step(model)(model.loss)
    if searches:
        with logged(logging.WARNING) as log:
            autobatch.tune(model, [batch_of(4)], step=model.loss)
        assert log == []
    with inject_oom(model.layers[2], above=8 if searches else 4) as fault:
        step(batch_of(8))
    assert (bool(fault.fired), model.scale, step.stats.inexact_steps) == (not searches, 3, 0)
