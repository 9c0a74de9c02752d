"""Inputs of grouped_gemm with NaN wherever it must not read, and its meaning in fp64."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

import torch_ext as tx
from tests.helpers.support import (
    NAN,
    activated,
    assert_only_view_written,
    assert_rounded,
    guarded,
    poisoned,
    scaled_reference,
)

# What the groups cut.
FORMS = ["rows", "sum"]
SIZES = [3, 0, 1, 63, 64, 0, 0, 65, 129, 397, 0]


class Problem(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    offsets: torch.Tensor

    @property
    def shape(self):
        a, b, offsets = self
        return (len(a), b.shape[-1]) if b.dim() == 3 else (len(offsets) - 1, len(a), b.shape[-1])

    def spoil(self, x):
        """Puts NaN outside the groups, in a tensor of the result's shape."""
        return spoil_rows(x, self.offsets) if x.dim() == 2 else spoil_groups(x, self.offsets)

    def bias(self, dtype=None, **layout):
        shape = len(self.offsets) - 1, self.shape[-1]
        bias = guarded(shape, dtype or self.a.dtype, self.a.device, **layout)
        return spoil_groups(bias, self.offsets)

    def c(self, dtype=None, **layout):
        return guarded(self.shape, dtype or self.a.dtype, self.a.device, **layout)


def spoil_rows(x, offsets):
    x[: int(offsets[0])] = NAN
    x[int(offsets[-1]) :] = NAN
    return x


def spoil_groups(x, offsets):
    x[offsets.diff() == 0] = NAN
    return x


def problem(form, sizes, k, n, dtype, device, layout="nt", *, margins=(5, 7), aligned=True):
    """`margins` are the rows before and after the groups. Where they cut the sum, `k` is M."""
    bounds = list(accumulate(sizes, initial=margins[0]))
    offsets, rows = torch.tensor(bounds, device=device), bounds[-1] + margins[1]
    shapes = [(rows, k), (len(sizes), k, n)] if form == "rows" else [(k, rows), (rows, n)]
    a, b = (
        guarded(shape, dtype, device, transposed=order == "t", aligned=aligned)
        for shape, order in zip(shapes, layout, strict=True)
    )
    spoil_rows(a if form == "rows" else a.mT, offsets)
    (spoil_groups if form == "rows" else spoil_rows)(b, offsets)
    return Problem(a, b, offsets)


def exact_in_tf32(inputs):
    """Values whose products and sums are exact, so that the usual bound applies."""
    for x in inputs[:2]:
        x.mul_(16).round_().div_(16)
    return inputs


def separate_products(a, b, offsets, bias=None):
    """The product and the bias, each of the result's shape. Differentiable."""
    product, biases = (a.new_zeros(Problem(a, b, offsets).shape) for _ in range(2))
    for group, (begin, end) in enumerate(pairwise(offsets.tolist())):
        if begin < end:
            rows = slice(begin, end)
            part = rows if b.dim() == 3 else group
            product[part] = a[rows] @ b[group] if b.dim() == 3 else a[:, rows] @ b[rows]
            if bias is not None:
                biases[part] = bias[group]
    return product, biases


def reference(a, b, offsets, c=None, *, alpha=1, beta=1, bias=None, activation=None):
    """The result in fp64, and the sum of its terms' magnitudes."""
    x, y = a.double(), b.double()
    product, biases = separate_products(x, y, offsets, bias)
    magnitude, _ = separate_products(x.abs(), y.abs(), offsets)
    exact, magnitude = scaled_reference(product, magnitude, c, alpha, beta, biases)
    return activated(exact, magnitude, activation)


def assert_grouped(result, expected, operand_dtype):
    assert_rounded(result, *expected, torch.promote_types(operand_dtype, torch.float32))


def check_grouped(inputs, c=None, *, out=None, out_dtype=None, expected=None, **epilogue):
    """Runs grouped_gemm, by default into a poisoned output, and compares it with fp64."""
    a, b, offsets = inputs
    expected = expected or reference(*inputs, c, **epilogue)
    if out is None:
        out = poisoned(inputs.shape, out_dtype or a.dtype, a.device)
    result = tx.grouped_gemm(a, b, c, offsets=offsets, out_dtype=out_dtype, out=out, **epilogue)
    assert result is out
    assert_grouped(out, expected, a.dtype)
    assert_only_view_written(out)
    return out
