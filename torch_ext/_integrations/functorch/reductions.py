"""The reductions as a function that ``torch.func`` can transform, on our kernels."""

from typing import Any

import torch
from torch import Tensor

from torch_ext._integrations.functorch.batching import one_by_one
from torch_ext._library import ops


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
        return one_by_one(_Segmented.apply, info.batch_size, in_dims, args)


def _linear_map(x: Tensor, *arguments: Any) -> Any:
    return _Segmented.apply(x, *arguments, (None, 0, False))


def _from_front(dim: int, x: Tensor) -> int:
    return dim + x.dim() if dim < 0 else dim


def segment_reduce(x: Tensor, op: str, offsets: Tensor, ends: Any, dim: int, *rest: Any) -> Any:
    initial, empty_value, dtype, validate = rest
    options = (initial, empty_value, validate)
    return _Segmented.apply(x, offsets, ends, _from_front(dim, x), op, None, dtype, options)


def sparse_reduce(x: Tensor, op: str, ids: Tensor, count: int, dim: int, *rest: Any) -> Any:
    *options, validate = rest
    offsets = ops._segment_offsets(ids, False, count, x.shape[dim], validate, "segment_reduce")
    return segment_reduce(x, op, offsets, None, dim, *options, False)


def segment_expand(y: Tensor, offsets: Tensor, ends: Any, size: int, dim: int, *rest: Any) -> Any:
    mean, dtype = rest
    return _linear_map(
        y, offsets, ends, _from_front(dim, y), "mean" if mean else "sum", size, dtype
    )


def segment_softmax(x: Tensor, offsets: Tensor, dim: int) -> Any:
    return _linear_map(x, offsets, None, _from_front(dim, x), "softmax", None, None)


def reduce(x: Tensor, op: str = "sum", *, initial: Any = None, out_dtype: Any = None) -> Any:
    offsets = torch.arange(2, device=x.device) * x.numel()
    return segment_reduce(x.flatten(), op, offsets, None, 0, initial, None, out_dtype, False)[0]
