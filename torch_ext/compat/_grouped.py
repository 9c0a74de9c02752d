"""``torch.nn.functional.grouped_mm`` on our products."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_ext._library import ops


def _check(mat_a: Tensor, mat_b: Tensor, offs: Tensor | None) -> None:
    def shapes() -> str:
        return f"shapes {list(mat_a.shape)} and {list(mat_b.shape)}"

    if mat_a.dim() not in (2, 3) or mat_b.dim() not in (2, 3) or mat_a.shape[-1] != mat_b.shape[-2]:
        raise ValueError(
            "grouped_mm: expected mat_a of shape [M, K] or [G, M, K] and mat_b of shape [K, N] or "
            f"[G, K, N], got {shapes()}"
        )
    if mat_a.dim() == mat_b.dim() == 3:
        if offs is not None:
            raise ValueError(f"grouped_mm: expected offs to be None beside {shapes()}")
        if mat_a.shape[0] != mat_b.shape[0]:
            raise ValueError(
                f"grouped_mm: expected mat_a and mat_b to have as many groups, got {shapes()}"
            )
        return
    if offs is None or offs.dim() != 1 or offs.dtype not in (torch.int32, torch.int64):
        found = None if offs is None else f"{offs.dtype} of shape {list(offs.shape)}"
        raise ValueError(
            f"grouped_mm: expected offs to be int32 or int64 with 1 dimension beside {shapes()}, "
            f"got {found}"
        )
    for operand in (mat_a, mat_b):
        if operand.dim() == 3 and operand.shape[0] != offs.shape[0]:
            raise ValueError(
                f"grouped_mm: expected offs to have an end for each of the {operand.shape[0]} "
                f"groups, got {offs.shape[0]}"
            )


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As in PyTorch, ``offs`` has the end of each group, and ``bias`` is refused.

    The groups cut the rows of ``[T, K] @ [G, K, N]``, the sum of ``[M, T] @ [T, N]``, or the
    columns of ``[G, M, K] @ [K, T]``. Two operands of three dimensions take no ``offs``.
    """
    if bias is not None:
        raise ValueError(
            "grouped_mm: expected bias to be None, as PyTorch does, got a tensor; "
            "torch_ext.grouped_gemm takes one for each group"
        )
    _check(mat_a, mat_b, offs)
    # The private operators, since autocast leaves PyTorch's function alone.
    epilogue = (None, None, None, None, 1.0, 1.0, out_dtype)
    result: Tensor
    if offs is None:
        result = ops._gemm.default(mat_a, mat_b, *epilogue, None, None)
    elif mat_a.dim() == 2:
        result = ops._grouped_gemm.default(mat_a, mat_b, *epilogue, None, F.pad(offs, (1, 0)))
    else:
        result = grouped_mm(mat_b.mT, mat_a.mT, offs=offs, out_dtype=out_dtype).mT.contiguous()
    return result
