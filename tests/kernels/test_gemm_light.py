"""The direct and the streaming kernel under each of their plans, and their planner."""

import itertools
import random

import pytest
import torch

import torch_ext as tx
from benchmarks.refit.products import random_product
from tests.helpers.support import (
    FLOATS,
    LAYOUTS,
    NAN,
    check_gemm,
    guarded,
    kernel_names,
    operands,
    poisoned,
)
from torch_ext._ops.plan import MATH_BYTES, LightPlan, Shape, forced, ranked_light_plans

MATHS = {2: "half", 4: "fp32", 8: "fp64"}
# (row warps, column warps, lanes along K, slices). More than 8 slices take a second launch.
SHARINGS = [(1, 1, 1, 1), (4, 2, 1, 1), (1, 4, 2, 2), (1, 1, 8, 5), (2, 1, 2, 8), (2, 2, 1, 11)]
DIRECT = [
    (dtype, cols)
    for dtype in FLOATS
    for cols in (8, 16, 32, 48, 64)
    if cols <= 32 or dtype.itemsize == 2
]


def candidates(size, layout, dtype):
    return ranked_light_plans(Shape.of(size, layout, MATHS[dtype.itemsize]))


def check_plans(plans, sizes, dtype, device, layout):
    """The cases take turns at alignments, at the result's layout and at the epilogue's parts."""
    turns = itertools.cycle(itertools.product([False, True], repeat=3))
    for plan, (batch, m, n, k) in itertools.product(plans, sizes):
        aligned, transposed, aligned_out = next(turns)
        a, b = operands(m, n, k, dtype, device, layout, (batch,), aligned)
        out_dtype = torch.float32 if plan.k_lanes > 1 else dtype
        out = poisoned((batch, m, n), out_dtype, device, transposed=transposed, aligned=aligned_out)
        c = guarded((m, n), dtype, device, aligned=aligned) if plan.slices > 1 else None
        with forced(plan):
            check_gemm(a, b, c, alpha=0.5, beta=2, bias=guarded((n,), dtype, device), out=out)
            check_gemm(a, b, out=out.fill_(NAN))


@pytest.mark.parametrize(("dtype", "cols"), DIRECT)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_direct_plan(hopper, dtype, cols, layout):
    plans = [LightPlan(False, 32, cols, *sharing) for sharing in SHARINGS]
    sizes = [(2, 301, 75, 1203), (1, 7, 150, 9), (3, 64, 64, 64), (1, 130, 1, 700), (1, 1, 1, 1)]
    check_plans(plans, sizes, dtype, hopper, layout)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tile", [(1, 1), (1, 4), (4, 4)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_streaming_plan(cuda, dtype, tile, layout):
    sharings = [(1, 1), (4, 3), (32, 1), (64, 1), (256, 7)]
    plans = [LightPlan(True, *tile, 1, 1, *sharing) for sharing in sharings]
    sizes = [(300, 3, 5, 7), (1, 1, 1, 50_001), (2, 37, 1, 300), (1, 2, 90, 33), (5, 8, 8, 1)]
    check_plans(plans, sizes, dtype, cuda, layout)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_distance_from_a_boundary(hopper, dtype, layout):
    for start, gap in itertools.product(range(16 // dtype.itemsize), repeat=2):

        def operand(rows, cols, order, start=start, gap=gap):
            if order == "t":
                return operand(cols, rows, "n").T
            flat = poisoned((start + rows * (cols + gap),), dtype, hopper)
            return flat[start:].view(rows, -1)[:, :cols].normal_()

        with forced(LightPlan(False, 32, 16, 2, 1, 2, 2)):
            check_gemm(operand(72, 200, layout[0]), operand(200, 24, layout[1]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [(1, 3, 700, 1001), (40, 9, 4, 17), (1, 100, 70, 5000)])
def test_every_candidate(hopper, dtype, size):
    check_plans(candidates(size, "nn", dtype), [size], dtype, hopper, "nn")


@pytest.mark.parametrize(
    "plan", [LightPlan(False, 32, 16, 1, 1, 2, 9), LightPlan(True, 4, 4, 1, 1, 2, 3)]
)
def test_two_batch_dimensions_with_partials(hopper, plan):
    shapes = [(3, 1, 20, 500), (1, 4, 500, 33), (4, 1, 33)]
    with forced(plan):
        check_gemm(*(guarded(shape, torch.float64, hopper) for shape in shapes), activation="silu")


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype", "most_launches"),
    [
        ((100_000, 3), (3, 3), torch.float32, 1),
        ((1, 4097), (4097, 101), torch.bfloat16, 2),
        ((1, 1 << 22), (1 << 22, 1), torch.float32, 3),
        ((100_000, 4, 4), (100_000, 4, 1), torch.float32, 1),
        ((100, 1, 32, 32), (1, 8, 32, 32), torch.float64, 1),
        ((131, 77), (77, 195), torch.float16, 1),
    ],
)
def test_thin_and_tiny_products_copy_nothing(hopper, a_shape, b_shape, dtype, most_launches):
    a, b = (torch.randn(shape, dtype=dtype, device=hopper) for shape in (a_shape, b_shape))
    plan = tx.gemm_plan(a, b)
    assert (plan.path in ("direct", "stream"), plan.packs) == (True, False)
    names = kernel_names(lambda: tx.gemm(a, b))
    assert f"{plan.path}_kernel" in names[0] and len(names) <= most_launches
    assert tx.gemm_plan(a, b, split_k=1).path in ("hopper", "cublas")
    check_gemm(a, b)


def test_a_forced_plan_without_a_kernel_is_refused(hopper):
    x = torch.ones(64, 64, device=hopper)
    with forced(LightPlan(False, 32, 64)), pytest.raises(RuntimeError, match="has no kernel"):
        tx.gemm(x, x)


def test_the_planner_bounds_its_partials():
    generator = random.Random(0)
    for _ in range(300):
        shape = random_product(generator, light=True)
        batch, m, n, k = shape[:4]
        plans = ranked_light_plans(shape)
        assert plans
        for plan in plans:
            assert plan.slices <= k
            if plan.slices > (1 if plan.streams else 8):
                assert plan.slices * batch * m * n * max(MATH_BYTES[shape.math_name], 4) <= 8 << 20
