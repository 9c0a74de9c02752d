"""The rows of a tensor in groups, and what torch_scatter's conventions make of each group."""

import abc
from typing import Any

import torch
from torch import Tensor

from torch_ext._ops.tracing import keeping_sizes

# torch_scatter and PyTorch take these, and our kernels do not.
NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def check_choice(reduce: str, choices: list[str]) -> None:
    if reduce not in choices:
        raise ValueError(f"expected reduce to be one of {', '.join(choices)}, got {reduce!r}")


def check_out(out: Tensor | None, result: Tensor) -> None:
    def describe(x: Tensor) -> str:
        return f"shape {list(x.shape)} and dtype {x.dtype} on {x.device}"

    if out is not None and (out.shape, out.dtype, out.device) != (
        result.shape,
        result.dtype,
        result.device,
    ):
        raise RuntimeError(f"expected out of {describe(result)}, got {describe(out)}")


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    check_out(out, result)
    return result if out is None else out.copy_(result)


def without_arg(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def accumulator(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32 if x.is_floating_point() else torch.int64)


class Groups(abc.ABC):
    """Groups along `dim`. Where a method takes a `start`, that is folded into its result."""

    dim: int

    @property
    @abc.abstractmethod
    def lengths(self) -> Tensor:
        """Broadcasts against a result."""

    @abc.abstractmethod
    def _reduce(self, x: Tensor, op: str, **options: Any) -> Tensor: ...

    @abc.abstractmethod
    def _expand(self, y: Tensor, rows: int) -> Tensor: ...

    @abc.abstractmethod
    def _to_rows(self, arg: Tensor) -> Tensor:
        """The rows that an arg result stands for."""

    @keeping_sizes
    def reduce(self, x: Tensor, op: str, **options: Any) -> Tensor:
        if x.dtype in NARROW_INTEGERS:
            dtype = options.pop("out_dtype", None)
            return self._reduce(x.int(), op, **options).to(dtype)
        return self._reduce(x, op, **options)

    @keeping_sizes
    def expand(self, y: Tensor, rows: int) -> Tensor:
        """Gives each row its group's entry of `y`."""
        if y.dtype in NARROW_INTEGERS:
            return self._expand(y.int(), rows).to(y.dtype)
        return self._expand(y, rows)

    @keeping_sizes
    def divisors(self, spare: int = 0) -> Tensor:
        """Each group's number of rows less `spare`, and at least 1."""
        return (self.lengths - spare if spare else self.lengths).clamp(min=1)

    def sum(self, src: Tensor) -> Tensor:
        return self.reduce(src, "sum", out_dtype=src.dtype)

    def mean(self, src: Tensor, start: Tensor | None = None, rounding: str = "trunc") -> Tensor:
        """`rounding` is for integers."""
        floating = src.is_floating_point()
        if floating and start is None:
            return self.reduce(src, "mean", empty_value=0)
        sums = self.reduce(src, "sum", out_dtype=accumulator(src))
        if start is not None:
            check_out(start, sums.to(src.dtype))
            sums = sums + start
        return sums.div(self.divisors(), rounding_mode=None if floating else rounding).to(src.dtype)

    def extreme(self, src: Tensor, op: str, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The values, and the rows that they and their gradient belong to."""
        rows = src.shape[self.dim]
        arg = self.reduce(src, "arg" + op)
        found = arg >= 0
        if rows:
            arg = self._to_rows(arg)
        values = src.gather(self.dim, arg.clamp(0, rows - 1)) if rows else self.sum(src)
        if start is not None:
            check_out(start, values)
            found = found & ((values > start if op == "max" else values < start) | values.isnan())
        otherwise = 0 if start is None else start
        return torch.where(found, values, otherwise), torch.where(found, arg, rows)
