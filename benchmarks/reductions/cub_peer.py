"""CUB's reductions, on tensors."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import native

SOURCE = Path(__file__).with_suffix(".cu")


@functools.cache
def _scratch() -> Tensor:
    return torch.empty(1 << 22, dtype=torch.uint8, device="cuda")


def _call(name: str, *arguments: Tensor | int) -> None:
    stream = torch.cuda.current_stream().cuda_stream
    native.call(SOURCE, name, _scratch(), len(_scratch()), stream, *arguments)


def reduce(x: Tensor, op: str) -> Tensor:
    value = x.new_empty(())
    if op == "sum":
        _call("cub_sum", x, value, len(x))
        return value
    index = x.new_empty((), dtype=torch.int64)
    _call("cub_argmax", x, value, index, len(x))
    return index


def segment_sum(x: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_empty(len(offsets) - 1, 1)
    _call("cub_segment_sum", x, out, offsets, len(out))
    return out
