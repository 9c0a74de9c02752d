"""torch_scatter's scatter functions, for an index in any order."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext._groups import accumulator, check_choice, check_out, deliver, without_arg
from torch_ext._scattered_groups import ScatteredGroups


def _aligned(index: Tensor, src: Tensor, dim: int) -> Tensor:
    """An index of one dimension lies along `dim`, and any other along the first of `src`."""
    sizes = [*[1] * (dim if index.dim() == 1 else 0), *index.shape]
    sizes += [1] * (src.dim() - len(sizes))
    if len(sizes) > src.dim() or any(
        i not in (1, s) for i, s in zip(sizes, src.shape, strict=True)
    ):
        raise RuntimeError(
            f"expected index to broadcast to the shape of src, {list(src.shape)}, for dim {dim}, "
            f"got shape {list(index.shape)}"
        )
    return index.view(sizes).expand(*sizes[:dim], src.shape[dim], *sizes[dim + 1 :])


def _groups(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | Tensor | None
) -> ScatteredGroups:
    if not -src.dim() <= dim < src.dim():
        raise IndexError(f"expected dim to be a dimension of src, {list(src.shape)}, got {dim}")
    dim %= src.dim()
    count = int(dim_size) if isinstance(dim_size, Tensor) else dim_size
    # A traced size may have no value yet. The operator checks it again.
    if count is not None and not torch.compiler.is_compiling() and count < 0:
        raise RuntimeError(f"expected dim_size not to be negative, got {count}")
    if out is not None:
        if count is None:
            count = out.shape[dim] if dim < out.dim() else 0
        check_out(out, src.new_empty(()).expand(*src.shape[:dim], count, *src.shape[dim + 1 :]))
    return ScatteredGroups(_aligned(index, src, dim), src, dim, count)


def _check_floating(caller: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{caller}: expected a floating src, got {src.dtype}")


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    groups = _groups(src, index, dim, out, dim_size)
    if out is None:
        return groups.sum(src)
    return out.add_(groups.reduce(src, "sum", out_dtype=accumulator(src)))


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    groups = _groups(src, index, dim, out, dim_size)
    if out is None:
        return groups.reduce(src, "prod", out_dtype=src.dtype)
    return out.mul_(groups.reduce(src, "prod", out_dtype=accumulator(src)))


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    return deliver(_groups(src, index, dim, out, dim_size).mean(src, out, "floor"), out)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    values, arg = _groups(src, index, dim, out, dim_size).extreme(src, "min", out)
    return deliver(values, out), arg


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    values, arg = _groups(src, index, dim, out, dim_size).extreme(src, "max", out)
    return deliver(values, out), arg


scatter_add = scatter_sum

_FORMS: dict[str, Any] = {
    "sum": scatter_sum,
    "add": scatter_add,
    "mul": scatter_mul,
    "mean": scatter_mean,
    "min": scatter_min,
    "max": scatter_max,
}


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces along ``dim`` by ``index``, in any order, starting from the contents of ``out``.

    Without ``out`` or ``dim_size`` it synchronises once.
    """
    check_choice(reduce, list(_FORMS))
    return without_arg(_FORMS[reduce](src, index, dim, out, dim_size))


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax among the entries that have the same ``index``."""
    _check_floating("scatter_softmax", src)
    groups = _groups(src, index, dim, None, dim_size)
    maxima = groups.reduce(src.detach(), "max", out_dtype=accumulator(src))
    powers = (src - groups.expand(maxima, groups.rows)).exp()
    return (powers / groups.expand(groups.sum(powers), groups.rows)).to(src.dtype)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """``log(sum(exp(src - max)) + eps) + max`` for each group, with ``out`` as one more term.

    A group that is empty, or all ``-inf``, gives 0 or keeps its entry of ``out``.
    """
    _check_floating("scatter_logsumexp", src)
    if eps < 0:
        raise ValueError(f"scatter_logsumexp: expected eps not to be negative, got {eps}")
    groups = _groups(src, index, dim, out, dim_size)
    wide = accumulator(src)
    result = groups.reduce(src, "logsumexp", out_dtype=wide)
    is_empty = result == -math.inf
    result = torch.where(is_empty, 0, result)
    # The sum is at least 1, so that a smaller eps is lost in it.
    if eps > torch.finfo(wide).eps / 2:
        result = result.logaddexp(groups.reduce(src, "max", out_dtype=wide) + math.log(eps))
    if out is None:
        return result.to(src.dtype)
    start = out.to(wide, copy=True)
    return out.copy_(torch.where(is_empty, start, result.logaddexp(start)))
