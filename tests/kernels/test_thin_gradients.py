"""The one pass over layers' gradients that gives both thin products of their adapters."""

import itertools

import pytest
import torch

from tests.helpers.block_calls import assert_same_bits, dirty_memory
from tests.helpers.support import HALVES, assert_rounded, guarded, kernel_names

# The rows, and each layer's outputs and rank.
SIZES = [
    (1, [(8, 1)]),
    (33, [(520, 16)]),
    (300, [(1096, 9), (64, 16), (512, 3)]),
    (257, [(576, 17), (1024, 8)]),
    (4200, [(136, 32)]),
    (700, [(70_000, 8)]),
    (300, [(75, 8), (64, 8)]),
    (300, [(64, 33)]),
]


class ThinGradients:
    def __init__(self, size, dtype, device, **layout):
        rows, layers = size
        widths, self.ranks = map(list, zip(*layers, strict=True))
        padded = [-(-rank // 8) * 8 for rank in self.ranks]
        *self.first_rows, height = itertools.accumulate(widths, initial=0)
        *self.first_cols, width = itertools.accumulate(padded, initial=0)
        self.grads = [guarded((rows, each), dtype, device, **layout) for each in widths]
        self.thin = guarded((rows, width), dtype, device)
        self.b = guarded((height, width), dtype, device).zero_()
        for row, col, (count, rank) in zip(self.first_rows, self.first_cols, layers, strict=True):
            self.b[row : row + count, col : col + rank].normal_(std=count**-0.5)
        self.scales = [0.5, -3.0, 1.0][: len(layers)]

    def run(self, b_dtype=torch.float32, wants_thin=True, used=slice(None)):
        lists = self.first_rows, self.first_cols, self.ranks, self.scales
        arguments = self.grads[used], self.b, self.thin, *(x[used] for x in lists)
        with dirty_memory():
            return torch.ops.torch_ext._thin_gradients(*arguments, b_dtype, wants_thin)

    def exact(self, change=lambda x: x):
        grads = [change(x.double()) for x in self.grads]
        each = zip(grads, self.first_cols, self.ranks, self.scales, strict=True)
        thin, b = change(self.thin.double()), change(self.b.double())
        of_b = [change(s * grad.T) @ thin[:, col : col + rank] for grad, col, rank, s in each]
        return [*of_b, torch.cat(grads, 1) @ b]


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("is_wide", [False, True])
def test_against_fp64(device, size, dtype, is_wide):
    call = ThinGradients(size, dtype, device)
    found = call.run(torch.float32 if is_wide else dtype)
    for each in zip(found, call.exact(), call.exact(torch.abs), strict=True):
        assert_rounded(*each, torch.float32)


@pytest.mark.parametrize("layout", [{"transposed": True}, {"aligned": False}], ids=str)
def test_no_layout_or_wish_changes_a_bit(cuda, layout):
    call = ThinGradients(SIZES[2], torch.bfloat16, cuda)
    expected = call.run()
    call.grads = [guarded(x.shape, x.dtype, cuda, **layout).copy_(x) for x in call.grads]
    assert_same_bits(call.run(), expected)
    assert_same_bits(call.run(wants_thin=False) + call.run(b_dtype=None), expected)


def test_an_unused_layer_leaves_zeros(device):
    call = ThinGradients(SIZES[2], torch.bfloat16, device)
    found = call.run(used=slice(0, None, 2))[-1]
    call.grads[1].zero_()
    assert_rounded(found, call.exact()[-1], call.exact(torch.abs)[-1], torch.float32)


def test_three_layers_take_two_launches(cuda):
    call = ThinGradients(SIZES[2], torch.bfloat16, cuda)
    assert len([name for name in kernel_names(call.run) if "torch_ext" in name]) == 2
