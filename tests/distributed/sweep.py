"""Refusing one real allocation on one rank, for any allocation of a guarded run."""

import random

import torch
import torch.distributed as dist

import autobatch
from tests.checks import assert_within_rounding, weights
from tests.distributed.wrapping import TENSOR_PARALLEL, batch_for, build, no_sync
from tests.rigs import referee

STEPS = 3


def batch_here(name, step):
    shared_by = 2 if name == TENSOR_PARALLEL else 1
    return batch_for(step, 6 - dist.get_rank() // shared_by, shared_by=shared_by)  # uneven on purpose


def loss_of(model):
    return lambda batch: model(batch).square().mean()


def clip(model, max_norm):
    owner = next((module for module in model.modules() if hasattr(module, "clip_grad_norm_")), None)
    if len({getattr(p, "device_mesh", None) for p in model.parameters()}) > 1:  # torch cannot mix these
        whole = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
        factor = min(1, max_norm / (float(torch.nn.utils.get_total_norm(whole)) + 1e-6))
        for parameter in model.parameters():
            parameter.grad *= factor
    elif owner is None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    else:
        owner.clip_grad_norm_(max_norm)


def undisturbed(name, accumulates=False):
    """The weights after plain training, with no autobatch."""
    model, _, optimizer = build(name)
    for step in range(STEPS):
        if accumulates:
            with no_sync(model):
                loss_of(model)(batch_here(name, 50 + step)).backward()
        loss_of(model)(batch_here(name, step)).backward()
        clip(model, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def guarded(name, refusals, accumulates=False):
    """The weights when `refusals[step]` is refused here, and the allocations that each step made."""
    model, _, optimizer = build(name)
    accumulate = autobatch.train_step(model)(loss_of(model))
    train = autobatch.train_step(model, optimizer, clip_grad_norm=0.5)(loss_of(model))
    counts = []

    def before_update(*_):
        referee.refuse_allocation(0)  # an update cannot be redone
        counts.append(referee.allocations() - start)

    optimizer.register_step_pre_hook(before_update)
    for step in range(STEPS):
        batches = batch_here(name, 50 + step), batch_here(name, step)
        start = referee.allocations()
        referee.refuse_allocation(refusals.get(step, 0))
        if accumulates:
            with no_sync(model):
                accumulate(batches[0])
        train(batches[1])
    return weights(model), counts


def sweep(name, choose, accumulates=False):
    """Run the cases that `choose` picks from all `(step, rank, nth)`. Gives how many were run."""
    expected, share = undisturbed(name, accumulates), 2e-2 if "half" in name else 1e-5
    healthy, counts = guarded(name, {}, accumulates)
    assert_within_rounding(healthy, expected, share)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, counts)
    cases = [
        (step, rank, nth + 1) for rank, own in enumerate(everyones) for step in range(STEPS) for nth in range(own[step])
    ]
    chosen = choose(cases)
    for together in chosen:
        refusals = {step: nth for step, rank, nth in together if rank == dist.get_rank()}
        refused = referee.refused()
        try:
            actual, _ = guarded(name, refusals, accumulates)
            # A rank may be stopped, by its peer's failure, before it gets to its own.
            assert referee.refused() - refused == len(refusals) or len(together) > 1
            assert_within_rounding(actual, expected, share)
        except BaseException as error:
            raise AssertionError(f"{name}, refusing (step, rank, allocation) {together}") from error
    return len(chosen)


def sample(count, seed):
    """Single failures, and pairs on different ranks in one step."""

    def choose(cases):
        chance = random.Random(seed)
        singles = [[case] for case in chance.sample(cases, count)]
        for together in singles[::3]:
            step, rank, _ = together[0]
            together.append(chance.choice([case for case in cases if case[0] == step and case[1] != rank]))
        return singles

    return choose
