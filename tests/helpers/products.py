"""Shows that our operators ran."""

import contextlib
from types import SimpleNamespace

import torch

from torch_ext._ops.catalogue import GEMM_OPS, GROUPED_OPS, SCALED_OPS

MLP, LOSS = "torch_ext::mlp", "torch_ext::linear_cross_entropy"
MOE, PROJECTIONS = "torch_ext::moe", "torch_ext::_projections"
LORA_MLP, NORMED_MLP = "torch_ext::_lora_mlp", "torch_ext::_normed_mlp"
PRODUCTS, GROUPED, SCALED = (
    {op.name() for op in ops} for ops in (GEMM_OPS, GROUPED_OPS, SCALED_OPS)
)
# The gradient of a weight.
SCALED.add("torch_ext::_shared_scales_gemm")


def is_inside(event, names):
    """An autograd kernel calls its operator again."""
    parent = event.cpu_parent
    return parent is not None and (parent.name in names or is_inside(parent, names))


def _all_inside(event):
    return [x for child in event.cpu_children for x in (child, *_all_inside(child))]


@contextlib.contextmanager
def count_products():
    """The counts are set on leaving. A dispatch mode would change the path that it observes.

    `mlps`, `adapted_mlps`, `losses` and `mixtures` count the calls of the blocks. `count` and
    `grouped` count the products outside those calls, and `scaled` all those in FP8. `joined` counts
    the layers outside FP8 that were joined as projections, whose gradients may take fewer products.
    """
    products = SimpleNamespace()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        yield products
    products.scaled = sum(e.name in SCALED and not is_inside(e, SCALED) for e in profile.events())
    ours = PRODUCTS | GROUPED | SCALED | {MLP, LOSS, MOE, PROJECTIONS, LORA_MLP, NORMED_MLP}
    calls = [e.name for e in profile.events() if e.name in ours and not is_inside(e, ours)]
    products.mlps, products.losses = calls.count(MLP) + calls.count(NORMED_MLP), calls.count(LOSS)
    products.mixtures, products.grouped = calls.count(MOE), sum(name in GROUPED for name in calls)
    products.adapted_mlps = calls.count(LORA_MLP)
    joined = [e for e in profile.events() if e.name == PROJECTIONS and not is_inside(e, ours)]
    joined = [e for e in joined if not any("_quantize" in x.name for x in _all_inside(e))]
    products.joined = sum(bool(shape) for e in joined for shape in e.input_shapes[1:4])
    products.count = products.joined + sum(name in PRODUCTS for name in calls)


def operators_of(function):
    """The names of the outermost operators of its second call: ours, and PyTorch's."""
    function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    return [
        [name.removeprefix(home) for name in names if name.startswith(home)]
        for home in ("torch_ext::", "aten::")
    ]
