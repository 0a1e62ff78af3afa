"""The callback, under real Trainers."""

import copy
import functools
import gc
import importlib
import logging
import os
from contextlib import nullcontext
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.lightning import AutoBatch
from autobatch.testing import inject_oom
from tests.checks import assert_identical, assert_within_rounding, logged, oom, seed_everything, weights
from tests.rigs import card, referee
from tests.workloads import Images, MiB

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def data(rows=48):
    generator = torch.Generator().manual_seed(rows)
    return TensorDataset(torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator))


class Classifier:
    """For either package. Runs out of memory above `limit` rows."""

    def __init__(self, limit=None, dropout=0.0, width=16):
        super().__init__()
        seed_everything(0)
        self.net = nn.Sequential(nn.Linear(5, width), nn.Dropout(dropout), nn.Tanh(), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.limit = limit

    def on_train_epoch_start(self):
        self.rows_seen = []

    def scores(self, inputs):
        scores = self.net(inputs)
        if self.limit is not None and len(inputs) > self.limit:
            raise oom()
        return scores

    def training_step(self, batch, batch_idx):
        self.rows_seen.append(len(batch[0]))
        self.log("mean input", batch[0].mean(), on_epoch=True)
        self.log("rows", float(len(batch[0])), reduce_fx="sum", on_epoch=True, batch_size=len(batch[0]))
        self.accuracy.update(batch[0][:, :3], batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        loss = F.cross_entropy(self.scores(batch[0]), batch[1])
        self.log_dict({"loss": loss}, on_epoch=True)
        return {"loss": loss, "inputs": batch[0]}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("validation loss", F.cross_entropy(self.scores(batch[0]), batch[1]))

    def test_step(self, batch):
        self.validation_step(batch, 0)

    def predict_step(self, batch):
        return self.scores(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.trainer.model.parameters(), 0.1, momentum=0.9)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Module(Classifier, pl.LightningModule):
    pass


class Recorder(pl.loggers.Logger):
    name = version = "recorder"

    def __init__(self):
        super().__init__()
        self.rows, self.hyperparameters = [], {}

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, params):
        self.hyperparameters.update(params)


def trainer_with(*callbacks, package=pl, **options):
    quiet = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "logger": False,
    }
    return package.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **options}, callbacks=list(callbacks))


def loader(batch_size=1, rows=48, **options):
    return DataLoader(data(rows), batch_size, **options)


def outcome(trainer):
    return {
        "weights": weights(trainer.strategy.model),
        "steps": (trainer.global_step, trainer.estimated_stepping_batches, trainer.num_val_batches),
        "metrics": dict(trainer.callback_metrics),
    }


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(data(), batch_sampler=Blocks(self.hparams.batch_size))


class Blocks:
    """A batch sampler that only its owner can rebuild."""

    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return (block.tolist() for block in torch.randperm(48).split(self.batch_size))

    def __len__(self):
        return -(-48 // self.batch_size)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("source", ["argument", "method"])
def test_the_run_equals_one_given_the_size_by_hand(package, source):
    lightning = importlib.import_module(package)
    callback = importlib.import_module(f"autobatch.{package.partition('.')[0]}").AutoBatch()
    results = []
    for batch_size, callbacks in ((10, []), (1, [callback])):
        module = type("Module", (Classifier, lightning.LightningModule), {})(limit=10, dropout=0.3)
        train = loader(batch_size, shuffle=True, generator=torch.Generator().manual_seed(1))
        if source == "method":
            type(module).train_dataloader = lambda _, size=batch_size: loader(size, shuffle=True)
        trainer = trainer_with(*callbacks, package=lightning)
        trainer.fit(module, train if source == "argument" else None, loader(4, rows=12))
        results.append(outcome(trainer))
    assert (callback.batch_size, callback.report.limited_by) == (10, "out_of_memory")
    assert_identical(*results)


def test_a_hyperparameter_is_updated_and_logged():
    results = []
    for batch_size, callbacks in ((10, []), (1, [AutoBatch()])):
        trainer = trainer_with(*callbacks, logger=(recorder := Recorder()), limit_val_batches=0)
        trainer.fit(Module(limit=10), datamodule := Data(batch_size))
        results.append(outcome(trainer))
    assert datamodule.hparams.batch_size == recorder.hyperparameters["batch_size"] == 10
    assert_identical(*results)


def test_trials_reach_nothing_else(tmp_path):
    records = []
    for batch_size, callbacks in ((10, []), (1, [AutoBatch()])):
        calls, folder = [], tmp_path / str(batch_size)
        hooks = "on_train_start on_train_batch_start on_before_backward on_before_optimizer_step on_validation_end"
        spy = pl.callbacks.LambdaCallback(**{hook: lambda *_, h=hook, c=calls: c.append(h) for hook in hooks.split()})
        trainer = trainer_with(
            *callbacks,
            spy,
            logger=(recorder := Recorder()),
            log_every_n_steps=1,
            enable_checkpointing=True,
            default_root_dir=folder,
        )
        trainer.fit(module := Module(limit=10), loader(batch_size), loader(4, rows=8))
        rows = [row for row in recorder.rows if "autobatch/recoveries" not in row]
        records.append((calls, rows, module.rows_seen, sorted(path.name for path in folder.rglob("*"))))
    assert records[0] == records[1]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 1e-5),
        ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, 1e-5),
        ({"precision": "bf16-mixed"}, 2e-2),
        ({"plugins": "scaler", "accumulate_grad_batches": 3, "gradient_clip_val": 0.1}, 5e-3),
    ],
)
def test_a_late_failure_changes_neither_the_update_nor_the_metrics(options, share):
    results = []
    for is_guarded in (False, True):
        if "plugins" in options:
            options = {
                **options,
                "plugins": pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0)),
            }
        outputs, recorder, module, train = [], Recorder(), Module(), loader(11)
        spy = pl.callbacks.LambdaCallback(on_train_batch_end=lambda _, __, output, *___, o=outputs: o.append(output))
        trainer = trainer_with(
            *[AutoBatch(keep_batch_size=True)] * is_guarded, spy, logger=recorder, log_every_n_steps=1, **options
        )
        with inject_oom(module.net[0], phase="backward", above=4, after=1) if is_guarded else nullcontext() as fault:
            trainer.fit(module, train)
        assert trainer.train_dataloader is train
        assert sum(module.rows_seen) == 48
        results.append((weights(module), [row for row in recorder.rows if "autobatch/recoveries" not in row], outputs))
    assert_within_rounding(results[1][0], results[0][0], share)
    torch.testing.assert_close(results[1][1:], results[0][1:], rtol=share, atol=share)
    own = [row for row in recorder.rows if "autobatch/recoveries" in row]
    assert [row["autobatch/micro_batch_size"] for row in own[:2]] == [11, 3]
    assert own[-1]["autobatch/recoveries"] == fault.fired >= 2


def test_validation_is_guarded_with_a_size_of_its_own():
    results = []
    for callbacks in ([], [AutoBatch(batch_size=4)]):
        trainer = trainer_with(*callbacks)
        trainer.fit(Module(limit=5 if callbacks else None), loader(4), loader(19))
        results.append(outcome(trainer))
    torch.testing.assert_close(*results)
    guards = callbacks[0].state_dict()["guards"]
    assert (guards["fit"]["stats"]["recoveries"], guards["validate"]["stats"]["split_steps"]) == (0, 8)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_each_stage_works_alone(stage):
    callback = AutoBatch()
    expected = getattr(trainer_with(), stage)(Module(), loader(7))
    assert_identical(getattr(trainer_with(callback), stage)(Module(limit=7), loader()), expected)
    assert callback.batch_size == 7
    guarded = getattr(trainer_with(AutoBatch(keep_batch_size=True)), stage)(Module(limit=3), loader(7))
    torch.testing.assert_close(guarded, expected)


def test_several_loaders():
    class Paired(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step([torch.cat(pair) for pair in zip(*batch.values(), strict=True)], batch_idx)

    trainer = trainer_with(callback := AutoBatch(), max_epochs=1)
    trainer.fit(module := Paired(limit=12), {"a": loader(), "b": loader()})
    assert (callback.batch_size, module.rows_seen) == (6, [12] * 8)
    trainer.validate(module, [loader(rows=3), loader()])
    assert (callback.batch_size, trainer.num_val_batches) == (6, [1, 4])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 10), ({"batch_size": 4}, 4), ({"max_batch_size": 6}, 6), ({"keep_batch_size": True}, 1)],
)
def test_a_resumed_run_keeps_its_size_unless_told_otherwise(options, expected, tmp_path):
    whole = trainer_with(
        AutoBatch(), pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), enable_checkpointing=True
    )
    whole.fit(Module(limit=10), loader())
    resumed = trainer_with(callback := AutoBatch(**options))
    resumed.fit(Module(), loader(), ckpt_path=tmp_path / "epoch=0.ckpt", weights_only=True)
    assert (resumed.train_dataloader.batch_size, callback.report) == (expected, None)
    assert callback.state_dict()["guards"]["fit"]["stats"]["steps"] == 5 + -(-48 // expected)
    if not options:
        assert_identical(outcome(resumed)["weights"], outcome(whole)["weights"])


def test_manual_optimization_is_searched_and_told_what_is_not_guarded():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx)["loss"])
            self.optimizers().step()
            self.lr_schedulers().step()

    results = []
    for batch_size, callbacks in ((10, []), (1, [AutoBatch()])):
        with logged() as log:
            (trainer := trainer_with(*callbacks)).fit(Manual(limit=10), loader(batch_size))
        results.append(outcome(trainer))
    assert "does not guard training_step" in log[0]
    assert_identical(*results)


def test_class_weights_and_a_skipped_batch_need_no_word_from_the_user():
    class Weighted(Module):
        def training_step(self, batch, batch_idx):
            return (
                F.cross_entropy(self.scores(batch[0]), batch[1], torch.tensor([1.0, 2, 3])) if batch_idx % 3 else None
            )

    trainer_with().fit(plain := Weighted(), loader(8))
    trainer_with(callback := AutoBatch(batch_size=8)).fit(guarded := Weighted(limit=4), loader())
    stats = callback.state_dict()["guards"]["fit"]["stats"]
    assert (stats["split_steps"] >= 8, stats["inexact_steps"]) == (True, 0)
    assert_within_rounding(weights(guarded), weights(plain))


@pytest.mark.parametrize("error", [None, KeyError("in the search"), KeyError("in training"), oom()])
def test_every_patch_is_taken_back(error):
    trainer, module = trainer_with(AutoBatch(max_batch_size=8)), Module()
    patched = (
        trainer.strategy,
        trainer.fit_loop._data_source,
        trainer.fit_loop.epoch_loop.automatic_optimization,
        trainer._checkpoint_connector,
        module,
    )

    def fail(*_):
        if error is not None and ("search" in str(error) or trainer.global_step == 1):
            raise copy.copy(error)

    module.on_before_optimizer_step = fail
    expected = autobatch.UpdateInterruptedError if isinstance(error, RuntimeError) else KeyError
    with pytest.raises(expected) if error else nullcontext():
        trainer.fit(module, loader(), loader(4))
    assert not [name for each in patched for name, value in vars(each).items() if isinstance(value, functools.partial)]
    assert "log" not in vars(module)
    assert len(trainer.callbacks) == 1


def test_a_lightning_whose_private_names_have_moved_is_refused_at_start_up():
    trainer = trainer_with(AutoBatch())
    with mock.patch.object(type(trainer.fit_loop.epoch_loop.automatic_optimization), "_make_closure"):
        del type(trainer.fit_loop.epoch_loop.automatic_optimization)._make_closure
        with pytest.raises(autobatch.UnsupportedError, match=r"_make_closure.*moved"):
            trainer.fit(Module(), loader())


@pytest.mark.parametrize("options", [{"headroom": 2}, {"batch_size": 0}, {"speed": 1}, {"mode": "eval"}, {"weight": 3}])
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(autobatch.InvalidArgumentError, match=next(iter(options))):
        AutoBatch(**options)


@pytest.mark.referee
@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_size_found_under_a_real_limit_needs_no_recovery(accumulated):
    module, train = Module(width=2048), loader(rows=3000)
    gc.collect()
    with referee.capacity(capacity := referee.live() + 8 * MiB):
        trainer = trainer_with(callback := AutoBatch(), max_epochs=1, accumulate_grad_batches=accumulated)
        peak = referee.peak_of(lambda: trainer.fit(module, train))
    assert 100 < callback.batch_size < 1000
    assert peak > 0.9 * capacity
    assert callback.state_dict()["guards"]["fit"]["stats"]["recoveries"] == 0


class Wide(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 256, 1), nn.GELU(), nn.Conv2d(256, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.cuda
@pytest.mark.whole_card
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_on_the_gpu_a_neighbour_arrives_after_the_search(precision):
    taken = []

    def arrive(trainer, *_):
        if trainer.global_step == 2:
            torch.cuda.empty_cache()
            taken.append(torch.empty(card.GiB, dtype=torch.uint8, device="cuda"))

    callback = AutoBatch()
    trainer = trainer_with(
        callback,
        pl.callbacks.LambdaCallback(on_train_batch_end=arrive),
        accelerator="cuda",
        devices=1,
        max_steps=4,
        precision=precision,
    )
    trainer_with(accelerator="cuda", devices=1, max_steps=1, precision=precision).fit(
        Wide(), DataLoader(Images(32), 64)
    )
    with card.leaving(2 * card.GiB):
        trainer.fit(Wide(), DataLoader(Images(32)))
    stats = callback.state_dict()["guards"]["fit"]["stats"]
    assert callback.report.peak_bytes > 0.8 * 2 * card.GiB
    assert (stats["steps"], stats["split_steps"]) == (4, 2)


class Started(LightningEnvironment):
    """The test's ranks are running already."""

    creates_processes_externally = True

    def teardown(self):
        pass


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        wrap = torch.distributed.fsdp.FullyShardedDataParallel
        return wrap(model, device_id=torch.device("cpu"), **self.kwargs)


class Sharded(Module):
    def configure_model(self):
        for layer in (self.net[0], self.net[3], self.net):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


class Split(Module):
    def configure_model(self):
        plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
        parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def distributed(name, *callbacks, **options):
    strategy = {
        "ddp": DDPStrategy,
        "fsdp1": lambda: FsdpOnCpu(auto_wrap_policy={nn.Linear}),
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        "tensor": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
    }[name]()
    trainer = trainer_with(*callbacks, strategy=strategy, devices=2, plugins=Started(), **options)
    return trainer, {"fsdp2": Sharded, "tensor": Split}.get(name, Module)()


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp1", "fsdp2", "tensor"])
@mock.patch.dict(os.environ)
def test_one_rank_is_tighter_and_later_fails_alone(name):
    results = []
    for batch_size, callbacks in ((5, []), (1, [AutoBatch()])):
        trainer, module = distributed(name, *callbacks, accumulate_grad_batches=2)
        module.limit = 5 if dist.get_rank() else 9

        def tighten(module=module, trainer=trainer, is_guarded=bool(callbacks)):
            module.rows_seen = []
            module.limit = 2 if is_guarded and trainer.current_epoch and dist.get_rank() else module.limit

        module.on_train_epoch_start = tighten
        trainer.fit(module, loader(batch_size, shuffle=True), loader(4, rows=16))
        results.append(outcome(trainer))
    assert callbacks[0].batch_size == 5
    has_recovered = {
        stage: bool(each["stats"]["recoveries"]) for stage, each in callbacks[0].state_dict()["guards"].items()
    }
    assert has_recovered == {"fit": True, "validate": name != "ddp" or dist.get_rank() == 1}  # DDP evaluates alone
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
@mock.patch.dict(os.environ)
def test_a_sharded_run_resumes_with_its_size_and_schedule(tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole, module = distributed("fsdp2", AutoBatch(max_batch_size=5), saving, enable_checkpointing=True)
    whole.fit(module, loader())
    resumed, module = distributed("fsdp2", callback := AutoBatch())
    resumed.fit(module, loader(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert (callback.batch_size, callback.report) == (5, None)
    assert_identical(outcome(resumed)["weights"], outcome(whole)["weights"])


class Annealer:
    def __init__(self):
        self.steps = 0

    def __call__(self):
        self.steps += 1
        return min(self.steps / 10, 1)


class Annealed(Module):
    def __init__(self, temperature=2.0):
        super().__init__()
        self.save_hyperparameters()
        self.annealer, self.encoder = Annealer(), nn.Sequential(nn.Linear(5, 5), nn.Tanh())

    def training_step(self, batch, batch_idx):
        self.hparams.temperature *= 0.9
        scale = self.annealer() / self.hparams.temperature
        return F.cross_entropy(self.scores(self.encoder(batch[0])) * scale, batch[1])


def test_helper_objects_and_hyperparameters_move_once_for_each_batch():
    plain, module = Annealed(), Annealed()
    trainer_with().fit(plain, loader(12))
    with inject_oom(module.encoder[0], above=4) as fault:
        trainer_with(AutoBatch(keep_batch_size=True, exact=True)).fit(module, loader(12))
    assert fault.fired
    assert (module.annealer.steps, module.hparams.temperature) == (8, plain.hparams.temperature)
    assert_within_rounding(weights(module), weights(plain))
