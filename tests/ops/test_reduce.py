"""The device-wide reduction."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.segments import TYPED_OPS, assert_reduced, make_values
from tests.helpers.support import INF, kernel_names


def check(x, op):
    starts, ends = torch.tensor([[0], [x.numel()]], device=x.device)
    result = tx.reduce(x, op)
    assert result.shape == ()
    assert_reduced(result[None], x.flatten(), op, starts, ends)


@pytest.mark.parametrize(("op", "dtype"), TYPED_OPS)
def test_every_operator_and_type(device, op, dtype):
    # No block, one block, one cluster and two launches.
    for count in [0, 1, 1003, 40_001, 400_003]:
        check(make_values((count,), op, dtype, device), op)


@pytest.mark.parametrize("op", ["sum", "argmax"])
def test_strided_inputs(device, op):
    x = make_values((300, 70), op, torch.float32, device)
    for view in (x.T, x[::2, 1:], x[:1].expand(50, 70)):
        check(view, op)


@pytest.mark.parametrize("count", [5000, 3_000_001])
def test_bits_do_not_depend_on_alignment(device, count):
    x = torch.randn(count + 1, device=device)[1:]
    assert tx.reduce(x) == tx.reduce(x.clone())


def test_a_long_positive_sum_stays_accurate(device):
    check(torch.rand(1 << 23, device=device), "sum")


def test_initial_and_out_dtype(device):
    x = torch.ones(300_001, dtype=torch.float16, device=device)
    assert tx.reduce(x, initial=2, out_dtype=torch.float32) == 300_003
    assert tx.reduce(x) == INF
    assert tx.reduce(x[:0], "max", initial=-3) == -3
    assert tx.reduce(x.int()).dtype == torch.int64
    assert tx.reduce(x.int(), "min").dtype == torch.int32


def test_a_small_input_takes_one_launch(hopper):
    x = torch.ones(65536, device=hopper)
    assert len(kernel_names(lambda: tx.reduce(x, "argmax"))) == 1
