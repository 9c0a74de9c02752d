"""torch_scatter's scatter functions, for an index in any order."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.tracing import as_size, may_need_gradient
from torch_ext.compat._groups import accumulator, check_choice, check_out, deliver, without_arg
from torch_ext.compat._scattered_groups import ScatteredGroups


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
    count = as_size(dim_size) if isinstance(dim_size, Tensor) else dim_size
    # A traced size may have no value yet. The operator checks it again.
    if count is not None and not torch.compiler.is_compiling() and count < 0:
        raise RuntimeError(f"expected dim_size not to be negative, got {count}")
    if out is not None:
        if count is None:
            count = out.shape[dim] if dim < out.dim() else 0
        check_out(out, src.new_empty(()).expand(*src.shape[:dim], count, *src.shape[dim + 1 :]))
    elif count is None and torch.jit.is_tracing() and index.numel():  # type: ignore[attr-defined]
        count = as_size(index.max() + 1)
    return ScatteredGroups(_aligned(index, src, dim), src, dim, count)


def _check_floating(caller: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{caller}: expected a floating src, got {src.dtype}")


def _check_eps(caller: str, eps: float) -> None:
    if eps < 0:
        raise ValueError(f"{caller}: expected eps not to be negative, got {eps}")


def _counts(eps: float, dtype: torch.dtype) -> bool:
    """Whether it shows beside a sum of powers, which is at least 1."""
    return eps > torch.finfo(dtype).eps / 2


def _sums(groups: ScatteredGroups, src: Tensor, dtype: torch.dtype) -> Tensor:
    """Only these take every type in torch_scatter, where PyTorch's ``scatter_add`` makes them."""
    if src.is_complex():
        return torch.complex(groups.sum(src.real), groups.sum(src.imag))
    if src.dtype == torch.bool:
        return groups.sum(src.int()) != 0
    return groups.reduce(src, "sum", out_dtype=dtype)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    groups = _groups(src, index, dim, out, dim_size)
    if out is None:
        return _sums(groups, src, src.dtype)
    return out.add_(_sums(groups, src, accumulator(src)))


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


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """``sqrt(sum((src - mean) ** 2) / (n + 1e-6))`` for each group, with ``out`` as one more term.

    n is the number of rows, less 1 if ``unbiased``, and at least 1.
    """
    if not (src.is_floating_point() or src.is_complex()):
        src = src.to(torch.get_default_dtype())
    groups, wide = _groups(src, index, dim, out, dim_size), accumulator(src)
    # The slope through the mean is a sum of deviations, 0, but its own slope is not.
    means = groups.reduce(src, "mean", empty_value=0, out_dtype=wide)
    deviations = src - groups.expand(means, groups.rows)
    squares = groups.sum(deviations * deviations)
    variances = (squares if out is None else squares + out) / (
        groups.divisors(int(unbiased)).to(wide) + 1e-6
    )
    # The root's slope at 0 is infinite, and would turn even a gradient of 0 into NaN.
    is_flat = variances == 0
    return deliver(
        variances.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0).to(src.dtype), out
    )


def _flat_at_minus_infinity(src: Tensor) -> Tensor:
    """In a group of nothing else the slope at -inf is NaN, which no later mask takes back."""
    return src.masked_fill(src == -math.inf, -math.inf) if may_need_gradient(src) else src


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax among the entries that have the same ``index``."""
    _check_floating("scatter_softmax", src)
    groups = _groups(src, index, dim, None, dim_size)
    maxima = groups.reduce(src.detach(), "max", out_dtype=accumulator(src))
    powers = (_flat_at_minus_infinity(src) - groups.expand(maxima, groups.rows)).exp()
    return (powers / groups.expand(groups.sum(powers), groups.rows)).to(src.dtype)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """``src - max - log(sum(exp(src - max)) + eps)`` among the entries with the same ``index``.

    A group that is all ``-inf`` stays so.
    """
    _check_floating("scatter_log_softmax", src)
    _check_eps("scatter_log_softmax", eps)
    groups, wide = _groups(src, index, dim, None, dim_size), accumulator(src)
    # The result depends on the maximum only through eps.
    peaks = groups.reduce(src if _counts(eps, wide) else src.detach(), "max", out_dtype=wide)
    is_empty = peaks == -math.inf
    shifted = src - groups.expand(peaks.masked_fill(is_empty, 0), groups.rows)
    totals = groups.sum(shifted.exp()).masked_fill(is_empty, 1) + eps
    return (shifted - groups.expand(totals.log(), groups.rows)).to(src.dtype)


def _log_add(total: Tensor, term: Tensor) -> Tensor:
    """``logaddexp``, whose second derivative is NaN at a term of ``-inf``."""
    is_nothing = term == -math.inf
    return torch.where(is_nothing, total, total.logaddexp(torch.where(is_nothing, total, term)))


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
    _check_eps("scatter_logsumexp", eps)
    groups, wide = _groups(src, index, dim, out, dim_size), accumulator(src)
    src = _flat_at_minus_infinity(src)
    result = groups.reduce(src, "logsumexp", out_dtype=wide)
    is_empty = result == -math.inf
    result = torch.where(is_empty, 0, result)
    if _counts(eps, wide):
        result = _log_add(result, groups.reduce(src, "max", out_dtype=wide) + math.log(eps))
    if out is None:
        return result.to(src.dtype)
    start = out.to(wide, copy=True)
    return out.copy_(torch.where(is_empty, start, _log_add(result, start)))
