"""Shows that our operators ran."""

import contextlib
from types import SimpleNamespace

import torch

from torch_ext._products import GEMM_OPS

MLP, LOSS = "torch_ext::mlp", "torch_ext::linear_cross_entropy"
PRODUCTS = {op.name() for op in GEMM_OPS}


def is_inside(event, names):
    """An autograd kernel calls its operator again."""
    parent = event.cpu_parent
    return parent is not None and (parent.name in names or is_inside(parent, names))


@contextlib.contextmanager
def count_products():
    """The counts are set on leaving. A dispatch mode would change the path that it observes.

    `mlps` and `losses` count the calls of the blocks, and `count` the products outside those calls.
    """
    products = SimpleNamespace()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield products
    ours = PRODUCTS | {MLP, LOSS}
    calls = [e.name for e in profile.events() if e.name in ours and not is_inside(e, ours)]
    products.mlps, products.losses = calls.count(MLP), calls.count(LOSS)
    products.count = len(calls) - products.mlps - products.losses
