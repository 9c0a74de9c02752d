"""Small graphs, and the comparison of a converted graph layer with the stock one in fp64."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ext as tx
from tests.helpers.support import assert_as_accurate, guarded

NODES, EDGES, WIDTH, HEADS = 23, 157, 12, 3


def edge_list(device, sources=NODES, targets=NODES):
    """Unsorted and skewed, with repeated edges and two loops. The last nodes have no edges."""
    ends = torch.stack(
        [torch.rand(EDGES) ** 2 * (count - 2) for count in (sources, targets)]
    ).long()
    ends[0] += ends[0] == ends[1]
    ends[:, 5], ends[:, 90] = 3, 0
    return ends.to(device)


def features(device, rows=NODES, width=WIDTH):
    return guarded((rows, width), torch.float32, device, aligned=False)


def weights(device):
    return guarded((EDGES,), torch.float32, device).abs_().add_(0.1)


def results(model, dtype, *args, **kwargs):
    """The floating outputs, and the gradients of all floating inputs and parameters."""

    def leaf(x):
        is_dense = x.is_floating_point() and x.layout == torch.strided
        x = x.to(dtype) if x.is_floating_point() else x
        return x.detach().requires_grad_() if is_dense else x

    args, kwargs = tree_map_only(torch.Tensor, leaf, (args, kwargs))
    torch.manual_seed(1)
    outputs = [y for y in tree_leaves(model(*args, **kwargs)) if y.is_floating_point()]
    inputs = [*tree_leaves((args, kwargs)), *model.parameters()]
    inputs = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    upstream = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y) for y in outputs]
    return outputs + list(torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True))


def check(stock, *args, **kwargs):
    """Returns the converted copy, after comparing it in fp64 and in fp32."""
    device = tree_leaves(args)[0].device
    exact = results(copy.deepcopy(stock).to(device, torch.float64), torch.float64, *args, **kwargs)
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.float32, 1e-5)]:
        ours = tx.nn.convert(copy.deepcopy(stock).to(device, dtype))
        actual = results(ours, dtype, *args, **kwargs)
        # Some gradients are 0 by cancellation, so their error follows the others' size.
        scale = max(float(x.detach().abs().max()) for x in exact if x.numel())
        expected = [x.to(dtype) for x in exact]
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
    return ours


def check_rounding(stock, dtype, *args, autocast=False):
    """In 16 bits, the error is of the size of the stock layer's."""
    device, stored = args[0].device, torch.float32 if autocast else dtype
    stock = stock.to(device, stored)
    args = [x.to(stored) if x.is_floating_point() else x for x in args]
    exact = results(copy.deepcopy(stock).double(), torch.float64, *args)
    models = [tx.nn.convert(copy.deepcopy(stock)), stock]
    for model in models if autocast else ():
        model.forward = torch.autocast(device.type, dtype)(model.forward)
    assert_as_accurate(*(results(model, stored, *args) for model in models), exact, dtype)


class Operators(TorchDispatchMode):
    """Notes what runs, forward and backward."""

    def __init__(self):
        super().__init__()
        self.names, self.atomic, self.widest = set(), set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_")
        self.names.add(name)
        for y in tree_leaves(result):
            if isinstance(y, torch.Tensor) and y.is_floating_point():
                if name in ("scatter_add", "scatter_reduce", "index_add", "index_reduce"):
                    self.atomic.add(name)
                if y.dim() and y.shape[0] >= EDGES - 2:
                    self.widest = max(self.widest, y[0].numel())
        return result


def operators(model, *args, **kwargs):
    with Operators() as seen:
        results(model, torch.float32, *args, **kwargs)
    return seen


def unfused(model, *args, **kwargs):
    return [row.reason for row in tx.nn.coverage(model, *args, **kwargs).unfused]
