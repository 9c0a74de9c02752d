"""A user's code for version 0.1.0, commit 5791e6c. Each model takes an input of shape [6, 8]."""

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

import torch_ext as tx
from torch_ext import compat


def linear():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3, bias=False))
    model[2].weight = model[0].weight
    return tx.nn.convert(model, filter=lambda name, layer: name != "3")


def options():
    accumulating = tx.nn.Linear(8, 4, bias=False, fuse_wgrad_accumulation=True)
    return nn.Sequential(tx.nn.Linear(8, 8, split_k=2), accumulating)


def conv1d():
    layer = Conv1D(4, 8)
    nn.init.normal_(layer.bias)
    return tx.nn.convert(nn.Sequential(layer))


def subclass():
    layer = NonDynamicallyQuantizableLinear(8, 4)
    layer.note = "an attribute of the user's"
    return tx.nn.convert(nn.Sequential(layer))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = tx.nn.Linear(8, 8, split_k=2)
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        weight, bias, gate = self.layer.weight, self.layer.bias, self.gate
        total, summed = torch.ones_like(x), torch.ones_like(x[0])
        tx.gemm(x.detach(), weight.detach(), total, beta=2, out=total)
        tx.splitk_reduce(x.detach(), summed, out=summed)
        return (
            self.layer(x),
            tx.linear(x, weight, bias, residual=x, alpha=gate, activation="gelu"),
            tx.gemm(x, weight, x, alpha=2, beta=gate, bias=bias, activation="relu"),
            tx.splitk_reduce(x, x[:, 0], alpha=gate, beta=3, dim=1),
            tx.addmm(bias, x, weight),
            tx.baddbmm(x, x[None], weight[None], beta=0.5),
            tx.matmul(x, bias),
            torch.ops.torch_ext.gemm(x, weight, x, alpha=2, beta=gate, activation="silu"),
            torch.ops.torch_ext.splitk_reduce(x, alpha=0.5),
            total,
            summed,
        )


class Reductions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.tensor([0, 2, 2, 6]))
        self.register_buffer("ids", torch.tensor([0, 0, 2, 2, 2, 2]))

    def forward(self, x):
        offsets, ids = self.offsets, self.ids
        return (
            tx.reduce(x, "logsumexp"),
            tx.reduce(x, "argmax"),
            tx.segment_reduce(x, "mean", offsets=offsets, empty_value=-1),
            tx.segment_reduce(x, "max", lengths=offsets.diff(), initial=0.25),
            tx.segment_reduce(x, "prod", offsets=offsets[:2], ends=offsets[2:]),
            tx.segment_reduce(x.T, segment_ids=ids, num_segments=4, dim=1, out_dtype=torch.float64),
            tx.segment_softmax(x, offsets=offsets),
            tx.segment_expand(x[:3], offsets=offsets, size=7),
            compat.segment_coo(x, ids, dim_size=3, reduce="mean"),
            *compat.segment_min_csr(x, offsets),
        )


class Gradient(nn.Module):
    @torch.enable_grad()
    def forward(self, x):
        x = x.detach().requires_grad_()
        y = tx.linear(x, x, x[:, 0], alpha=0.25, activation="gelu")
        lengths = torch.full_like(x[:3, 0], 2, dtype=torch.long)
        return torch.autograd.grad(tx.segment_reduce(y, "logsumexp", lengths=lengths).sum(), x)


PICKLED = {"linear": linear, "options": options, "conv1d": conv1d, "subclass": subclass}
EXPORTED = {"products": Products, "reductions": Reductions, "gradient": Gradient}
# Export sees a backward pass, and its operators, only once make_fx has traced it.
TRACED_FIRST = ["gradient"]
