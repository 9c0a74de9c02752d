"""``torch.matmul``, ``torch.addmm`` and ``torch.baddbmm`` on our kernels."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from torch_ext._ops.devices import can
from torch_ext._ops.products import gemm

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")
# Other subclasses, such as quantised weights, know only PyTorch's own operators.
_TYPES = {
    "Tensor",
    "Parameter",
    "FakeTensor",
    "FunctionalTensor",
    *_DISTRIBUTED,
}


def is_dense_floating(tensor: Tensor) -> bool:
    return (
        type(tensor).__name__ in _TYPES
        and tensor.dtype in _DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def is_supported(tensor: Tensor) -> bool:
    return is_dense_floating(tensor) and can(tensor.device, "run")


def is_plain(tensor: Tensor) -> bool:
    """Only the products have rules for distributed tensors."""
    return is_supported(tensor) and type(tensor).__name__ not in _DISTRIBUTED


def _write(product: Callable[[], Tensor], out: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """As in PyTorch, an empty ``out`` takes the result's shape, unless the call is refused."""
    if out is None or out.numel() > 0:
        return product()
    original = out.shape
    out.resize_(shape)
    try:
        return product()
    except Exception:
        out.resize_(original)
        raise


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``torch.matmul``. Inputs that our kernels do not take go to PyTorch."""
    if not (is_supported(input) and is_supported(other)):
        return torch.matmul(input, other, out=out)
    if input.dim() == 0 or other.dim() == 0:
        raise RuntimeError(
            "matmul: expected input and other to have at least one dimension, "
            f"got shapes {list(input.shape)} and {list(other.shape)}"
        )
    a = input.unsqueeze(0) if input.dim() == 1 else input
    b = other.unsqueeze(1) if other.dim() == 1 else other
    added = [dim for dim, operand in [(-1, other), (-2, input)] if operand.dim() == 1]
    if out is None:
        return gemm(a, b).squeeze(added) if added else gemm(a, b)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *input.shape[-2:-1], *b.shape[-1:][: other.dim() - 1])
    _write(lambda: gemm(a, b, out=reduce(torch.unsqueeze, added, out)), out, shape)
    return out


def _check_matrices(mat1: Tensor, mat2: Tensor) -> None:
    if mat1.dim() != 2 or mat2.dim() != 2:
        raise RuntimeError(
            "addmm: expected mat1 and mat2 to be matrices, "
            f"got shapes {list(mat1.shape)} and {list(mat2.shape)}"
        )


def _check_batches(batch1: Tensor, batch2: Tensor) -> None:
    if batch1.dim() != 3 or batch2.dim() != 3 or batch1.shape[0] != batch2.shape[0]:
        raise RuntimeError(
            "baddbmm: expected batch1 and batch2 of shapes [B, M, K] and [B, K, N], "
            f"got {list(batch1.shape)} and {list(batch2.shape)}"
        )


def _add_product(
    stock: Callable[..., Tensor],
    check_shapes: Callable[[Tensor, Tensor], None],
    input: Tensor,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None,
    beta: float | Tensor,
    alpha: float | Tensor,
    out: Tensor | None,
) -> Tensor:
    if not (is_supported(input) and is_supported(a) and is_supported(b)):
        dtype = () if out_dtype is None else (out_dtype,)
        if isinstance(beta, Tensor):
            input, beta = beta.reshape(()) * input, 1
        if isinstance(alpha, Tensor):
            a, alpha = alpha.reshape(()) * a, 1
        return stock(input, a, b, *dtype, beta=beta, alpha=alpha, out=out)
    check_shapes(a, b)
    is_bias = not isinstance(beta, Tensor) and beta == 1 and input.shape == b.shape[-1:]
    c, bias = (None, input) if is_bias else (input, None)
    return _write(
        lambda: gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, out_dtype=out_dtype, out=out),
        out,
        (*a.shape[:-1], b.shape[-1]),
    )


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float | Tensor = 1,
    alpha: float | Tensor = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.addmm``, where ``alpha`` and ``beta`` may be tensors as in :func:`gemm`."""
    return _add_product(
        torch.addmm, _check_matrices, input, mat1, mat2, out_dtype, beta, alpha, out
    )


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float | Tensor = 1,
    alpha: float | Tensor = 1,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.baddbmm``, where ``alpha`` and ``beta`` may be tensors as in :func:`gemm`."""
    return _add_product(
        torch.baddbmm, _check_batches, input, batch1, batch2, out_dtype, beta, alpha, out
    )
