"""What a transformer layer does to each row between its products: norms and rotation."""

from typing import Any, overload

from torch import Tensor

from torch_ext._library import ops


def _check_numbers(function: str, eps: object, offset: object) -> None:
    """The dispatcher would read a tensor's value, and drop its gradient."""
    if isinstance(eps, Tensor) or isinstance(offset, Tensor):
        name = "eps" if isinstance(eps, Tensor) else "offset"
        raise TypeError(f"{function}: expected {name} to be a number, got a tensor")


@overload
def rms_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: float = ...,
    residual: None = ...,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: float = ...,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
) -> Any:
    """Computes ``input * rsqrt(mean(input ** 2) + eps) * (weight + offset)`` in fp32.

    Args:
        input: ``[..., H]``. The mean is over its last dimension, and the result has its dtype.
        weight: ``[H]``, of any floating type.
        eps: at least 0.
        offset: is added to ``weight`` in fp32. Gemma's is 1.
        residual: broadcasts to ``input``. The sum of the two is then normalised, and the pair
            (result, sum) is returned in the sum's dtype.
    """
    _check_numbers("rms_norm", eps, offset)
    if residual is None:
        return ops.rms_norm.default(input, weight, eps=eps, offset=offset)
    return ops.rms_norm.residual(input, weight, eps=eps, offset=offset, residual=residual)


@overload
def layer_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: float = ...,
    residual: None = ...,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    weight: Tensor | None = ...,
    bias: Tensor | None = ...,
    *,
    eps: float = ...,
    offset: float = ...,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    offset: float = 0.0,
    residual: Tensor | None = None,
) -> Any:
    """Like :func:`rms_norm`, but first subtracts each row's mean, and at the end adds ``bias``."""
    _check_numbers("layer_norm", eps, offset)
    if residual is None:
        return ops.layer_norm.default(input, weight, bias, eps=eps, offset=offset)
    return ops.layer_norm.residual(input, weight, bias, eps=eps, offset=offset, residual=residual)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Computes ``x * cos + turned(x) * sin`` in fp32, on the first R channels of ``input``.

    ``turned`` takes each pair of channels (a, b) to (-b, a). The other channels pass through.

    Args:
        input: ``[..., D]``. The result has its dtype, and its order of dimensions in memory.
        cos: ``[..., R]`` with an even R, of any floating type. It broadcasts to ``input``.
        sin: the same.
        interleaved: pairs channel 2i with 2i + 1, and not i with i + R / 2.
    """
    result: Tensor = ops.rotary.default(input, cos, sin, interleaved=interleaved)
    return result
