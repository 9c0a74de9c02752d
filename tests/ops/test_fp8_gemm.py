"""gemm and grouped_gemm of FP8 operands."""

import itertools
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_ext as tx
from tests.helpers.fp8 import E4M3, E5M2, SCALINGS, scaled, small_integers
from tests.helpers.support import (
    ACTIVATIONS,
    LAYOUTS,
    NAN,
    activated,
    assert_only_view_written,
    assert_rounded,
    capture,
    guarded,
    kernel_names,
    no_synchronisation,
    poisoned,
    scaled_reference,
)
from torch_ext._library import ops
from torch_ext._ops.plan import Plan, forced

RESULTS = [torch.bfloat16, torch.float16, torch.float32]
OFFSETS = [2, 3, 3, 70, 128, 390, 393]


def operands(m, n, k, device, layout="nt", batch=(), aligned=True, kinds=(E4M3, E4M3)):
    return [
        small_integers((*batch, *shape), device, kind, transposed=order == "t", aligned=aligned)
        for shape, kind, order in zip([(m, k), (k, n)], kinds, layout, strict=True)
    ]


def check(a, b, scaling, c=None, *, dtype=torch.float32, out=None, **options):
    scales, x, y = scaled(a, b, scaling)
    epilogue = {name: options[name] for name in ("alpha", "beta", "bias") if name in options}
    exact, magnitude = scaled_reference(x @ y, x.abs() @ y.abs(), c, **epilogue)
    exact, magnitude = activated(exact, magnitude, options.get("activation"))
    out = poisoned(exact.shape, dtype, a.device) if out is None else out
    assert tx.gemm(a, b, c, out=out, **scales, **options) is out
    assert_rounded(out, exact, magnitude, torch.float32)
    assert_only_view_written(out)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [(77, 100, 100), (1, 1, 1), (260, 272, 400), (5, 300, 1100)])
def test_any_layout_and_size(gemm_device, scaling, layout, size):
    check(*operands(*size, gemm_device, layout, aligned=size[0] % 2 == 0), scaling)


@pytest.mark.parametrize("kinds", [*itertools.product([E4M3, E5M2], repeat=2)], ids=str)
@pytest.mark.parametrize("scaling", ["row", "block", "fine"])
def test_both_kinds(device, kinds, scaling):
    check(*operands(130, 200, 300, device, kinds=kinds), scaling)


@pytest.mark.parametrize("kind", [E4M3, E5M2], ids=str)
def test_every_value_of_a_kind(device, kind):
    values = torch.arange(256, device=device).byte().view(kind)[:, None]
    one = torch.ones(1, 1, device=device).to(kind)
    for product in tx.gemm(values, one), tx.gemm(one, values.T).T:
        torch.testing.assert_close(product, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", RESULTS, ids=str)
@pytest.mark.parametrize("addends", RESULTS, ids=str)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_the_whole_epilogue(gemm_device, dtype, addends, activation):
    c, bias = (guarded(shape, addends, gemm_device) for shape in [(150, 200), (200,)])
    alpha = torch.tensor(0.01, device=gemm_device)
    options = {"alpha": alpha, "beta": -2, "bias": bias, "activation": activation}
    check(*operands(150, 200, 260, gemm_device), "block", c, dtype=dtype, **options)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_batches_and_a_transposed_result(device, scaling):
    a, b = operands(130, 140, 150, device, batch=(2, 3))
    check(a, b, scaling)
    check(a.contiguous(), b[0, 0], scaling)
    check(a[:, :1], b[0, :1].expand(3, -1, -1), scaling)
    check(a[..., :1, :], b[:1, :1].expand(2, 3, -1, -1), scaling)
    check(
        a[0, 0], b[0, 0], scaling, out=poisoned((130, 140), torch.float32, device, transposed=True)
    )


@pytest.mark.parametrize("size", [(0, 5, 7), (5, 0, 7), (5, 7, 0)])
def test_empty_sides(device, size):
    a, b = operands(*size, device)
    bias = torch.randn(size[1], device=device)
    result = tx.gemm(
        a, b, bias=bias, out_dtype=torch.float32, a_scale=torch.ones((), device=device)
    )
    assert torch.equal(result, bias.expand(size[:2]))


def test_defaults_and_the_public_operator(device):
    a, b = operands(9, 8, 7, device)
    half = torch.tensor(0.5, device=device)
    exact = (a.float() @ b.float()).bfloat16()
    for gemm in tx.gemm, torch.ops.torch_ext.gemm:
        assert torch.equal(gemm(a, b), exact)
        assert torch.equal(gemm(a, b, b_scale=half[None]), exact / 2)
        assert torch.equal(gemm(a, b, alpha=half, a_scale=half, out=exact.clone()), exact / 4)
        assert not gemm(a, b, alpha=0, a_scale=half * NAN).any()


@given(
    st.tuples(*[st.integers(1, 300)] * 3),
    st.sampled_from(LAYOUTS),
    st.sampled_from(list(SCALINGS)),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
)
def test_random_products(device, size, layout, scaling, aligned, split_k):
    check(*operands(*size, device, layout, aligned=aligned), scaling, split_k=split_k)


def test_a_long_sum_keeps_its_small_terms(device):
    """Tensor cores alone would stop adding at about 2^14."""
    ones = torch.ones(64, 1 << 17, device=device).to(E4M3)
    assert (tx.gemm(ones, ones.T, out_dtype=torch.float32, split_k=1) == 1 << 17).all()


def test_ordinary_values(device):
    a, b = (
        torch.randn(shape, device=device).mul(50).to(E4M3) for shape in [(200, 4096), (4096, 300)]
    )
    scales, x, y = scaled(a, b, "block")
    error = tx.gemm(a, b, out_dtype=torch.float32, **scales) - x @ y
    assert error.norm() < 2**-11 * (x @ y).norm()


@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_pytorchs_scaled_product_agrees(hopper, scaling):
    a, b = (torch.randn(256, 512, device=hopper).to(E4M3) for _ in range(2))
    scales, _, _ = scaled(a, b.T, scaling)
    stock = torch._scaled_mm(
        a, b.T, *(s.clone() for s in scales.values()), out_dtype=torch.bfloat16
    )
    assert (tx.gemm(a, b.T, **scales) - stock).float().norm() < 2**-8 * stock.float().norm()


def test_a_row_has_the_same_bits_in_any_batch(device):
    a, b = (torch.randn(shape, device=device).to(E4M3) for shape in [(300, 700), (700, 200)])
    scales, _, _ = scaled(a, b, "row")
    alone = tx.gemm(a[7:8], b, a_scale=scales["a_scale"][7:8], b_scale=scales["b_scale"], split_k=2)
    assert torch.equal(alone, tx.gemm(a, b, split_k=2, **scales)[7:8])


PLANS = [{}, {"pingpong": True, "cluster_rows": 2}, {"cluster_rows": 2, "cluster_cols": 2}]


@pytest.mark.parametrize("options", [*PLANS, {"split_k": 3}, {"stream_k": True}], ids=str)
@pytest.mark.parametrize("consumer", ops._gemm_consumer_shapes("fp8"), ids=str)
def test_every_plan(hopper, consumer, options):
    with forced(Plan(*consumer, **options)):
        for scaling, size in itertools.product(SCALINGS, [(650, 530, 1300), (4200, 2100, 600)]):
            check(*operands(*size, hopper), scaling)


def check_grouped(a, b, scaling, offsets=OFFSETS):
    """Whatever lies in no group is NaN, and so is an empty group's matrix, with their scales."""
    scales, x, y = scaled(a, b, scaling)
    cuts_rows, groups = b.dim() == 3, list(itertools.pairwise(offsets))
    shape = (len(a), b.shape[2]) if cuts_rows else (len(groups), len(a), b.shape[1])
    exact, magnitude = (a.new_zeros(shape, dtype=torch.float64) for _ in range(2))
    bias = torch.randn(len(groups), shape[-1], device=a.device)
    for group, (begin, end) in enumerate(groups):
        rows = slice(begin, end)
        at, p, q = (rows, x[rows], y[group]) if cuts_rows else (group, x[:, rows], y[rows])
        if begin < end:
            exact[at], magnitude[at] = scaled_reference(p @ q, p.abs() @ q.abs(), bias=bias[group])
        elif cuts_rows:
            b[group].view(torch.uint8).fill_(0xFF)
            scales["b_scale"][group] = NAN
    for outside in slice(offsets[0]), slice(offsets[-1], None):
        for cut in [a] if cuts_rows else [a.T, b]:
            cut[outside].view(torch.uint8).fill_(0xFF)
        if cuts_rows and len(scales["a_scale"]) == len(a):
            scales["a_scale"][outside] = NAN
    out = poisoned(shape, torch.float32, a.device)
    bounds = torch.tensor(offsets, device=a.device)
    tx.grouped_gemm(a, b, offsets=bounds, bias=bias, out=out, **scales)
    assert_rounded(out, exact, magnitude, torch.float32)
    assert_only_view_written(out)


def grouped_operands(cut, device, layout="nt", sides=(150, 200), aligned=True, offsets=OFFSETS):
    length, (k, n) = offsets[-1] + 7, sides
    if cut == "sum":
        return operands(k, n, length, device, layout, aligned=aligned)
    a, b = operands(length, n, k, device, layout, (len(offsets) - 1,), aligned)
    return a[0], b


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", ["rows", "sum"])
def test_groups(gemm_device, scaling, layout, cut):
    check_grouped(*grouped_operands(cut, gemm_device, layout, aligned=layout[0] == "n"), scaling)


@given(
    st.lists(st.sampled_from([0, 1, 3, 127, 128, 129, 256]), min_size=2, max_size=6),
    st.sampled_from(["rows", "sum"]),
    st.sampled_from(list(SCALINGS)),
)
def test_random_groups(device, lengths, cut, scaling):
    offsets = list(itertools.accumulate(lengths))
    a, b = grouped_operands(cut, device, sides=(75, 130), offsets=offsets)
    check_grouped(a, b, scaling, offsets)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("consumer", ops._gemm_consumer_shapes("fp8"), ids=str)
def test_every_grouped_plan(hopper, consumer, options):
    offsets = [*OFFSETS, 1500, 1500, 4000]
    with forced(Plan(*consumer, **options)):
        for cut, scaling in itertools.product(["rows", "sum"], ["row", "block", "fine"]):
            a, b = grouped_operands(cut, hopper, sides=(700, 1300), offsets=offsets)
            check_grouped(a, b, scaling, offsets)


def test_groups_take_pytorchs_scales_of_rows(device):
    a, b = grouped_operands("rows", device)
    scales, _, _ = scaled(a, b, "row")
    offsets = torch.tensor(OFFSETS, device=device)
    short = {name: scale.squeeze(1) for name, scale in scales.items()}
    expected = tx.grouped_gemm(a, b, offsets=offsets, **scales)
    assert torch.equal(torch.ops.torch_ext.grouped_gemm(a, b, offsets=offsets, **short), expected)


@pytest.mark.parametrize(
    ("name", "shape", "cuts_rows"),
    [
        ("a_scale", [2], True),
        ("a_scale", [2, 1], True),
        ("b_scale", [2, 2], True),
        ("a_scale", [2], False),
        ("a_scale", [1, 2], False),
        ("b_scale", [2], False),
        ("b_scale", [2, 1], False),
    ],
)
def test_a_scale_for_each_group_does_not_pass_for_one_of_blocks(device, name, shape, cuts_rows):
    """There are two groups, and two blocks along every side."""
    a, b = operands(256, 256, 256, device)
    options = {"offsets": torch.tensor([0, 10, 256]).to(device), name: torch.ones(shape).to(device)}
    with pytest.raises(RuntimeError, match=rf"expected {name} .* got {re.escape(str(shape))}"):
        tx.grouped_gemm(a, b.expand(2, -1, -1) if cuts_rows else b, **options)


def test_scales_are_read_on_the_device_by_our_kernel(hopper):
    a, b = operands(200, 200, 300, hopper)
    scales, _, _ = scaled(a, b, "row")
    scales = {name: scale.clone() for name, scale in scales.items()}
    with no_synchronisation():
        before = tx.gemm(a, b, **scales)
    graph, result = capture(lambda: tx.gemm(a, b, **scales))
    scales["a_scale"].mul_(2)
    graph.replay()
    assert torch.equal(result, 2 * before)
    assert ["Fp8Loop" in name for name in kernel_names(lambda: tx.gemm(a, b, **scales))] == [True]


@pytest.mark.parametrize("compiles", [False, True])
def test_gradients(device, fresh_compiler, compiles):
    a, b = operands(20, 30, 140, device)
    scales, _, _ = scaled(a, b, "row")
    c, bias, alpha = (torch.randn(shape, device=device) for shape in [(20, 30), (30,), ()])
    leaves = [x.clone().requires_grad_() for x in (*scales.values(), c, bias, alpha)]

    def ours(a_scale, b_scale, c, bias, alpha):
        options = {"alpha": alpha, "bias": bias, "activation": "silu", "out_dtype": torch.float32}
        return tx.gemm(a, b, c, beta=2, a_scale=a_scale, b_scale=b_scale, **options)

    def exact(a_scale, b_scale, c, bias, alpha):
        product = (a.double() * a_scale) @ (b.double() * b_scale)
        return ACTIVATIONS["silu"](alpha * product + 2 * c + bias)

    function = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    found, wanted = (torch.autograd.grad(f(*leaves).sum(), leaves) for f in (function, exact))
    mapped = torch.func.grad(lambda *x: ours(*x).sum(), tuple(range(5)))(*leaves)
    for x, y in zip(found + mapped, wanted * 2, strict=True):
        assert (x - y).norm() < 1e-4 * y.norm()


@pytest.mark.parametrize("cut", [None, "rows", "sum"])
def test_compile_and_export(device, fresh_compiler, cut):
    class Product(torch.nn.Module):
        def forward(self, a, b, a_scale, b_scale, offsets):
            if cut is None:
                return tx.gemm(a, b, a_scale=a_scale, b_scale=b_scale)
            return tx.grouped_gemm(a, b, offsets=offsets, a_scale=a_scale, b_scale=b_scale)

    compiled = torch.compile(Product(), fullgraph=True, dynamic=True)
    for sides in [(150, 200), (300, 270)]:
        a, b = grouped_operands(cut or "sum", device, sides=sides)
        inputs = (a, b, *scaled(a, b, "block")[0].values(), torch.tensor(OFFSETS, device=device))
        expected = Product()(*inputs)
        assert torch.equal(compiled(*inputs), expected)
    assert torch.equal(torch.export.export(Product(), inputs).module()(*inputs), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"a": torch.zeros(4, 200)},
            "expected a to be float8_e4m3fn or float8_e5m2.*torch.float32",
        ),
        ({"b": torch.zeros(200, 3).bfloat16()}, "expected b to be float8_e4m3fn.*torch.bfloat16"),
        ({"b": torch.zeros(200, 3).to(torch.float8_e4m3fnuz)}, "expected b .*float8_e4m3fnuz"),
        ({"a_scale": torch.ones(4)}, r"a_scale .* \[4, 1\] or \[4, 2\] for a of .*got \[4\]"),
        ({"a_scale": torch.ones(4, 200)}, r"a_scale .*got \[4, 200\]"),
        ({"a_scale": torch.ones(2, 4, 1)}, r"a_scale .*got \[2, 4, 1\]"),
        ({"b_scale": torch.ones(3, 1)}, r"b_scale .* \[1, 3\] or \[2, 1\] for b of .*got \[3, 1\]"),
        ({"b_scale": torch.ones(1).double()}, "b_scale to be torch.float32, got torch.float64"),
        ({"bias": torch.ones(3).double()}, "bias to be float16, bfloat16 or float32"),
        ({"out_dtype": E4M3}, "out_dtype to be float16, bfloat16 or float32"),
    ],
)
@pytest.mark.parametrize("where", ["real", "meta"])
def test_errors(device, change, message, where):
    a, b = operands(4, 3, 200, "cpu")
    arguments = {"a": a, "b": b, "a_scale": torch.ones(()), "out": torch.full((4, 3), 7.0)} | change
    target = device if where == "real" else where
    arguments = {k: x.to(target) if torch.is_tensor(x) else x for k, x in arguments.items()}
    with pytest.raises(RuntimeError, match=message):
        tx.gemm(**arguments)
    assert where == "meta" or (arguments["out"] == 7).all()


def test_out_must_not_hold_a_scale(device):
    out = torch.ones(4, 3, device=device)
    with pytest.raises(RuntimeError, match="a_scale"):
        tx.gemm(*operands(4, 3, 5, device), a_scale=out[:, :1], out=out)
