"""One small model under every parallel wrapper."""

import functools
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.checks import weights
from tests.rigs import card

BF16 = torch.bfloat16


class Unit(nn.Module):
    def __init__(self, width, extra=3):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + extra), nn.Linear(width + extra, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, width=10, checkpointing=None, frozen=False, unused=False, extra=3):
        super().__init__()
        self.stem, self.head = nn.Linear(width, width), nn.Linear(width, 1)
        self.units = nn.ModuleList(Unit(width, extra) for _ in range(3))
        self.units[1].requires_grad_(not frozen)
        self.spare = nn.Linear(2, 2) if unused else None
        self.checkpointing = checkpointing
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        x = self.stem(x)
        for unit in self.units:
            x = checkpoint(unit, x, use_reentrant=self.checkpointing == "reentrant") if self.checkpointing else unit(x)
        return self.head(x).float() * self.scale


def ddp(net, device, hook=None, **options):
    # The stand-in for NCCL moves no data, so the ranks could not compare their parameters.
    model = nn.parallel.DistributedDataParallel(
        net, **{"bucket_cap_mb": 0.001, "init_sync": not card.IS_DRY, **options}
    )
    if hook == "python":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return model


def fsdp1(net, device, strategy="FULL_SHARD", wraps_layers=False, **options):
    if "HYBRID" in strategy:
        options["device_mesh"] = mesh(device.type, hybrid=True)
    return fsdp.FullyShardedDataParallel(
        net,
        device_id=device,
        auto_wrap_policy=ModuleWrapPolicy([Unit, nn.Linear] if wraps_layers else [Unit]),
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        **options,
    )


@functools.cache
def mesh(device_type, hybrid):
    world = dist.get_world_size()
    if not hybrid:
        return init_device_mesh(device_type, (world,))
    shape = (2, 2) if world == 4 else (1, world)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def fsdp2(net, device, hybrid=False, wraps_layers=False, **options):
    layers = [each for each in net.modules() if wraps_layers and isinstance(each, nn.Linear)]
    for module in (*layers, *net.units, net):
        fsdp.fully_shard(module, mesh=mesh(device.type, hybrid), **options)
    return net


@functools.cache
def tensor_mesh(device_type):
    return init_device_mesh(device_type, (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))


def tensor_parallel(net, device):
    """Pairs of ranks share a batch. With four ranks, FSDP2 runs across the pairs."""
    both = tensor_mesh(device.type)
    for unit in net.units:
        parallelize_module(unit, both["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in (*net.units, net) if both["data"].size() > 1 else ():
        fsdp.fully_shard(module, mesh=both["data"])
    return net


class Holder(nn.Module):
    """A user's own module around the wrapped one."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def _nested(wrap):
    return lambda net, device: Holder(wrap(net, device))


def _compiled(wrap):
    def compile_model(net, device):
        torch._dynamo.reset()
        return torch.compile(wrap(net, device), backend="aot_eager")

    return compile_model


def _with(wrap, **options):
    return functools.partial(wrap, **options)


_MIXED1 = fsdp.MixedPrecision(param_dtype=BF16, reduce_dtype=torch.float32)
_MIXED2 = fsdp.MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=torch.float32)
# For each: the wrapping, and the options of the net.
CONFIGURATIONS = {
    "ddp": (ddp, {}),
    "ddp-bucket-view": (_with(ddp, gradient_as_bucket_view=True), {}),
    "ddp-static": (_with(ddp, static_graph=True), {}),
    "ddp-unused": (_with(ddp, find_unused_parameters=True), {"unused": True}),
    "ddp-hook-half": (_with(ddp, hook="python"), {}),
    "ddp-builtin-hook-half": (_with(ddp, hook="builtin"), {}),
    "ddp-checkpoint": (ddp, {"checkpointing": "plain"}),
    "ddp-compiled": (_compiled(_with(ddp, bucket_cap_mb=None)), {}),
    "fsdp1": (fsdp1, {}),
    "fsdp1-orig": (_with(fsdp1, use_orig_params=True), {}),
    "fsdp1-grad-op": (_with(fsdp1, strategy="SHARD_GRAD_OP"), {}),
    "fsdp1-grad-op-orig": (_with(fsdp1, strategy="SHARD_GRAD_OP", use_orig_params=True), {}),
    "fsdp1-no-shard": (_with(fsdp1, strategy="NO_SHARD"), {}),
    "fsdp1-no-shard-orig-half": (_with(fsdp1, strategy="NO_SHARD", use_orig_params=True, mixed_precision=_MIXED1), {}),
    "fsdp1-hybrid": (_with(fsdp1, strategy="HYBRID_SHARD"), {}),
    "fsdp1-prefetch": (_with(fsdp1, forward_prefetch=True), {}),
    "fsdp1-half": (_with(fsdp1, mixed_precision=_MIXED1), {}),
    "fsdp1-orig-half": (_with(fsdp1, mixed_precision=_MIXED1, use_orig_params=True), {}),
    "fsdp1-offload": (_with(fsdp1, cpu_offload=fsdp.CPUOffload(True)), {}),
    "fsdp1-frozen": (fsdp1, {"frozen": True}),
    "fsdp1-orig-frozen": (_with(fsdp1, use_orig_params=True), {"frozen": True}),
    "fsdp1-checkpoint": (fsdp1, {"checkpointing": "plain"}),
    "fsdp1-reentrant": (_with(fsdp1, use_orig_params=True), {"checkpointing": "reentrant"}),
    "fsdp1-nested": (_nested(fsdp1), {}),
    "fsdp1-compiled": (_compiled(_with(fsdp1, use_orig_params=True)), {}),
    "fsdp2": (fsdp2, {}),
    "fsdp2-kept": (_with(fsdp2, reshard_after_forward=False), {}),
    "fsdp2-hybrid": (_with(fsdp2, hybrid=True), {}),
    "fsdp2-half": (_with(fsdp2, mp_policy=_MIXED2), {}),
    "fsdp2-offload": (_with(fsdp2, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)), {}),
    "fsdp2-frozen": (fsdp2, {"frozen": True}),
    "fsdp2-checkpoint": (fsdp2, {"checkpointing": "plain"}),
    "fsdp2-reentrant": (fsdp2, {"checkpointing": "reentrant"}),
    "fsdp2-nested": (_nested(fsdp2), {}),
    "fsdp2-compiled": (_compiled(fsdp2), {}),
}
TENSOR_PARALLEL = "tensor-parallel"
WRAPPERS = ["ddp", "fsdp1", "fsdp2"]


def slow_but_for_plain(names):
    return [name if name in WRAPPERS else pytest.param(name, marks=pytest.mark.slow) for name in names]


def build(name, device="cpu", width=10, **wrapping):
    """The wrapped model, the net inside it, and an optimizer."""
    device = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device(device)
    wrap, options = (tensor_parallel, {"extra": 2}) if name == TENSOR_PARALLEL else CONFIGURATIONS[name]
    torch.manual_seed(0)
    net = Net(width, **options)
    model = wrap(net if "offload" in name else net.to(device), device, **wrapping)
    trained = [p for p in model.parameters() if p.requires_grad]
    return (
        model,
        net,
        torch.optim.SGD(trained, lr=0.02, momentum=0.9, foreach=False if name == TENSOR_PARALLEL else None),
    )


def batch_for(step, rows=6, width=10, shared_by=1):
    seed = 100 * step + dist.get_rank() // shared_by
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def train_plainly(model, optimizer, loss, steps=3, rows=6):
    """The weights after plain steps on this rank's batches."""
    for step in range(steps):
        loss(batch_for(step, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@contextmanager
def offload_on_cpu():
    """FSDP's offload pins memory and waits on streams, which a machine with no accelerator cannot."""
    with (
        mock.patch.object(torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor),
        mock.patch.object(torch.cpu.Stream, "synchronize", lambda _: None, create=True),
    ):
        yield


@contextmanager
def no_sync(model):
    inner = next((m for m in model.modules() if hasattr(m, "no_sync") or isinstance(m, fsdp.FSDPModule)), None)
    inner = getattr(inner, "_orig_mod", inner)
    if isinstance(inner, fsdp.FSDPModule):
        inner.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            inner.set_requires_gradient_sync(True)
    else:
        with inner.no_sync() if inner else nullcontext():
            yield


def gathered_bytes(model):
    """The memory behind every buffer that FSDP gathers parameters into."""
    buffers = []
    for module in model.modules():
        if isinstance(module, fsdp.FullyShardedDataParallel) and module._handle:
            names = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")
            buffers += [getattr(module._flat_param, name) for name in names if hasattr(module._flat_param, name)]
        elif isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            buffers += [out for group in groups for p in group.fsdp_params for out in p.all_gather_outputs]
    return sum(buffer.untyped_storage().size() for buffer in buffers)
