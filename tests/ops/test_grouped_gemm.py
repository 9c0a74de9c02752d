"""The results of grouped_gemm in both forms, against fp64."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.groups import (
    FORMS,
    SIZES,
    assert_grouped,
    check_grouped,
    exact_in_tf32,
    problem,
    reference,
)
from tests.helpers.support import ACTIVATIONS, FLOATS, HALVES, LAYOUTS, NAN, guarded, poisoned

pytestmark = pytest.mark.parametrize("form", FORMS)
BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_types_and_layouts(gemm_device, form, dtype, layout):
    check_grouped(problem(form, SIZES, 72, 136, dtype, gemm_device, layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tf32(cuda, allow_tf32, form, layout):
    inputs = exact_in_tf32(problem(form, SIZES, 72, 136, torch.float32, cuda, layout))
    check_grouped(inputs, inputs.c(), alpha=0.5, bias=inputs.bias())


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "n"), [(75, 40), (40, 75), (1, 1)])
def test_odd_sizes_and_unaligned_rows(device, form, dtype, layout, k, n):
    inputs = problem(form, SIZES, k, n, dtype, device, layout, aligned=False)
    out = poisoned(inputs.shape, dtype, device, aligned=False)
    check_grouped(inputs, inputs.c(aligned=False), bias=inputs.bias(aligned=False), out=out)


@pytest.mark.parametrize(("k", "n"), [(64, 128), (75, 75)])
@pytest.mark.parametrize("margins", [(0, 0), (0, 300), (300, 0)])
def test_dense_tensors_and_a_new_result(device, form, k, n, margins):
    a, b, offsets = problem(form, SIZES, k, n, BF16, device, margins=margins)
    result = tx.grouped_gemm(a.contiguous(), b.contiguous(), offsets=offsets)
    assert result.is_contiguous() and result.dtype == BF16
    assert_grouped(result, reference(a, b, offsets), BF16)


@pytest.mark.parametrize(("groups", "longest"), [(300, 90), (2500, 4)])
def test_many_groups(device, form, groups, longest):
    inputs = problem(form, torch.randint(longest, (groups,)).tolist(), 16, 24, BF16, device)
    check_grouped(inputs, bias=inputs.bias())


@pytest.mark.parametrize(
    ("sizes", "margins", "k", "n"),
    [
        ([3, 0, 70], (2, 2), 0, 8),
        ([3, 0, 70], (2, 2), 8, 0),
        ([0, 0], (0, 0), 8, 8),
        ([0, 0], (70, 3), 8, 8),
        ([], (0, 0), 8, 8),
        ([], (70, 3), 8, 8),
    ],
    ids=["K=0", "N=0", "T=0", "all empty", "G=T=0", "G=0"],
)
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_nothing_to_multiply(gemm_device, form, dtype, sizes, margins, k, n):
    inputs = problem(form, sizes, k, n, dtype, gemm_device, margins=margins)
    check_grouped(inputs)
    check_grouped(inputs, inputs.c(), beta=2, bias=inputs.bias(), activation="silu")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_the_whole_epilogue(gemm_device, form, dtype, activation):
    inputs = problem(form, SIZES, 40, 72, dtype, gemm_device)
    alpha, beta = torch.tensor([0.25, -2], device=gemm_device)
    check_grouped(
        inputs, inputs.c(), alpha=alpha, beta=beta, bias=inputs.bias(), activation=activation
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_pre_activation(gemm_device, form, dtype):
    a, b, offsets = inputs = problem(form, SIZES, 40, 72, dtype, gemm_device)
    c, bias = inputs.c(), inputs.bias()
    results = torch.ops.torch_ext._grouped_gemm_with_pre_activation(
        a, b, c, bias, None, None, 0.25, 2, None, "gelu", offsets
    )
    for result, activation in zip(results, ["gelu", None], strict=True):
        expected = reference(*inputs, c, alpha=0.25, beta=2, bias=bias, activation=activation)
        assert_grouped(result, expected, dtype)


@pytest.mark.parametrize("out_dtype", [BF16, torch.float32], ids=str)
def test_strided_and_broadcast_addends_and_results(device, form, out_dtype):
    inputs = problem(form, SIZES, 40, 72, BF16, device)
    *_, rows, cols = inputs.shape
    for shape in [(), (cols,), (rows, 1), (rows, cols)]:
        bias = guarded((cols,), BF16, device).expand(len(SIZES), cols)
        check_grouped(inputs, guarded(shape, BF16, device), bias=bias, out_dtype=out_dtype)
    c, bias = (make(torch.float32, transposed=True) for make in (inputs.c, inputs.bias))
    check_grouped(inputs, c, bias=bias, out_dtype=out_dtype)
    out = poisoned(inputs.shape, out_dtype, device, transposed=True)
    check_grouped(inputs, c, bias=bias, out=out)


def test_operands_without_a_unit_stride(device, form):
    a, b, _ = inputs = problem(form, SIZES, 40, 72, BF16, device)
    a, b = (torch.stack([x, torch.full_like(x, NAN)], -1)[..., 0] for x in (a, b))
    check_grouped(inputs._replace(a=a, b=b))
    shared = guarded(b.shape[1:], BF16, device).expand(b.shape)
    check_grouped(inputs._replace(b=shared))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_accumulation_in_place_in_fp32(gemm_device, form, dtype):
    inputs = problem(form, SIZES, 136, 72, dtype, gemm_device, "tn")
    total = inputs.c(torch.float32)
    for _ in range(2):
        check_grouped(inputs, total, out=total)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_factor_of_0_leaves_its_term_out(device, form, as_tensor):
    inputs = problem(form, SIZES, 40, 72, BF16, device)
    zero = torch.zeros((), device=device) if as_tensor else 0
    check_grouped(inputs, inputs.c().fill_(NAN), beta=zero)
    inputs.a.fill_(NAN)
    check_grouped(inputs, inputs.c(), alpha=zero, bias=inputs.bias())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_of_either_type_and_any_stride(device, form, dtype):
    inputs = problem(form, SIZES, 40, 72, BF16, device)
    offsets = inputs.offsets.to(dtype)
    for view in (offsets, torch.stack([-offsets, offsets, -offsets], 1)[:, 1]):
        check_grouped(inputs._replace(offsets=view))
    check_grouped(inputs._replace(offsets=offsets[3].expand(len(offsets))))


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_in_one_group_stays_there(device, form, dtype, layout):
    a, b, offsets = problem(form, [70, 3, 70], 40, 72, dtype, device, layout)
    expected = tx.grouped_gemm(a, b, offsets=offsets)
    rows = slice(*offsets[1:3].tolist())
    if form == "rows":
        a[rows] = b[1] = expected[rows] = NAN
    else:
        a[:, rows] = b[rows] = expected[1] = NAN
    result = tx.grouped_gemm(a, b, offsets=offsets)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_lazily_negated_inputs(device, form):
    a, b, offsets = problem(form, [3, 0, 9], 8, 8, torch.float32, device)
    expected = reference(-a, b, offsets)
    for out in (None, torch.empty_like(expected[0], dtype=a.dtype)):
        result = tx.grouped_gemm(a._neg_view(), b, offsets=offsets, out=out)
        assert_grouped(result, expected, a.dtype)


def test_the_overloads_in_torch_ops(device, form):
    a, b, offsets = inputs = problem(form, [3, 0, 9], 8, 8, torch.float32, device)
    c, two = inputs.c(), torch.tensor(2.0, device=device)
    options = {"offsets": offsets, "bias": inputs.bias(), "activation": "relu"}
    expected = tx.grouped_gemm(a, b, c, alpha=2, beta=2, **options)
    for alpha, beta in [(2, 2), (two, 2), (2, two), (two, two)]:
        for out in ({}, {"out": torch.empty_like(expected)}):
            result = torch.ops.torch_ext.grouped_gemm(
                a, b, c, alpha=alpha, beta=beta, **options, **out
            )
            torch.testing.assert_close(result, expected)
