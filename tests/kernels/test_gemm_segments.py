"""Operands in segments: several weights side by side, and sums of products."""

import itertools

import pytest
import torch

from tests.helpers.block_calls import Mlp
from tests.helpers.support import (
    FLOATS,
    HALVES,
    assert_rounded,
    count_our_products,
    guarded,
    kernel_names,
)
from torch_ext._ops.devices import can
from torch_ext._ops.plan import Plan, forced

segmented_gemm = torch.ops.torch_ext._segmented_gemm
# The lengths of the segments of N, and of K.
SHAPES = {
    "q, k and v": ([264, 72, 72], [136]),
    "gate and up": ([128, 128], [64]),
    "ragged": ([75, 1, 300], [51]),
    "an adapter": ([200], [328, 8]),
    "three terms": ([136], [75, 200, 1]),
    "both": ([136, 40], [72, 16]),
}
every_shape = pytest.mark.parametrize("shape", SHAPES)


def operands(shape, dtype, device, rows=300, **layout):
    """With the column at which each result starts, which is on a line of 128 bytes."""
    widths, depths = SHAPES[shape]
    line = 128 // dtype.itemsize
    starts = [0, *itertools.accumulate(n + -n % line for n in widths[:-1])]
    inputs = [guarded((rows, k), dtype, device) for k in depths]
    weights = [guarded((n, k), dtype, device, **layout) for k in depths for n in widths]
    return inputs, weights, guarded((starts[-1] + widths[-1],), dtype, device), starts


def check(inputs, weights, bias, starts, may_round_sums=False):
    result = segmented_gemm(inputs, weights, bias)
    for n, start in enumerate(starts):
        x, weight = torch.cat(inputs, 1).double(), torch.cat(weights[n :: len(starts)], 1).double()
        cols = slice(start, start + len(weight))
        exact, magnitude = x @ weight.T + bias[cols], x.abs() @ weight.abs().T + bias[cols].abs()
        compute = torch.promote_types(bias.dtype, torch.float32)
        if may_round_sums:
            magnitude *= max(1, torch.finfo(bias.dtype).eps / torch.finfo(compute).eps / 8)
        assert_rounded(result[:, cols], exact, magnitude, compute)


@every_shape
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"aligned": False}], ids=str)
@pytest.mark.parametrize("rows", [1, 300])
def test_against_fp64(gemm_device, shape, dtype, layout, rows):
    arguments = operands(shape, dtype, gemm_device, rows, **layout)
    # Off Hopper each term of a sum is a product of its own, which adds to the last one's result.
    device = arguments[2].device
    check(*arguments, len(arguments[0]) > 1 and not can(device, "fuse", dtype))


@every_shape
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("consumer", torch.ops.torch_ext._gemm_consumer_shapes("half"), ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_plan(hopper, shape, dtype, consumer, transposed):
    arguments = operands(shape, dtype, hopper, transposed=transposed)
    for options in [
        {},
        {"pingpong": True, "cluster_rows": 2},
        {"cluster_rows": 2, "cluster_cols": 2},
        {"split_k": 2},
        {"stream_k": True, "cluster_cols": 2},
    ]:
        with forced(Plan(*consumer, **options)):
            check(*arguments)


@pytest.mark.parametrize("shape", ["q, k and v", "an adapter", "both"])
def test_they_are_one_launch(hopper, shape):
    inputs, weights, bias, _ = operands(shape, torch.bfloat16, hopper, rows=4096)
    with forced(hopper=True):
        assert count_our_products(kernel_names(lambda: segmented_gemm(inputs, weights, bias))) == 1


def test_the_gate_and_up_are_one_launch(hopper):
    call = Mlp((4096, 512, 1024, 512), torch.bfloat16, hopper)
    with forced(Plan(64, 256)):
        assert count_our_products(kernel_names(lambda: call.ours(**call.tensors))) == 2
