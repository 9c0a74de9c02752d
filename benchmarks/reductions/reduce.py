"""The split-K and device-wide families."""

from functools import partial

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Case, Families, Inputs, relative_error
from benchmarks.reductions import cub_peer

# (splits, M, N)
SPLITK = [(4, 4096, 4096), (16, 1024, 1024), (64, 256, 256), (512, 64, 64)]
# A few partials with odd rows, and a hundred small ones.
SPLITK += [(3, 2047, 4095), (6, 1001, 1001), (100, 32, 32), (128, 64, 256)]


def scaled_sum(partials: Tensor, c: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return (alpha * partials.sum(0) + beta * c).to(c.dtype)


def splitk_case(shape: tuple[int, int, int]) -> Case:
    """fp32 partials, bf16 c and result, tensor scalars."""
    splits, m, n = shape

    def make_inputs() -> Inputs:
        c = torch.randn(m, n, dtype=torch.bfloat16, device="cuda")
        return torch.randn(shape, device="cuda"), c, *(torch.rand((), device="cuda") for _ in "ab")

    def ours(partials: Tensor, c: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        return tx.splitk_reduce(partials, c, alpha=alpha, beta=beta, out_dtype=c.dtype)

    # Past eight shapes, Dynamo would run the formula eagerly.
    torch.compiler.reset()
    return Case(
        name=f"{splits}x{m}x{n}",
        make_inputs=make_inputs,
        candidates={
            OURS: ours,
            "eager": scaled_sum,
            "compile": torch.compile(scaled_sum, dynamic=False),
        },
        error_of=lambda y, inputs: relative_error(y, scaled_sum(*(x.double() for x in inputs))),
        tolerance=2**-8,
        bytes_moved=(splits + 1) * m * n * 4,
    )


def reduce_case(count: int, op: str) -> Case:
    stock = getattr(torch, op)
    return Case(
        name=f"{count} {op}",
        make_inputs=lambda: (torch.randn(count, device="cuda") + 1,),
        candidates={
            OURS: partial(tx.reduce, op=op),
            "torch": stock,
            "cub": partial(cub_peer.reduce, op=op),
        },
        error_of=lambda y, inputs: relative_error(y, stock(inputs[0].double()).double()),
        tolerance=1e-6 if op == "sum" else 0,
        bytes_moved=4 * count,
    )


FAMILIES: Families = {
    "splitk": lambda: map(splitk_case, SPLITK),
    "reduce": lambda: (
        reduce_case(n, op) for n in (2**16, 2**22, 2**28) for op in ("sum", "argmax")
    ),
}
