"""Shows that our operators ran."""

import contextlib
from types import SimpleNamespace

import torch

import torch_ext as tx


def is_product(event):
    return any(event.name == op.name() for op in tx.MATMUL_OPS)


def is_inside_product(event):
    """An autograd kernel calls its operator again."""
    parent = event.cpu_parent
    return parent is not None and (is_product(parent) or is_inside_product(parent))


@contextlib.contextmanager
def count_products():
    """The count is set on leaving. A dispatch mode would change the path that it observes."""
    products = SimpleNamespace()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield products
    products.count = sum(is_product(e) and not is_inside_product(e) for e in profile.events())
