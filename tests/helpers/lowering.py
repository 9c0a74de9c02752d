"""The backend's log, its passes on traced graphs, and comparison with eager."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

from tests.helpers.support import assert_as_accurate
from torch_ext._compile.lowering import LoweringPass
from torch_ext._match.rewriting import fuse_blocks
from torch_ext._match.steps import AUTOCAST_SWITCHES
from torch_ext._ops.devices import can

# For tests of products, whose layers would otherwise make an MLP on some devices.
without_blocks = mock.patch("torch_ext._match.rewriting.fuse_blocks", lambda graph: None)


def skip_unless_fusing(device):
    if not can(torch.empty(0, device=device).device, "fuse"):
        pytest.skip("of the GPUs, the backend fuses blocks only on Hopper")


@contextlib.contextmanager
def _logged(summaries):
    """A list that takes a summary of each message that starts with one of the keys."""
    entries = []

    def emit(record):
        message = record.getMessage()
        entries.extend(f(message) for start, f in summaries.items() if message.startswith(start))

    handler, logger = logging.Handler(), logging.getLogger("torch_ext")
    handler.emit, level = emit, logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield entries
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _features(message):
    return message.partition(" with ")[2]


def folds():
    """What was folded into each lowered product, from the log. None for one that was left."""
    return _logged({"lowered": _features, "left": lambda message: None})


def blocks():
    """From the log, "mlp", "loss" or "sum" with what was fused, and the reason for another."""
    return _logged(
        {
            "fused torch_ext.mlp": lambda message: f"mlp {_features(message)}",
            "fused torch_ext.linear_cross_entropy": lambda message: f"loss {_features(message)}",
            "fused torch_ext._edge_reduce": lambda message: f"sum {_features(message)}",
            "did not fuse": lambda message: message.partition(": ")[2],
        }
    )


def projections():
    """From the log, "[...]" for each group of layers that was joined."""
    return _logged({"joined": _features})


def residuals():
    """From the log, an entry for each sum that moved into a product."""
    return _logged({"added a residual": str})


def masks():
    """From the log, "[...]" for a causal mask that was dropped, and the reason for another."""
    return _logged(
        {
            "dropped the causal mask": _features,
            "kept the mask": lambda message: message.partition(": ")[2],
        }
    )


def rewritten(function, then="eager", **options):
    """Compiles with our rewrite of Dynamo's graph, and another backend in Inductor's place."""

    def backend(graph, inputs):
        traced = set(graph.graph.nodes)
        fuse_blocks(graph)
        graph.graph.lint()
        # The tests switch the caches off, which refuse a graph for one call that they do not know.
        for node in set(graph.graph.nodes) - traced:
            if node.target not in AUTOCAST_SWITCHES:
                check_node_safe(node)
        return torch._dynamo.lookup_backend(then)(graph, inputs)

    torch._dynamo.reset_code_caches()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def halves(shapes, device, dtype=torch.float16):
    """Leaves whose products keep their size. Skips a GPU on which no block is fused."""
    skip_unless_fusing(device)
    tensors = (torch.randn(shape, device=device) for shape in shapes)
    return [
        (x / x.shape[-1] ** 0.5 if x.dim() == 2 else x).to(dtype).requires_grad_() for x in tensors
    ]


def _results(function, inputs, widens=False):
    """The output and the gradients, from copies of the inputs, which the function may change."""
    leaves = [
        x.detach().double() if widens and x.is_floating_point() else x.detach() for x in inputs
    ]
    leaves = [leaf.requires_grad_(x.requires_grad) for leaf, x in zip(leaves, inputs, strict=True)]
    y = function(*(leaf.clone() for leaf in leaves))
    if not y.requires_grad:
        return [y]
    # Exact in every type, and not the same for all elements.
    upstream = (torch.arange(y.numel(), device=y.device) % 7 + 1).view(y.shape).to(y.dtype)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    grads = torch.autograd.grad(y, wanted, upstream, allow_unused=True)
    return [y, *(grad for grad in grads if grad is not None)]


def check_fused(function, inputs, expected, compiled=None, dtype=torch.float16, log=blocks):
    """The log is as expected, and the results and gradients are as near to fp64 as eager's."""
    with log() as logged:
        ours = _results(compiled or rewritten(function), inputs)
    assert logged == expected, logged
    assert_as_accurate(ours, _results(function, inputs), _results(function, inputs, True), dtype)


def check_left(function, inputs, reason, log=blocks, **options):
    """Nothing is fused, so the bits are eager's. `reason` is None where no block is seen."""
    results = []
    with log() as logged:
        for f in (rewritten(function, **options), function):
            torch.manual_seed(0)
            results.append(_results(f, inputs))
    assert [reason in line for line in logged] == [True] if reason else logged == [], logged
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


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
