"""QLoRA's 4-bit layers, with a stand-in for the operator of bitsandbytes that has its name and schema."""

import copy

import pytest
import torch
from torch import nn

import autobatch
from autobatch.testing import inject_oom
from tests.checks import assert_within_rounding, gradients

SCHEMA = (
    "gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, str quant_type, Tensor? bias=None, "
    "Tensor? absmax_8bit=None, Tensor? absmax_code=None, Tensor? absmax_offset=None) -> Tensor"
)


@pytest.fixture(autouse=True)
def operator():
    with torch.library._scoped_library("bitsandbytes", "FRAGMENT") as library:
        library.define(SCHEMA)
        library.impl("gemm_4bit", lambda x, codes, _, scale, *__: x @ (codes * scale).T, "CompositeExplicitAutograd")
        yield


class MatMul4Bit(torch.autograd.Function):
    @staticmethod
    def forward(context, x, codes, scale):
        context.codes, context.scale = codes, scale
        return torch.ops.bitsandbytes.gemm_4bit(x, codes, codes.shape, scale, 64, "nf4")

    @staticmethod
    def backward(context, gradient):
        return gradient @ (context.codes * context.scale), None, None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(16, (4, 4), dtype=torch.uint8))
        self.register_buffer("scale", torch.tensor(0.05))
        self.adapter = nn.Linear(4, 4)

    def forward(self, x):
        return (MatMul4Bit.apply(x, self.codes, self.scale) + self.adapter(x)).tanh()


def scale_from_the_rows(model, x):
    return MatMul4Bit.apply(model(x), model[0].codes, x[:, 0].abs().max())


@pytest.mark.parametrize(("forward", "strategy"), [(nn.Module.__call__, "accumulate"), (scale_from_the_rows, "chunk")])
def test_rows_stay_apart_only_in_the_input(forward, strategy):
    model, x = nn.Sequential(Layer(), Layer()), torch.randn(16, 5, 4)
    forward(plain := copy.deepcopy(model), x).square().mean().backward()
    step = autobatch.train_step(model, exact=True)(lambda x: forward(model, x).square().mean())
    with inject_oom(model[0], phase="backward") as fault:
        step(x)
    assert (fault.fired, step.strategy) == (1, strategy)
    assert_within_rounding(gradients(model), gradients(plain))
