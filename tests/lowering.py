"""The backend's log, its pass on a traced graph, and comparison with eager."""

import contextlib
import logging

import torch
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from torch_ext._compile.lowering import LoweringPass


@contextlib.contextmanager
def folds():
    """What was folded into each lowered product, from the log. None for one that was left."""
    folded = []
    handler = logging.Handler()
    handler.emit = lambda record: folded.append(record.getMessage().partition(" with ")[2] or None)
    logger = logging.getLogger("torch_ext")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield folded
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def lower(function, inputs, mode="fake"):
    """The graph after Inductor's decompositions and our pass, and its folds. Nothing compiles."""
    traced = make_fx(lambda args: function(*args), select_decomp_table(), mode)(list(inputs))
    traced.graph.eliminate_dead_code()
    fake_mode = detect_fake_mode([node.meta.get("val") for node in traced.graph.nodes])
    with V.set_fake_mode(fake_mode), folds() as folded:
        LoweringPass()(traced.graph)
    traced.graph.lint()
    traced.recompile()
    return (lambda *args: traced(list(args))), folded


def padded(column):
    """Adds a column of zeros, since Inductor turns a product with K = 1 into a multiplication."""
    return torch.stack([column, torch.zeros_like(column)], dim=1)


def compare(function, inputs, compiled=None, tolerance=1e-5):
    compiled = compiled or torch.compile(function, backend="torch_ext", fullgraph=True)
    results = []
    for f in (compiled, function):
        y = f(*inputs)
        grads = (
            torch.autograd.grad(y, inputs, y.detach(), allow_unused=True) if y.requires_grad else ()
        )
        results.append([y, *(grad for grad in grads if grad is not None)])
    assert_near(*results, tolerance)


def assert_near(results, expected, tolerance=1e-5):
    for got, wanted in zip(results, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert (got - wanted).double().norm() <= tolerance * wanted.double().norm()
