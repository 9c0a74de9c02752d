"""Inductor captures CUDA graphs of our operators, unless a call waits for the GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.moe_calls import Moe
from torch_ext._ops.plan import forced

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def is_captured(function, *inputs):
    """It must also give eager's results and gradients, before and after a capture."""

    def outcome(function):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*leaves)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return [x.clone() for x in (result, *torch.autograd.grad(result, wanted, result.detach()))]

    counters.clear()
    expected, compiled = outcome(function), torch.compile(function, mode="reduce-overhead")
    for _ in range(4):
        assert_same_bits(outcome(compiled), expected)
    return counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize(
    ("dtype", "cublas"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float64, False)]
)
@pytest.mark.parametrize("operator", ["moe", "grouped_gemm"])
def test_groups(hopper, operator, dtype, cublas):
    x, ids, scores, up, down = (
        tensor.contiguous() for tensor in Moe((40, 2, 3, 64, 64), dtype, hopper).tensors.values()
    )
    with forced(cublas=cublas):
        if operator == "moe":
            captured = is_captured(lambda *args: tx.moe(*args), x, ids, scores, up, down)
        else:
            offsets = torch.tensor([0, 7, 7, 40], device=hopper)
            captured = is_captured(
                lambda a, b, o: tx.grouped_gemm(a, b, offsets=o), x, down, offsets
            )
    assert captured == (dtype == torch.bfloat16 and not cublas)


@pytest.mark.parametrize("validate", [False, True])
def test_validation(cuda, validate):
    def sums(x, offsets):
        return tx.segment_reduce(x, offsets=offsets, validate=validate)

    x, offsets = torch.randn(9, 4, device=cuda), torch.tensor([0, 2, 9], device=cuda)
    assert is_captured(sums, x, offsets) != validate
