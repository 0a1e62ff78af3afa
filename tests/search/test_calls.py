"""What `find_batch_size(model, loader)` makes of the models and steps that people have."""

import warnings

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import autobatch
from autobatch.testing import inject_oom
from tests.workloads import language_model

X = torch.randn(40, 4)


class Pairwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(4, 4, 3)

    def forward(self, left, right):
        return self.layer(left, right)


class Lit(lightning.LightningModule):
    def __init__(self, seen):
        super().__init__()
        self.layer, self.see = nn.Linear(4, 1), lambda what: seen.add(what)

    def training_step(self, batch, batch_idx):
        self.see("train")
        loss = self.layer(batch[0]).square().mean()
        self.log_dict({"loss": loss})
        return {"loss": loss}

    def validation_step(self, batch):
        self.see(f"validate with gradients {torch.is_grad_enabled()} in training {self.training}")
        self.layer(batch[0])

    def configure_optimizers(self):
        return {"optimizer": torch.optim.SGD(self.parameters(), 0.1)}


@pytest.mark.parametrize(
    ("model", "dataset", "stand_in"),
    [
        (nn.Linear(4, 3), X, "mean square."),
        (nn.Linear(4, 3), TensorDataset(X), "mean square."),
        (nn.Linear(4, 3), TensorDataset(X, torch.arange(40) % 3), "cross-entropy"),
        (nn.Linear(4, 1), TensorDataset(X, torch.arange(40) % 2), "mean square."),
        (nn.Linear(4, 4), TensorDataset(X, X), "mean square error"),
        (nn.Conv1d(4, 3, 1), TensorDataset(torch.randn(40, 4, 9), torch.ones(40, 9).long()), "cross-entropy"),
        (
            nn.LSTM(4, 3, batch_first=True),
            TensorDataset(torch.randn(40, 9, 4), torch.ones(40, 9).long()),
            "cross-entropy",
        ),
        (Pairwise(), TensorDataset(X, X), "mean square."),
        (Pairwise(), TensorDataset(X, X, torch.arange(40) % 3), "cross-entropy"),
        (Pairwise(), [{"left": row, "right": row} for row in X], "mean square."),
        (nn.Embedding(40, 3, sparse=True), torch.arange(40), "mean square."),
    ],
)
def test_infers_the_call_and_names_its_stand_ins(model, dataset, stand_in):
    report = autobatch.tune(model, DataLoader(dataset))
    assert (report.batch_size, report.limited_by) == (40, "data")
    assert stand_in in str(report.notes)
    assert "AdamW" in str(report.notes)


class LanguageModel(nn.Module):
    """Without targets it predicts only the last token."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 8), nn.Linear(8, 500)

    def forward(self, tokens, targets=None):
        if targets is None:
            return self.head(self.embedding(tokens[:, -1:])), None
        logits = self.head(self.embedding(tokens))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def test_a_model_that_takes_its_targets_gets_them():
    model, tokens = LanguageModel(), torch.randint(500, (40, 64))
    loader = DataLoader(TensorDataset(tokens, tokens))
    inferred, written = autobatch.tune(model, loader), autobatch.tune(model, loader, step=lambda b: model(*b)[1])
    assert inferred.breakdown.activations_bytes >= written.breakdown.activations_bytes > 40 * 64 * 500 * 4
    assert "stand-in" not in str(inferred.notes)


@pytest.mark.parametrize("first", [lambda x: x, torch.Tensor.detach, torch.mean])
def test_the_stand_in_reaches_every_head(first):
    class Heads(nn.ModuleList):
        def forward(self, inputs):
            return {"out": first(self[0](inputs)), "auxiliary": self[1](inputs)}

    model, reached = Heads([nn.Linear(4, 3), nn.Linear(4, 3)]), []
    model[1].weight.register_hook(lambda _: reached.append(True))
    assert autobatch.find_batch_size(model, DataLoader(X)) == 40
    assert reached


def test_a_hugging_face_model_uses_its_own_loss_in_training_mode():
    work = language_model("gpt2", 16, n_layer=1, n_embd=16, n_head=2, vocab_size=500)
    modes = set()
    work.model.eval().register_forward_pre_hook(lambda module, _: modes.add(module.training))
    report = autobatch.tune(work.model, work.loader(), max_batch_size=24)
    assert (report.batch_size, report.limited_by) == (24, "max_batch_size")
    assert "stand-in" not in str(report.notes)
    assert modes == {True}
    assert not work.model.training


def test_a_lightning_module_needs_no_trainer():
    seen = set()
    model, loader = Lit(seen), DataLoader(TensorDataset(X))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = autobatch.tune(model, loader)
    assert (report.batch_size, report.notes, report.breakdown.optimizer_bytes, seen) == (40, [], 0, {"train"})
    autobatch.tune(model, loader, mode="eval")
    assert seen == {"train", "validate with gradients False in training False"}
    assert "log" not in vars(model)


def test_a_call_that_cannot_be_inferred_shows_the_step_to_write():
    loader = DataLoader([{"image": row, "label": 0} for row in X])
    with pytest.raises(autobatch.InvalidArgumentError, match=r"(?s)step=.*model\(batch\['image'\].*batch\['label'\]"):
        autobatch.find_batch_size(nn.Linear(4, 3), loader)


def input_gradient(model, batch):
    batch = batch.clone().requires_grad_()
    loss = model(batch).square().mean()
    torch.autograd.grad(loss, batch)
    return loss


def penalised(model, batch):
    batch = batch.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(batch).square().sum(), batch, create_graph=True)
    return slope.square().mean()


def own_backward(model, batch):
    loss = model(batch).square().mean()
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize(
    ("step", "is_updated"),
    [
        (lambda model, batch: model(batch).square().mean(), True),
        (lambda model, batch: (model(batch).square().mean(), {"extra": 1}), True),
        (penalised, True),
        (own_backward, False),
        (input_gradient, False),
        (lambda model, batch: model(batch).square().mean().backward(), False),
    ],
)
def test_the_update_is_run_only_for_a_step_that_leaves_it_to_autobatch(step, is_updated):
    model, updates = nn.Linear(4, 3), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    assert (
        autobatch.find_batch_size(model, DataLoader(X), step=lambda batch: step(model, batch), optimizer=optimizer)
        == 40
    )
    assert bool(updates) == is_updated


@pytest.mark.parametrize(("keeps_output", "first_step_size"), [(False, 2), (True, 40)])
def test_a_trials_second_step_runs_beside_all_that_a_first_leaves(keeps_output, first_step_size):
    model, seen = nn.Linear(4, 3), []
    optimizer = torch.optim.Adam(model.parameters())

    def loss_fn(output, target):
        seen.append((len(output), bool(optimizer.state)))
        model.last_output = output.detach() if keeps_output else None
        return F.cross_entropy(output, target)

    loader = DataLoader(TensorDataset(X, torch.arange(40) % 3), 64, drop_last=True)
    assert autobatch.find_batch_size(model, loader, loss_fn=loss_fn, optimizer=optimizer) == 40
    assert seen[-2:] == [(first_step_size, False), (40, True)]


def test_eval_has_a_size_of_its_own():
    model = nn.Sequential(nn.Linear(4, 3))
    with inject_oom(model[0], phase="backward", above=8) as fault:
        sizes = [autobatch.find_batch_size(model, DataLoader(X), mode=mode) for mode in ("train", "eval")]
    assert fault.fired
    assert sizes == [8, 40]


def test_a_compiled_model_is_probed_eagerly_and_confirmed_compiled():
    torch._dynamo.reset()
    compiled_sizes = []

    def backend(graph, inputs):
        compiled_sizes.append(max(tensor.shape[0] for tensor in inputs))
        return graph

    model = torch.compile(nn.Sequential(nn.Linear(4, 3), nn.ReLU()), backend=backend, dynamic=False)
    assert autobatch.find_batch_size(model, DataLoader(X)) == 40
    model(X)
    assert compiled_sizes == [40]


@pytest.mark.parametrize("dynamic", [None, False])
def test_many_compiled_trials_do_not_use_up_the_recompile_limit(dynamic):
    torch._dynamo.reset()
    compiled_sizes, ran_compiled = [], []

    def backend(graph, inputs):
        compiled_sizes.append(max(tensor.shape[0] for tensor in inputs))  # fails if the graph is dynamic
        return lambda *inputs: (ran_compiled.append(None), graph(*inputs))[1]

    net = torch.compile(nn.Linear(4, 3), backend=backend, dynamic=dynamic)
    model = nn.Sequential(net, nn.Identity())
    with inject_oom(model[1], above=150):
        assert autobatch.find_batch_size(model, DataLoader(torch.ones(10**5, 4)), start=10**5, headroom=0) in (149, 150)
    assert len(compiled_sizes) > 8
    ran_compiled.clear()
    for rows in range(150, 143, -1) if dynamic is False else [150]:
        model(torch.ones(rows, 4))
    assert len(ran_compiled) == (7 if dynamic is False else 1)
