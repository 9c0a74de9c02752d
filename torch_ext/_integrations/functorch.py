"""The operators under ``torch.func``, which refuses their C++ autograd.

Products decompose into PyTorch's own operators. Reductions keep our kernels, since PyTorch has no
deterministic equal.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._library import ops
from torch_ext._products import ACTIVATIONS


def _scaled(x: Tensor, tensor: Tensor | None, number: float) -> Tensor:
    if tensor is None:
        return x if number == 1 else x * number if number != 0 else torch.zeros_like(x)
    factor = tensor.reshape(()).to(x.dtype)
    # At 0 a NaN is left out, and the factor still gets its gradient from the rest.
    return factor * torch.where((factor == 0) & ~x.isfinite(), 0, x)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    bias: Tensor | None,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    split_k: int | None,
    activation: str | None,
    product: Any = torch.matmul,
) -> Tensor:
    if activation not in (None, *ACTIVATIONS):
        raise RuntimeError(
            f"gemm: expected activation among {list(ACTIVATIONS)}, got {activation!r}"
        )
    # A 16-bit product could overflow before it is scaled, and is too coarse for an fp32 result.
    widens = out_dtype == torch.float32 or alpha_tensor is not None or alpha != 1
    result = product(_wide(a), _wide(b)) if widens else product(a, b)
    autocasts = not a.is_meta and torch.is_autocast_enabled(a.device.type)
    dtype = out_dtype or (result.dtype if autocasts else a.dtype)
    result = _scaled(_wide(result), alpha_tensor, alpha)
    if bias is not None:
        result = result + bias
    if c is not None:
        result = result + _scaled(_wide(c), beta_tensor, beta)
    return (ACTIVATIONS[activation](result) if activation else result).to(dtype)


def _splitk_reduce(
    partials: Tensor,
    c: Tensor | None,
    alpha_tensor: Tensor | None,
    beta_tensor: Tensor | None,
    alpha: float,
    beta: float,
    dim: int,
    out_dtype: torch.dtype | None,
) -> Tensor:
    result = _scaled(_wide(partials).sum(dim), alpha_tensor, alpha)
    if c is not None:
        result = result + _scaled(_wide(c), beta_tensor, beta)
    return result.to(out_dtype or partials.dtype)


class _Segmented(torch.autograd.Function):
    """A reduction, or with ``size`` an expansion, or softmax. ``options`` go to the reduction."""

    @staticmethod
    def forward(
        x: Tensor,
        offsets: Tensor,
        ends: Tensor | None,
        dim: int,
        op: str,
        size: int | None,
        dtype: torch.dtype | None,
        options: tuple[Any, Any, bool],
    ) -> Any:
        if op == "softmax":
            return ops._segment_softmax(x, offsets, dim)
        if size is not None:
            return ops._segment_expand(x, offsets, ends, size, dim, op == "mean", dtype)
        initial, empty_value, validate = options
        return ops._segment_reduce(x, op, offsets, ends, dim, initial, empty_value, dtype, validate)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, offsets, ends, ctx.dim, ctx.op, ctx.size, _, (ctx.initial, *_) = inputs
        ctx.rows, ctx.dtypes = x.shape[ctx.dim], (x.dtype, output.dtype)
        ctx.output_shape = output.shape
        kept = None if ctx.op in ("sum", "mean") else output if ctx.op == "softmax" else x
        ctx.save_for_backward(kept, offsets, ends)
        ctx.save_for_forward(kept, offsets, ends)
        if not output.is_floating_point():
            ctx.mark_non_differentiable(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, offsets, ends = ctx.saved_tensors
        if kept is not None:
            result = ops._segment_gradient(grad, kept, ctx.op, offsets, ends, ctx.dim, ctx.initial)
        else:
            size = ctx.rows if ctx.size is None else None
            result = _linear_map(grad, offsets, ends, ctx.dim, ctx.op, size, ctx.dtypes[0])
        return result, *[None] * 7

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        (kept, offsets, ends), dtype = ctx.saved_tensors, ctx.dtypes[1]
        if not dtype.is_floating_point:
            return None
        if kept is None:
            return _linear_map(tangent, offsets, ends, ctx.dim, ctx.op, ctx.size, dtype)
        if ctx.op == "softmax":
            return _Segmented.backward(ctx, tangent)[0]
        if ends is not None:
            raise NotImplementedError(f"segment_reduce: {ctx.op} with ends has no forward-mode AD")
        slopes: Any = _Segmented.backward(ctx, kept.new_ones(ctx.output_shape))[0]
        return _linear_map(tangent * slopes, offsets, None, ctx.dim, "sum", None, dtype)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        x, offsets, ends, dim, *rest = args
        if in_dims[1] is None and in_dims[2] is None:
            return _Segmented.apply(x.movedim(in_dims[0], 0), offsets, ends, dim + 1, *rest), 0

        def sample(i: int) -> Tensor:
            pairs = zip(args[:3], in_dims[:3], strict=True)
            tensors = (t if d is None else t.select(d, i) for t, d in pairs)
            return _Segmented.apply(*tensors, dim, *rest)  # type: ignore[no-any-return]

        return torch.stack([sample(i) for i in range(info.batch_size)]), 0


def _linear_map(x: Tensor, *arguments: Any) -> Any:
    return _Segmented.apply(x, *arguments, (None, 0, False))


def _from_front(dim: int, x: Tensor) -> int:
    return dim + x.dim() if dim < 0 else dim


def _segment_reduce(x: Tensor, op: str, offsets: Tensor, ends: Any, dim: int, *rest: Any) -> Any:
    initial, empty_value, dtype, validate = rest
    options = (initial, empty_value, validate)
    return _Segmented.apply(x, offsets, ends, _from_front(dim, x), op, None, dtype, options)


def _segment_expand(y: Tensor, offsets: Tensor, ends: Any, size: int, dim: int, *rest: Any) -> Any:
    mean, dtype = rest
    return _linear_map(
        y, offsets, ends, _from_front(dim, y), "mean" if mean else "sum", size, dtype
    )


def _segment_softmax(x: Tensor, offsets: Tensor, dim: int) -> Any:
    return _linear_map(x, offsets, None, _from_front(dim, x), "softmax", None, None)


def reduce(x: Tensor, op: str = "sum", *, initial: Any = None, out_dtype: Any = None) -> Any:
    offsets = torch.arange(2, device=x.device) * x.numel()
    return _segment_reduce(x.flatten(), op, offsets, None, 0, initial, None, out_dtype, False)[0]


_LIBRARY = torch.library.Library("torch_ext", "IMPL", "FuncTorchDynamicLayerFrontMode")
_LIBRARY.impl("_gemm_autocast", _gemm)
_LIBRARY.impl("_linear", partial(_gemm, product=F.linear))
for _kernel in (_gemm, _splitk_reduce, reduce, _segment_reduce, _segment_expand, _segment_softmax):
    _LIBRARY.impl(_kernel.__name__, _kernel)
    # A transform would otherwise take the public operator whole, and hide the private one within.
    _public = getattr(ops, _kernel.__name__.lstrip("_"))
    for _overload in _public.overloads():
        if _kernel is not reduce and not _overload.endswith("out"):
            _LIBRARY.impl(getattr(_public, _overload), getattr(_public, _overload).decompose)
