"""The private operator for q, k and v: their norm, their layers, and the work on their heads."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers.block_calls import dirty_memory
from tests.helpers.support import (
    FLOATS,
    assert_as_accurate,
    capture,
    kernel_names,
    no_synchronisation,
)

projections = torch.ops.torch_ext._projections
WIDTH = 40
ROTATED = {"head_size": 16, "rotated": 16}
NORMALISED = {**ROTATED, "head_norm": True}
WHOLE = {**NORMALISED, "eps": 1e-5, "skips": True}
FORMS = {
    "apart": {"joins": False},
    "apart, of odd widths": {"joins": False, "widths": (17, 8, 3)},
    "one layer after a norm": {"joins": False, "widths": (24,), "eps": 0.1, "copies": True},
    "one launch": {"widths": (136, 24, 24)},
    "one launch of odd widths": {"widths": (17, 8, 3)},
    "only cut": {"head_size": 16, "eps": 1e-5, "centers": True, "offset": 1.0},
    "rotated": ROTATED,
    "without v": {**NORMALISED, "widths": (64, 32)},
    "whole": WHOLE,
    "only normalised": {"head_size": 16, "head_norm": True},
    "wide heads": {**NORMALISED, "head_size": 128, "rotated": 128, "head_offset": 1.0},
    "part of 80 channels": {**NORMALISED, "head_size": 80, "rotated": 32},
    "interleaved": {**NORMALISED, "head_size": 64, "rotated": 40, "interleaved": True},
    "odd heads": {**NORMALISED, "head_size": 21, "rotated": 10},
    "the widest in one pass": {**NORMALISED, "head_size": 256, "rotated": 18},
    "wider": {**NORMALISED, "head_size": 272},
    "wide tables": {**NORMALISED, "tables": torch.float32},
}


def arguments(device, dtype=torch.float64, rows=(3, 50), **form):
    """The tensors and the options of a form."""
    size, rotated = form.get("head_size", 0), form.pop("rotated", 0)
    widths = form.pop("widths", [count * (size or 8) for count in (5, 2, 2)])
    tables = torch.promote_types(form.pop("tables", dtype), dtype)
    shapes = {"input": (*rows, WIDTH)}
    for i, width in enumerate(widths):
        shapes |= {f"weight{i}": (width, WIDTH)} | ({f"bias{i}": (width,)} if i != 1 else {})
    if form.pop("head_norm", False):
        shapes |= {"q_weight": (size,), "k_weight": (size,)}
        form["head_eps"] = 1e-6
    if "eps" in form:
        shapes |= {"norm_weight": (WIDTH,)} | ({"norm_bias": (WIDTH,)} if "centers" in form else {})
    tensors = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    if rotated:
        # One has each sample's own angles, and one is broadcast.
        form["cos"] = torch.randn(rows[0], 1, rows[1], rotated, device=device).to(tables)
        form["sin"] = torch.randn(rows[1], rotated, device=device).to(tables)
    absent = dict.fromkeys(f"{name}{i}" for name in ("weight", "bias") for i in range(3))
    return tensors, {k: v for k, v in absent.items() if k not in tensors} | {"joins": True} | form


def norm(x, weight, eps, offset, centers=False):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide - wide.mean(-1, keepdim=True) if centers else wide
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * (weight + offset)


def rotate(x, cos, sin, interleaved):
    x, others = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = torch.stack([-b, a], -1).flatten(-2) if interleaved else torch.cat([-b, a], -1)
    return torch.cat([x * cos + turned * sin, others], -1)


def formula(input, head_size=0, offset=0.0, head_offset=0.0, linear=F.linear, **given):
    x, results = input, []
    if "eps" in given:
        x = norm(x, given["norm_weight"], given["eps"], offset, "centers" in given)
        x = (x + given.get("norm_bias", 0)).to(input.dtype)
    for i, name in enumerate("qkv"):
        if given[f"weight{i}"] is None:
            break
        y = product = linear(x, given[f"weight{i}"], given[f"bias{i}"])
        if head_size:
            y = y.unflatten(-1, (y.shape[-1] // head_size, head_size)).transpose(1, 2)
        if f"{name}_weight" in given:
            y = norm(y, given[f"{name}_weight"], given["head_eps"], head_offset).to(y.dtype)
        if "cos" in given and name != "v":
            y = rotate(y, given["cos"], given["sin"], "interleaved" in given)
        results.append(y.to(product.dtype))
    return results + [input.clone()] * ("copies" in given or "skips" in given)


def upstream_for(results):
    """One is transposed, and one starts off a vector's boundary."""
    upstream = [torch.randn_like(y, memory_format=torch.contiguous_format) for y in results]
    upstream[0] = upstream[0].mT.contiguous().mT
    upstream[-1] = F.pad(upstream[-1].flatten(), (1, 0))[1:].view_as(upstream[-1])
    return upstream


def outcome(function, tensors, options, upstream, dtype=None, frozen=()):
    given = {name: x.detach().to(dtype) for name, x in tensors.items()}
    wanted = {name: x.requires_grad_() for name, x in given.items() if name not in frozen}
    results = function(**given, **options)
    pairs = [(y, g.to(y.dtype)) for y, g in zip(results, upstream, strict=True) if y.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, [*wanted.values()], grads)
    return dict(enumerate(results)) | dict(zip(wanted, found, strict=True))


@pytest.fixture
def poisons():
    with dirty_memory():
        yield


def check(device, dtype, form, frozen=(), **sizes):
    tensors, options = arguments(device, dtype, **form, **sizes)
    upstream = upstream_for(formula(**tensors, **options))
    ours, stock, exact = (
        outcome(function, tensors, options, upstream, wide, frozen)
        for function, wide in [(projections, dtype), (formula, dtype), (formula, torch.float64)]
    )
    if dtype == torch.float64:
        torch.testing.assert_close(ours, exact, rtol=1e-9, atol=1e-9)
    else:
        assert_as_accurate(ours, stock, exact, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_against_fp64(device, dtype, form, poisons):
    check(device, dtype, FORMS[form])


@pytest.mark.parametrize("form", ["apart", "rotated", "whole"])
@pytest.mark.parametrize(
    "frozen",
    [
        (),
        ("input",),
        ("input", "norm_weight", "weight1", "bias0", "q_weight"),
        ("weight0", "weight1", "weight2", "q_weight", "k_weight"),
    ],
    ids=str,
)
def test_some_tensors_are_frozen(gemm_device, form, frozen, poisons):
    check(gemm_device, torch.bfloat16, FORMS[form], frozen)


@pytest.mark.parametrize("rows", [(1, 1), (0, 3), (2, 0), (3, 2500)], ids=str)
def test_few_and_many_rows(device, rows, poisons):
    """With many, a block of the backward kernel takes several turns."""
    check(device, torch.bfloat16, FORMS["wide heads"] | {"eps": 1e-5}, rows=rows)


@pytest.mark.parametrize("form", ["apart", "only cut", "whole"])
def test_autocast(device, form):
    tensors, options = arguments(device, torch.float32, **FORMS[form])

    def cast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    upstream = upstream_for(cast(formula)(**tensors, **options))
    ours, stock = (outcome(cast(f), tensors, options, upstream) for f in (projections, formula))
    exact = outcome(formula, tensors, options, upstream, torch.float64)
    assert_as_accurate(ours, stock, exact, torch.bfloat16)


@pytest.mark.parametrize("form", ["apart", "only cut", "rotated", "whole"])
@pytest.mark.parametrize("frozen", [(), ("weight0", "weight1", "weight2"), ("input",)], ids=str)
def test_higher_derivatives(device, form, frozen):
    tensors, options = arguments(device, rows=(2, 2), **FORMS[form])
    leaves = [x.requires_grad_(name not in frozen) for name, x in tensors.items()]

    def function(*leaves):
        return tuple(projections(**dict(zip(tensors, leaves, strict=True)), **options))

    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, leaves, **checks)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("form", ["apart", "whole"])
@pytest.mark.parametrize("used", [1, -1])
def test_an_unused_result_gives_no_gradients(device, form, used):
    tensors, options = arguments(device, **FORMS[form])
    leaves = [x.requires_grad_() for x in tensors.values()]
    grads = (
        torch.autograd.grad(f(**tensors, **options)[used].sum(), leaves, allow_unused=True)
        for f in (projections, formula)
    )
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("form", ["apart", "whole"])
def test_its_flops_are_counted(device, form):
    tensors, options = arguments(device, **FORMS[form])
    upstream, counts = upstream_for(formula(**tensors, **options)), []
    for function in (projections, formula):
        with FlopCounterMode(display=False) as counter:
            outcome(function, tensors, options, upstream)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def test_it_does_not_keep_the_normalised_input(cuda):
    tensors, options = arguments(cuda, torch.bfloat16, (4, 2048), **FORMS["wide heads"], eps=0.1)
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    q, k, v = projections(**{name: x.requires_grad_() for name, x in tensors.items()}, **options)
    # q and k are there before and after their norm.
    held = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
    assert 0 <= held - 2 * (q.nbytes + k.nbytes) - v.nbytes < tensors["input"].nbytes


def test_the_input_may_change_only_if_it_is_copied(device):
    tensors, options = arguments(device, **WHOLE)
    x = tensors.pop("input").requires_grad_()
    (expected,) = torch.autograd.grad(projections(x, **tensors, **options)[0].sum(), x)
    changed = x.clone()
    kept, copied = (projections(changed, **tensors, **options, copies=c)[0] for c in (False, True))
    changed.mul_(2)
    torch.testing.assert_close(torch.autograd.grad(copied.sum(), x)[0], expected)
    with pytest.raises(RuntimeError, match="inplace"):
        kept.sum().backward()


def test_a_checkpoint_and_compiled_autograd_give_the_same(device, fresh_compiler):
    tensors, options = arguments(device, **WHOLE)
    upstream = upstream_for(formula(**tensors, **options))
    expected = outcome(projections, tensors, options, upstream)

    def checkpointed(**given):
        return checkpoint(lambda: projections(**given), use_reentrant=False)

    torch.testing.assert_close(outcome(checkpointed, tensors, options, upstream), expected)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        torch.testing.assert_close(outcome(projections, tensors, options, upstream), expected)


def test_the_same_bits_in_a_replayed_graph(cuda):
    tensors, options = arguments(cuda, torch.bfloat16, rows=(3, 2500), **WHOLE)
    upstream = upstream_for(formula(**tensors, **options))
    with no_synchronisation():
        expected = outcome(projections, tensors, options, upstream)
    graph, replayed = capture(lambda: outcome(projections, tensors, options, upstream))
    graph.replay()
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)


def test_a_launch_each_for_the_norm_the_layers_and_the_heads(hopper):
    tensors, options = arguments(hopper, torch.bfloat16, (4, 2048), **FORMS["wide heads"], eps=0.1)
    tensors |= dict.fromkeys(["bias0", "bias2"])
    names = kernel_names(lambda: projections(**tensors, **options))
    kinds = [
        kind for name in names for kind in ("norm_", "gemm_", "rotary_") if f"::{kind}" in name
    ]
    assert (len(names), kinds) == (3, ["norm_", "gemm_", "rotary_"])
