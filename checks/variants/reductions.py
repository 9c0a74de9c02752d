"""The dense, segmented and gathered reductions."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from checks.variants.inputs import FLOATS, values
from torch_ext._library import ops
from torch_ext._ops.edges import scatter_reduce, take_rows


def tamed(x: Tensor, op: str) -> Tensor:
    """Keeps a long product finite."""
    return x.sign() if op == "prod" else x


def dense_reductions() -> None:
    for dtype, (rows, cols) in itertools.product(FLOATS, [(700, 40), (5, 131)]):
        x = values(rows, cols, dtype=dtype)
        ops._epilogue_backward(x, x, "gelu", x, None, 2, dtype, dtype, dtype, dtype)
        tx.splitk_reduce(x, x[0], alpha=2)
        tx.splitk_reduce(x, out_dtype=torch.float64)
    for shape in itertools.product((3, 9), (50, 52), (131,)):
        x = values(*shape, dtype=torch.float32)
        tx.splitk_reduce(x, x[0])
        tx.splitk_reduce(x[..., 1:])
    tx.splitk_reduce(values(9000, 3, dtype=torch.float32))


def operators_for(dtype: torch.dtype) -> list[Any]:
    names = ["sum", "min", "max", "prod", "argmin", "argmax"]
    return [*names, "mean", "logsumexp"] if dtype.is_floating_point else names


def short_strands(dtype: torch.dtype) -> None:
    x, y = values(600, 45, 3, dtype=dtype), values(600, 3, 3, dtype=dtype)
    offsets = torch.tensor([1, 4, 4, 43]).cuda()
    for op in operators_for(dtype):
        tx.segment_reduce(tamed(x, op), op, offsets=offsets, dim=1)
    tx.segment_expand(y, offsets=offsets, size=45, dim=1)
    if dtype.is_floating_point:
        ops._segment_gradient(x, x, "softmax", offsets, None, 1, None)
        for op in ("max", "prod", "logsumexp"):
            ops._segment_gradient(y, tamed(x, op), op, offsets, None, 1, None)


def segmented_reductions() -> None:
    lengths = torch.tensor([0, 3, 1500, 0, 0, 40, 1, 9])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).cuda()
    ids, rows = torch.repeat_interleave(lengths).cuda(), int(lengths.sum())
    # Long runs of empty segments.
    tx.segment_softmax(values(rows, dtype=torch.float32), segment_ids=ids * 700, num_segments=5600)
    for unsafe in (False, True):
        data, each = values(3, rows, dtype=torch.float32), lengths.expand(3, -1).cuda()
        tx.compat.segment_reduce(data, "sum", lengths=each, axis=1, unsafe=unsafe)
    extremes = ["min", "max", "prod", "logsumexp"]
    for dtype in [*FLOATS, torch.int32, torch.int64]:
        floating, names = dtype.is_floating_point, operators_for(dtype)
        for x in (values(1001, dtype=dtype), values(8_500_000 // dtype.itemsize, dtype=dtype)):
            for op in names:
                tx.reduce(tamed(x, op), op)
        for cols, op in itertools.product((16, 13), names):
            tx.reduce(tamed(values(700, 24, dtype=dtype), op)[:, :cols], op)
        short_strands(dtype)
        for width, op in zip(itertools.cycle((1, 5, 40)), names):
            x = tamed(values(rows, width, dtype=dtype), op)
            tx.segment_reduce(x, op, segment_ids=ids * 700, num_segments=9000)
        # The scan has a kernel for each power of two.
        for width, op in itertools.product((2, 7, 13, 33), ("sum", "max")):
            tx.segment_reduce(values(rows, width, dtype=dtype), op, offsets=offsets)
            # Segments with ends of their own take the walk instead.
            x = values(rows, width, dtype=dtype)
            tx.segment_reduce(x, op, offsets=offsets[:-1] // 2, ends=offsets[1:])
        for width in (1, 3, 8):
            x, y = values(rows, width, dtype=dtype), values(len(lengths), width, dtype=dtype)
            for op in names:
                tx.segment_reduce(tamed(x, op), op, offsets=offsets)
            tx.segment_reduce(x, segment_ids=ids.int() if width == 3 else ids, num_segments=9)
            tx.segment_expand(y, offsets=offsets, size=rows)
            if floating:
                tx.segment_softmax(x, offsets=offsets)
                ops._segment_gradient(x, x, "softmax", offsets, None, 0, None)
                for starts, ends in [(offsets, None), (offsets[:-1] // 2, offsets[1:])]:
                    ops._segment_expand(y, starts, ends, rows, 0, True, None)
                    for op in extremes:
                        ops._segment_gradient(y, tamed(x, op), op, starts, ends, 0, None)


def gathered_reductions() -> None:
    # A hub on either side, and edges in no segment at both ends.
    lengths = torch.tensor([0, 3, 1500, 0, 0, 40, 1, 9])
    offsets = (torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) + 2).cuda()
    rows, edges = 70, int(lengths.sum()) + 3
    index, targets = ((torch.rand(edges) ** 4 * n).long().cuda() for n in (rows, len(lengths)))
    ways: list[Callable[..., Tensor]] = [
        partial(tx.segment_reduce, offsets=offsets, index=index),
        partial(scatter_reduce, targets=targets, count=len(lengths), index=index),
        partial(tx.segment_reduce, offsets=offsets[:-1] // 2, ends=offsets[1:], index=index),
        partial(scatter_reduce, targets=targets.int(), count=300, index=index.int()),
        partial(tx.segment_reduce, offsets=offsets.int(), index=index.int()),
    ]
    in_turn = itertools.cycle(ways)

    def both_passes(function: Callable[..., Tensor], **inputs: Tensor) -> None:
        leaves = {k: x.detach().requires_grad_(x.is_floating_point()) for k, x in inputs.items()}
        if (result := function(**leaves)).requires_grad:
            result.backward(torch.ones_like(result))

    # Heads of 3 values are read by elements, and heads of 8 by vectors.
    for dtype, width in itertools.product([*FLOATS, torch.int32, torch.int64], (3, 8)):
        x, weights = values(rows, 2, width, dtype=dtype), values(edges, 2, dtype=dtype)
        for op in operators_for(dtype):
            both_passes(partial(next(in_turn), op=op), x=tamed(x, op))
            # The way of giving segments chooses the kernels of a sum's gradients.
            for way in ways[:3] if op == "sum" else [next(in_turn)]:
                both_passes(partial(way, op=op), x=tamed(x, op), weights=tamed(weights, op))
        both_passes(partial(take_rows, index=index), x=x[:, 0])
        # Few edges, which gather from short strands or from wide rows, and have sliced gradients.
        few = partial(scatter_reduce, targets=index[:9] % 4, count=5, index=index[9:18] % 6, dim=1)
        for op, shape in itertools.product(("sum", "max"), [(33, 6, 1), (2, 6, 257 * width)]):
            both_passes(partial(few, op=op), x=values(*shape, dtype=dtype), weights=weights[:9, 0])
        ungathered = partial(tx.segment_reduce, offsets=offsets)
        both_passes(ungathered, x=values(edges, width, dtype=dtype), weights=weights[:, 0])
    # A sort of three passes by several blocks is made, found to be right, and made again.
    x, many = values(70_000, dtype=torch.float32), torch.randint(70_000, (2, 40_003)).cuda()
    scatter = partial(scatter_reduce, op="sum", targets=many[1], count=len(x), index=many[0])
    for shift in range(3):
        both_passes(scatter, x=x)
        many.copy_(many.roll(shift))
