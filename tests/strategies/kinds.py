"""Kinds of training step, each with the strategies that are right for it."""

import copy
import random
from dataclasses import dataclass

import numpy
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROWS, TOKENS, WIDTH, CLASSES = 48, 12, 192, 7
ONCE = ("chunk", "checkpoint")


class Block(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, WIDTH), *middle, nn.GELU(), nn.Linear(WIDTH, 16))

    def forward(self, x):
        return x + self.body(x)


class Net(nn.Module):
    """From (rows, tokens, 16) to a score for each token and class. Activations are nearly all that it holds."""

    def __init__(self, block=Block):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(block() for _ in range(8)), nn.Linear(16, CLASSES)

    def forward(self, x):
        x = x + x.mean(1, keepdim=True)  # or a split between tokens would be exact too
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch_of(seed=0, rows=ROWS):
    """Rows differ in length and in scale, and the last quarter has nothing that counts."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, TOKENS + 1, (rows,), generator=generator).sort(descending=True).values
    mask = torch.arange(TOKENS) < (lengths * (torch.arange(rows) < 0.75 * rows))[:, None]
    targets = torch.randint(CLASSES, (rows, TOKENS), generator=generator)
    return {
        "x": torch.randn(rows, TOKENS, 16, generator=generator) * torch.linspace(0.5, 2, rows)[:, None, None],
        "y": targets,
        "labels": targets.masked_fill(~mask, -100),
        "mask": mask,
        "lengths": lengths,
        "reward": torch.randn(rows, generator=generator) + torch.linspace(-1, 3, rows),
    }


@dataclass
class Kind:
    loss: object
    strategies: tuple
    model: object = Net


KINDS = {}


def kind(*strategies, model=Net):
    return lambda loss: KINDS.setdefault(loss.__name__, Kind(loss, strategies, model)) and loss


def each_token(model, batch):
    return F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["y"], reduction="none")


def embed(model, x):
    return F.normalize(model(x).mean(1), dim=1)


# Those that add up.


@kind("accumulate")
def mean(model, batch):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())


@kind("accumulate")
def ignored_labels(model, batch):
    return F.cross_entropy(model(batch["x"])[:, :-1].reshape(-1, CLASSES), batch["labels"][:, 1:].reshape(-1))


@kind("accumulate")
def class_weights_and_smoothing(model, batch):
    weight = torch.arange(1.0, CLASSES + 1)
    return F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["labels"], weight, label_smoothing=0.1)


@kind("accumulate")
def own_mask(model, batch):
    return (each_token(model, batch) * batch["mask"]).sum() / batch["mask"].sum()


@kind("accumulate")
def all_tokens_less_the_ignored_ones(model, batch):
    is_ignored = batch["mask"] == 0
    return each_token(model, batch).sum() / (is_ignored.numel() - is_ignored.sum()).clamp(min=1)


@kind("accumulate")
def clamped_count_with_a_loss_where_nothing_counts(model, batch):
    return each_token(model, batch).sum() / batch["mask"].sum().clamp(min=1)


@kind("accumulate")
def smoothed_count(model, batch):
    return (each_token(model, batch) * batch["mask"]).sum() / (batch["mask"].sum() + 10)


@kind("accumulate")
def count_through_item(model, batch):
    return (each_token(model, batch) * batch["mask"]).sum() / max(batch["mask"].sum().item(), 1)


@kind("accumulate")
def weights_normalised_first(model, batch):
    return (each_token(model, batch).mean(1) * (batch["lengths"] / batch["lengths"].sum())).sum()


@kind("accumulate")
def selected_by_mask(model, batch):
    return F.cross_entropy(model(batch["x"])[batch["mask"]], batch["y"][batch["mask"]])


@kind("accumulate")
def summed(model, batch):
    return each_token(model, batch).sum()


@kind("accumulate")
def sum_over_a_constant(model, batch):
    return each_token(model, batch).sum() / 1000


@kind("accumulate")
def divided_by_len(model, batch):
    return F.kl_div(model(batch["x"]).log_softmax(-1), batch["x"][..., :CLASSES].softmax(-1), reduction="batchmean")


@kind("accumulate")
def last_token(model, batch):
    scores = model(batch["x"])[torch.arange(len(batch["x"])), batch["lengths"] - 1]
    return F.cross_entropy(scores, batch["y"][:, 0])


@kind("accumulate")
def two_means_and_a_regulariser(model, batch):
    scores = model(batch["x"])
    decay = sum(parameter.square().sum() for parameter in model.head.parameters())
    return F.mse_loss(scores, batch["x"][..., :CLASSES]) + 0.3 * scores.abs().mean() + 0.01 * decay


@kind("accumulate")
def mapping_of_losses(model, batch):
    scores = model(batch["x"])
    return {"fit": F.smooth_l1_loss(scores, batch["x"][..., :CLASSES]), "size": scores.square().mean()}


@kind("accumulate")
def two_views_concatenated(model, batch):
    first, second = embed(model, torch.cat([batch["x"], batch["x"].flip(2)])).chunk(2)
    return 1 - (first * second.detach()).sum(1).mean()


@kind("accumulate")
def dice_for_each_row(model, batch):
    scores, target = model(batch["x"]).sigmoid(), F.one_hot(batch["y"], CLASSES)
    return (1 - 2 * (scores * target).sum((1, 2)) / (scores + target).sum((1, 2))).mean()


@kind("accumulate")
def time_first_inside(model, batch):
    scores = model.head(nn.Sequential(*model.blocks)(batch["x"].transpose(0, 1).cumsum(0)))
    return F.cross_entropy(scores.flatten(0, 1), batch["labels"].T.flatten())


@kind("accumulate")
def confident_pseudo_labels(model, batch):
    scores = model(batch["x"])
    confidence, labels = scores.detach().softmax(-1).max(-1)
    is_confident = confidence > 0.3
    losses = F.cross_entropy(scores.transpose(1, 2), labels, reduction="none")
    return (losses * is_confident).sum() / is_confident.sum().clamp(min=1)


@kind("accumulate")
def policy_gradient(model, batch):
    policy = torch.distributions.Categorical(logits=model(batch["x"]))
    return -(policy.log_prob(batch["y"]) * batch["reward"][:, None]).mean() - 0.01 * policy.entropy().mean()


@kind("accumulate")
def gradient_penalty(model, batch):
    x = batch["x"].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


@kind("accumulate")
def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return own_mask(model, batch)


@kind("accumulate")
def with_its_own_checkpointing(model, batch):
    x = checkpoint(model.blocks[0], batch["x"].clone().requires_grad_(), use_reentrant=True)
    x = checkpoint(model.blocks[1], x, use_reentrant=False)
    return F.cross_entropy(model(x).transpose(1, 2), batch["labels"])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


@kind("accumulate")
def gradient_reversal(model, batch):
    return Reversed.apply(model(batch["x"])).square().mean()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, WIDTH, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.layer(x)


class Recurrent(Block):
    def __init__(self, batch_first=True):
        super().__init__()
        self.cell = nn.LSTM(16, 16, batch_first=batch_first)

    def forward(self, x):
        return super().forward(self.cell(x)[0])


class Convolution(Block):
    def __init__(self):
        super().__init__(nn.InstanceNorm1d(TOKENS), nn.GroupNorm(3, TOKENS), nn.BatchNorm1d(TOKENS).eval())
        self.convolution = nn.Conv1d(TOKENS, TOKENS, 3, padding=1)

    def forward(self, x):
        return super().forward(F.interpolate(F.max_pool1d(self.convolution(x), 2), scale_factor=2))


for _block in (Attention, Recurrent, Convolution):
    KINDS[_block.__name__.lower()] = Kind(ignored_labels, ("accumulate",), lambda block=_block: Net(block))


# Those that do not.


@kind("chunk")
def dice(model, batch):
    scores, target = model(batch["x"]).sigmoid(), F.one_hot(batch["y"], CLASSES)
    return 1 - 2 * (scores * target).sum() / (scores.sum() + target.sum())


@kind("chunk")
def root_mean_square(model, batch):
    return model(batch["x"]).square().mean().sqrt()


@kind("chunk")
def normalised_advantages(model, batch):
    advantage = (batch["reward"] - batch["reward"].mean()) / (batch["reward"].std() + 1e-6)
    return (each_token(model, batch).mean(1) * advantage).mean()


@kind("chunk")
def contrastive(model, batch):
    first, second = embed(model, batch["x"]), embed(model, batch["x"].flip(2))
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first), device=first.device))


@kind("chunk")
def pairs_stacked_in_halves(model, batch):
    chosen, rejected = each_token(model, batch).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (rejected - chosen)).mean()


@kind("chunk")
def pairs_side_by_side(model, batch):
    scores = each_token(model, batch).sum(1)
    return F.softplus(scores[0::2] - scores[1::2]).mean()


@kind("chunk")
def differences_of_neighbours(model, batch):
    scores = model(batch["x"])
    return (scores[1:] - scores[:-1]).square().mean()


@kind("chunk")
def rolled_negatives(model, batch):
    embedding = embed(model, batch["x"])
    return (embedding * embedding.roll(1, 0)).sum(1).mean()


@kind("chunk")
def hardest_rows(model, batch):
    return each_token(model, batch).mean(1).topk(max(len(batch["x"]) // 4, 1)).values.mean()


@kind("chunk")
def worst_row(model, batch):
    return each_token(model, batch).mean(1).max()


@kind("chunk")
def cox_partial_likelihood(model, batch):
    risk = model(batch["x"]).mean((1, 2))
    return (risk.logcumsumexp(0) - risk).mean()


@kind("chunk")
def softmax_over_rows(model, batch):
    return (each_token(model, batch).mean(1) * batch["reward"].softmax(0)).sum()


@kind("chunk")
def covariance(model, batch):
    embedding = model(batch["x"]).mean(1)
    return (embedding.T @ embedding / len(embedding) - torch.eye(CLASSES)).square().sum()


@kind("chunk")
def entropy_of_the_mean(model, batch):
    mean = model(batch["x"]).softmax(-1).mean((0, 1))
    return (mean * mean.log()).sum()


@kind("chunk")
def discounted_by_place(model, batch):
    return (each_token(model, batch).mean(1) * 0.95 ** torch.arange(len(batch["x"]))).mean()


@kind("chunk")
def two_denominators(model, batch):
    scores = model(batch["x"])
    return F.cross_entropy(scores.transpose(1, 2), batch["y"].masked_fill(batch["reward"][:, None] > 1, -100)) + (
        scores.square().mean()
    )


@kind("chunk")
def sum_and_a_regulariser(model, batch):
    return each_token(model, batch).sum() + 10 * model.head.weight.square().sum()


@kind("chunk")
def statistic_through_item(model, batch):
    return (each_token(model, batch).mean(1) * (batch["reward"] - batch["reward"].mean().item())).mean()


@kind("chunk")
def statistic_through_numpy(model, batch):
    counts = numpy.bincount(batch["y"].numpy().ravel(), minlength=CLASSES) + 1
    weight = torch.tensor(counts.max() / counts, dtype=torch.float32) ** 4
    return (each_token(model, batch) * weight[batch["y"]]).mean()


@kind("chunk")
def ranks_through_python(model, batch):
    rewards = batch["reward"].tolist()
    is_best = torch.tensor([reward >= sorted(rewards)[len(rewards) // 2] for reward in rewards])
    return (each_token(model, batch).mean(1) * is_best).mean()


@kind("chunk")
def a_term_for_some_data(model, batch):
    losses, is_rare = each_token(model, batch).mean(1), batch["reward"] > 3
    return losses.mean() + (losses[is_rare].mean() if is_rare.any() else 0)


@kind("chunk")
def rescaled_if_any_is_large(model, batch):
    x = batch["x"] / 4 if batch["x"].abs().max() > 5 else batch["x"]
    return model(x).square().mean()


@kind("chunk")
def a_branch_on_a_count(model, batch):
    return each_token(model, batch).mean() * (3 if (batch["y"][:, 0] > 0).sum() > 26 else 1)


@kind("chunk")
def only_the_first_rows_have_labels(model, batch):
    return each_token(model, batch)[:16].mean()


@kind("chunk")
def over_at_least_eight_rows(model, batch):
    return each_token(model, batch).sum() / max(len(batch["x"]), 8)


@kind("chunk")
def a_term_for_large_batches(model, batch):
    losses = each_token(model, batch)
    return losses.mean() + losses.var() if len(losses) > 30 else losses.mean()


@kind("chunk")
def mixup(model, batch):
    share, order = random.random(), torch.randperm(len(batch["x"]))
    scores = model(share * batch["x"] + (1 - share) * batch["x"][order]).transpose(1, 2)
    return share * F.cross_entropy(scores, batch["y"]) + (1 - share) * F.cross_entropy(scores, batch["y"][order])


@kind("chunk")
def one_draw_for_the_batch(model, batch):
    return model(batch["x"] * (1 + numpy.random.rand())).square().mean()


class HiddenRoot(torch.autograd.Function):
    """As a kernel outside torch would be."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x, root := torch.empty(()))
        root.numpy()[()] = numpy.sqrt(numpy.square(x.detach().numpy()).mean())
        return root.clone()

    @staticmethod
    def backward(context, gradient):
        x, root = context.saved_tensors
        return gradient * x / (root * x.numel())


@kind("chunk")
def custom_kernel(model, batch):
    return HiddenRoot.apply(model(batch["x"]))


class Normalising(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: gradient / gradient.norm())


@kind("chunk")
def rows_meet_only_in_backward(model, batch):
    return Normalising.apply(model(batch["x"])).square().mean()


@kind("chunk")
def a_hook_that_clips(model, batch):
    scores = model(batch["x"])
    scores.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return scores.square().mean()


@kind(*ONCE)
def features_from_a_hook(model, batch):
    kept = {}
    with model.blocks[3].body[1].register_forward_hook(lambda *given: kept.update(features=given[2])):
        scores = model(batch["x"])
    return scores.square().mean().sqrt() + kept["features"].mean(0).square().mean()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts, self.balance = nn.Linear(16, 3), nn.ModuleList(Block() for _ in range(3)), None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates = self.router(tokens).softmax(-1)
        chosen, output = gates.argmax(-1), torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            (taken,) = torch.where(chosen == index)
            output = output.index_add(0, taken, expert(tokens[taken]) * gates[taken, index, None])
        self.balance = (gates.mean(0) * F.one_hot(chosen, 3).float().mean(0)).sum()
        return output.view_as(x)


@kind(*ONCE, model=lambda: Net(Experts))
def experts_with_a_router_loss(model, batch):
    return mean(model, batch) + sum(block.balance for block in model.blocks)


KINDS["batch_norm"] = Kind(mean, ("checkpoint",), lambda: Net(lambda: Block(nn.BatchNorm1d(TOKENS))))
KINDS["recurrent_along_the_rows"] = Kind(mean, ONCE, lambda: Net(lambda: Recurrent(batch_first=False)))
KINDS["spectral_norm"] = Kind(
    mean, ONCE, lambda: Net(lambda: Block(nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))))
)
KINDS["flat_layers_with_batch_norm"] = Kind(
    mean,
    ("checkpoint",),
    lambda: nn.Sequential(
        *(
            layer
            for _ in range(12)
            for layer in (nn.Linear(16, WIDTH), nn.BatchNorm1d(TOKENS), nn.ReLU(True), nn.Linear(WIDTH, 16))
        )
    ),
)


class Momentum(nn.Module):
    """A teacher that follows the student, a queue of its outputs, a counter and a private list."""

    def __init__(self):
        super().__init__()
        self.student = Net()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.register_buffer("queue", torch.randn(5000, CLASSES))
        self.steps, self._seen = 0, {"train": []}

    def get_extra_state(self):
        return torch.tensor([self.steps, sum(map(len, self._seen["train"]))])


@kind(*ONCE, model=Momentum)
def momentum_teacher_and_queue(model, batch):
    model.steps += 1
    with torch.no_grad():
        for teacher, student in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            teacher.data.lerp_(student.data * 2, 0.1)
        keys = embed(model.teacher, batch["x"])
    queries = embed(model.student, batch["x"])
    negatives = queries @ model.queue[:200].clone().T
    model.queue.copy_(torch.cat([keys, model.queue[: -len(keys)]]))
    model._seen["train"].append(keys)
    return (negatives.logsumexp(1) - (queries * keys).sum(1)).mean()


@kind("chunk", model=Momentum)
def annealed_by_a_counter(model, batch):
    model.steps += 1
    return mean(model.student, batch) / model.steps
