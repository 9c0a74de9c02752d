"""A converted diffusion transformer beside the stock one, both judged against fp64."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ext as tx
from tests.helpers import models
from tests.helpers.models import PRECISIONS
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate

diffusers = pytest.importorskip("diffusers")
# With cuDNN's attention, PyTorch 2.11 gives wrong gradients even for the stock model.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def flux():
    sizes = {"in_channels": 8, "joint_attention_dim": 24, "pooled_projection_dim": 8}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_flux(device, precision, rewrites_of_a_gpu):
    stored, computed = PRECISIONS[precision]
    stock = flux().to(device, stored)
    shapes = [(2, 9, 8), (2, 5, 24), (2, 8), (2,), (9, 3), (5, 3)]
    inputs = [torch.rand(shape, device=device).to(stored) for shape in shapes]
    # The model multiplies it by 1000, which must not round.
    inputs[3].fill_(0.25)

    def step(model, autocasts=precision == "autocast"):
        with torch.autocast(device, torch.bfloat16, enabled=autocasts), sdpa_kernel(WITHOUT_CUDNN):
            sample = model(*(x.to(model.dtype) for x in inputs)).sample
        sample.float().square().sum().backward()
        grads = {name: x for name, x in models.gradients(model).items() if x is not None}
        return {"sample": sample.detach(), **grads}

    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    with count_products() as products:
        actual = step(ours)
    assert_as_accurate(actual, step(stock), step(exact, False), computed)
    assert products.mlps >= 2
    assert products.joined >= 3
