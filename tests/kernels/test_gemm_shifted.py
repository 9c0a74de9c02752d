"""The Hopper kernel on an unaligned operand, which it does not pack."""

import itertools

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import (
    HALVES,
    LAYOUTS,
    check_gemm,
    guarded,
    kernel_names,
    operands,
    poisoned,
)
from torch_ext._library import ops
from torch_ext._ops.plan import Plan, forced

CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
SPLITS = [{}, {"split_k": 3}, {"stream_k": True}, {"split_k": 2, "sums_in_cluster": True}]
KERNELS = [(dtype, cols) for dtype in HALVES for cols in ops._shifted_widths("half")]
KERNELS += [(torch.float32, cols) for cols in ops._shifted_widths("fp32")]


@pytest.mark.parametrize(("dtype", "cols"), KERNELS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_plan(hopper, dtype, cols, layout):
    a, b = operands(2531, 1571, 395, dtype, hopper, layout, aligned=False)
    c, bias = (guarded(shape, dtype, hopper) for shape in [(2531, 1571), (1571,)])
    for cluster, swapped, split in itertools.product(CLUSTERS, [False, True], SPLITS):
        with forced(Plan(64, cols, False, *cluster, swapped, **split, shifts=True)):
            check_gemm(a, b, c, alpha=0.5, beta=2, bias=bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [(8, 8), (40, 1), (9, 70), (150, 131), (256, 128)])
def test_every_distance_from_a_boundary(hopper, size, transposed, dtype):
    """The bits are those of the packed copy, and no neighbour of a row reaches a sum."""
    rows, cols = size
    b = guarded((rows if transposed else cols, 40), dtype, hopper)
    for start, gap in itertools.product(range(8), range(1, 9)):
        flat = poisoned((start + rows * (cols + gap),), dtype, hopper)
        a = flat[start:].view(rows, -1)[:, :cols].normal_()
        results = []
        for shifts in (False, True):
            with forced(Plan(64, 128, shifts=shifts)):
                results.append(check_gemm(a.T if transposed else a, b))
        assert torch.equal(*results)


@pytest.mark.parametrize("cols", ops._shifted_widths("tf32"))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("allow_tf32")
def test_every_plan_in_tf32(hopper, cols, layout):
    """Values round as in a packed copy. Those that tf32 holds whole can be checked tightly."""
    a, b = operands(2531, 1571, 395, torch.float32, hopper, layout, aligned=False)
    results = []
    for shifts in (False, True):
        with forced(Plan(64, cols, shifts=shifts)):
            results.append(tx.gemm(a, b))
    assert torch.equal(*results)
    for operand in (a, b):
        operand.copy_(operand.bfloat16())
    for cluster, swapped, split in itertools.product(CLUSTERS, [False, True], SPLITS):
        with forced(Plan(64, cols, False, *cluster, swapped, **split, shifts=True)):
            check_gemm(a, b)


def test_a_batch_shifts_if_its_matrices_are_aligned_alike(hopper):
    a, b = (guarded(shape, torch.bfloat16, hopper) for shape in [(3, 1, 136, 80), (2, 77, 200)])
    with forced(Plan(64, 128, shifts=True)):
        check_gemm(a[..., :77].contiguous(), b)
        with pytest.raises(RuntimeError, match="has no kernel"):
            tx.gemm(a[..., :135, :77].contiguous(), b)


def test_a_large_vocabulary_is_not_copied(hopper):
    x, weight, upstream = (
        torch.randn(shape, dtype=torch.bfloat16, device=hopper)
        for shape in [(4096, 256), (20_001, 256), (4096, 20_001)]
    )
    for a, b in [(upstream, weight), (upstream.T, x), (x.T, upstream)]:
        plan = tx.gemm_plan(a, b)
        assert (plan.path, plan.packs) == ("hopper", False)
    y = tx.linear(x.requires_grad_(), weight.requires_grad_())
    names = kernel_names(lambda: torch.autograd.grad(y, (x, weight), upstream, retain_graph=True))
    assert sum("ShiftedLoop" in name for name in names) == 2
