"""The private operators in FP8 that convert calls, against the recipe and their own parts."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers import fp8
from tests.helpers.block_calls import assert_same_bits, dirty_memory
from tests.helpers.support import capture, kernel_names, no_synchronisation
from tests.ops.test_fp8_layers import RECIPE_BOUND
from tests.ops.test_projections import WHOLE, arguments, formula, outcome, upstream_for
from torch_ext._library import ops

WIDTHS = {"widths": (256, 128, 128)}
FORMS = {
    "apart": WIDTHS | {"joins": False},
    "one layer after a norm": {"joins": False, "widths": (75,), "eps": 0.1, "copies": True},
    "only cut": WIDTHS | {"head_size": 16, "eps": 1e-5, "centers": True, "offset": 1.0},
    "whole": WIDTHS | WHOLE,
}
FROZEN = [(), ("input", "norm_weight", "weight1"), ("weight0", "weight1", "weight2")]
projections = partial(ops._projections, precision="fp8")


def recipe(dtype):
    """The formula on fp64 tensors, which rounds where the operator does."""

    def linear(x, weight, bias):
        return fp8.stored(fp8.layer(x, weight, bias, dtype), dtype)

    return partial(formula, linear=linear)


@pytest.mark.parametrize("frozen", FROZEN, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [(1, 9), (3, 100)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_projections_follow_the_recipe(device, form, rows, dtype, frozen):
    tensors, options = arguments(device, dtype, rows, **FORMS[form])
    upstream = upstream_for(formula(**tensors, **options))
    with dirty_memory():
        ours = outcome(projections, tensors, options, upstream, dtype, frozen)
    wanted = outcome(recipe(dtype), tensors, options, upstream, torch.float64, frozen)
    for name, x in wanted.items():
        assert ours[name].dtype == dtype
        assert fp8.error_of(ours[name], x) <= RECIPE_BOUND["mlp"], name
    with torch.no_grad():
        assert_same_bits(projections(**tensors, **options)[0], ours[0])


@pytest.mark.parametrize("form", FORMS)
def test_projections_in_other_modes(device, form):
    tensors, options = arguments(device, torch.float32, **FORMS[form])
    upstream = upstream_for(formula(**tensors, **options))
    expected = outcome(projections, tensors, options, upstream)

    def checkpointed(**given):
        return checkpoint(lambda: projections(**given), use_reentrant=False)

    assert_same_bits(outcome(checkpointed, tensors, options, upstream), expected)
    cast = outcome(torch.autocast(device, torch.bfloat16)(projections), tensors, options, upstream)
    assert cast[0].dtype == torch.bfloat16
    assert max(fp8.error_of(cast[name], x) for name, x in expected.items()) < 0.06

    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = projections(**leaves, **options)
    grads = torch.autograd.grad(results, [*leaves.values()], upstream, create_graph=True)
    assert max(map(fp8.error_of, grads, map(expected.get, leaves))) < 0.09
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(tensors["input"], torch.ones_like(tensors["input"]))
        value, tangent = forward_ad.unpack_dual(
            projections(**tensors | {"input": dual}, **options)[0]
        )
    assert tangent is not None and fp8.error_of(value, expected[0]) < 0.01


@pytest.mark.parametrize("form", ["apart", "whole"])
def test_an_unused_projection_gets_no_gradient(device, form):
    tensors, options = arguments(device, torch.float32, **FORMS[form])
    leaves = [x.requires_grad_() for x in tensors.values()]
    upstream = torch.randn_like(formula(**tensors, **options)[1])
    ours, stock = (
        torch.autograd.grad(f(**tensors, **options)[1], leaves, upstream, allow_unused=True)
        for f in (projections, formula)
    )
    for found, wanted in zip(ours, stock, strict=True):
        assert found is wanted or fp8.error_of(found, wanted) < 0.09


def test_projections_in_a_replayed_graph(hopper):
    tensors, options = arguments(hopper, torch.bfloat16, (3, 2500), **FORMS["whole"])
    upstream = upstream_for(formula(**tensors, **options))
    with no_synchronisation():
        expected = outcome(projections, tensors, options, upstream)
    graph, replayed = capture(lambda: outcome(projections, tensors, options, upstream))
    graph.replay()
    assert_same_bits(replayed, expected)


def test_projections_refuse_what_fp8_does_not_take(device):
    tensors, options = arguments(device, torch.float32, widths=(128, 100))
    with pytest.raises(RuntimeError, match="expected parts of whole blocks"):
        projections(**tensors, **options)
    with pytest.raises(RuntimeError, match="expected no precision beside adapters"):
        projections(**tensors, **options, lora_a0=tensors["weight0"], lora_b0=tensors["weight0"])


NORMS = {
    "skip": {"skips": True, "adds_second": True},
    "centred copy": {"centers": True, "copies": True, "offset": 1.0},
    "sum": {"adds_second": True},
    "alone": {},
}


def mlp_arguments(device, dtype, form, **sizes):
    tensors = fp8.arguments("mlp", device, dtype, **{"tokens": (2, 300), "width": 136} | sizes)
    tensors["norm_weight"] = torch.randn_like(tensors["down_bias"])
    if "centers" in NORMS[form]:
        tensors["norm_bias"] = torch.randn_like(tensors["down_bias"])
    if form == "sum":
        tensors["addend"] = torch.randn_like(tensors["input"])
    return tensors, NORMS[form] | {"eps": 1e-5, "precision": "fp8"}


def norm_then_mlp(input, norm_weight, eps, norm_bias=None, addend=None, dtype=None, **rest):
    offset, adds = rest.pop("offset", 0.0), rest.pop("adds_second", False)
    flags = [rest.pop(name, False) for name in ("centers", "skips", "copies")]
    x, *second = ops._norm(input, norm_weight, norm_bias, addend, eps, offset, *flags, dtype)
    return [tx.mlp(x, **rest, residual=second[0] if adds else None), *second]


@pytest.mark.parametrize("frozen", [(), ("input", "norm_weight"), ("up", "gate", "down")], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, "autocast"], ids=str)
@pytest.mark.parametrize("form", NORMS)
def test_a_normed_mlp_has_the_bits_of_its_parts(device, form, dtype, frozen):
    casts = dtype == "autocast"
    tensors, options = mlp_arguments(device, torch.float32 if casts else dtype, form)
    options["dtype"] = torch.bfloat16 if casts else None
    ours, parts = map(
        torch.autocast(device, torch.bfloat16, casts), [ops._normed_mlp, norm_then_mlp]
    )
    upstream = upstream_for(parts(**tensors, **options))
    expected = outcome(parts, tensors, options, upstream, frozen=frozen)

    def checkpointed(**given):
        return checkpoint(lambda: ours(**given), use_reentrant=False)

    with dirty_memory():
        for function in ours, checkpointed:
            assert_same_bits(outcome(function, tensors, options, upstream, frozen=frozen), expected)
    with torch.no_grad():
        assert_same_bits(ours(**tensors, **options)[0], expected[0])


def test_higher_derivatives_and_flops_of_a_normed_mlp(device):
    tensors, options = mlp_arguments(device, torch.float32, "skip")

    def all_of(function):
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
        with FlopCounterMode(display=False) as counter:
            loss = function(**leaves, **options)[0].square().sum()
        (grad,) = torch.autograd.grad(loss, leaves["input"], create_graph=True)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(tensors["up"], tensors["gate"])
            tangent = forward_ad.unpack_dual(function(**tensors | {"up": dual}, **options)[0])[1]
        return torch.autograd.grad(grad.square().sum(), leaves["up"])[0], tangent, counter

    (*ours, counter), (*parts, _) = map(all_of, [ops._normed_mlp, norm_then_mlp])
    assert_same_bits(ours, parts)
    assert counter.get_total_flops() == 2 * 600 * 256 * (2 * 256 + 136)


def test_no_activation_of_a_normed_mlp_has_a_pass_of_its_own(hopper):
    sizes = {"tokens": (4096,), "width": 1024, "inner": 4096}
    tensors, options = mlp_arguments(hopper, torch.bfloat16, "skip", **sizes)
    tensors = {name: x for name, x in tensors.items() if "bias" not in name}
    names = kernel_names(lambda: ops._normed_mlp(**tensors, **options))
    kinds = ["norm_forward", "Normalise", "Copy", "Copy", "HiddenLayer", "Copy", "gemm_kernel"]
    assert all(kind in name for kind, name in zip(kinds, names, strict=True))
