"""The vmap rule of last resort."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def one_by_one(
    function: Callable[..., Tensor], size: int, in_dims: Sequence[Any], args: Sequence[Any]
) -> tuple[Tensor, int]:
    def sample(i: int) -> Tensor:
        pairs = zip(args, in_dims, strict=True)
        return function(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs))

    return torch.stack([sample(i) for i in range(size)]), 0
