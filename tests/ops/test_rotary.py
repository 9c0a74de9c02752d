"""rotary against fp64, and against Transformers."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.row_calls import Rotary
from tests.helpers.support import FLOATS

BF16 = torch.bfloat16
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


@both_pairings
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("channels", "rotated"), [(128, 128), (64, 16), (40, 24), (80, 20), (7, 2), (2, 2), (16, 0)]
)
def test_all_or_a_part_of_each_head(device, interleaved, dtype, channels, rotated):
    call = Rotary((2, 3, 37, channels), (2, 1, 37, rotated), dtype, device, interleaved)
    outcome = call.check()
    assert_same_bits(outcome["result"][..., rotated:], call.tensors["input"][..., rotated:])


@both_pairings
@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ((32,), (32,)),
        ((2, 5, 3, 32), (1, 5, 1, 32)),
        ((2, 3, 5, 32), (5, 32)),
        ((2, 3, 2, 3, 2, 32), (2, 1, 2, 1, 2, 16)),
        ((0, 4, 32), (4, 32)),
        ((3, 0), (0,)),
    ],
    ids=str,
)
@pytest.mark.parametrize("table_dtype", [BF16, torch.float32, torch.float64], ids=str)
def test_tables_broadcast(device, interleaved, shape, table, table_dtype):
    Rotary(shape, table, BF16, device, interleaved, table_dtype).check()


@both_pairings
@pytest.mark.parametrize("layout", [{"aligned": False}, {"transposed": True}], ids=str)
def test_strides_change_no_bit(device, interleaved, layout):
    call = Rotary((2, 9, 32), (9, 32), BF16, device, interleaved, **layout)
    call.trained = ["input"]
    assert_same_bits(call.check(), call.outcome(change=torch.Tensor.contiguous))


def test_a_broadcast_gradient(device):
    call = Rotary((2, 9, 32), (9, 32), BF16, device)
    call.upstream = call.upstream[:1, :1, :1].expand_as(call.upstream)
    call.check()


def test_heads_stay_a_transposed_view_and_agree_with_transformers(device):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q = torch.randn(2, 9, 3 * 4, 16, device=device)[:, :, :4].transpose(1, 2)
    cos, sin = torch.randn(2, 2, 9, 16, device=device)
    result = tx.rotary(q, cos[:, None], sin[:, None])
    torch.testing.assert_close(result, llama.apply_rotary_pos_emb(q, q, cos, sin)[0])
    assert result.transpose(1, 2).is_contiguous()


def test_fixed_tables_save_no_input(device):
    x, table = torch.randn(2, 5, 8, device=device)
    x = x.requires_grad_().clone()
    result = tx.rotary(x, table, table)
    x.zero_()
    result.sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.ones(3, 4).long()}, "expected input .* got torch.int64"),
        ({"cos": torch.ones(3, 3)}, "expected cos to have an even number .* got 3"),
        ({"cos": torch.ones(3, 6)}, "expected cos .* at most the input's 4, got 6"),
        ({"sin": torch.ones(3, 2)}, r"expected sin to have the 4 channels of cos, got .*\[3, 2\]"),
        ({"sin": torch.ones(2, 4)}, r"expected sin to broadcast .* got \[2, 4\]"),
        ({"cos": torch.ones(())}, r"expected cos of shape .* got \[\]"),
    ],
)
def test_errors(device, changes, message):
    arguments = dict.fromkeys(["input", "cos", "sin"], torch.ones(3, 4)) | changes
    with pytest.raises(RuntimeError, match=f"rotary: {message}"):
        tx.rotary(**{name: x.to(device) for name, x in arguments.items()})
