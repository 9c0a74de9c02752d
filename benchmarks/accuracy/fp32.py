"""Prints the fp32 error of the Hopper kernel and of cuBLAS against fp64, as a Markdown table."""

from collections.abc import Callable

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import relative_error
from torch_ext._ops.plan import forced

DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x.normal_(),
    "positive": lambda x: x.uniform_(),
    "widely scaled": lambda x: x.normal_() * 10 ** torch.empty_like(x).uniform_(-6, 6),
}
RESULTS = [(2048, 2048), (64, 64), (1, 16384)]
DEPTHS = [16, 256, 4096, 65536]


def errors(m: int, n: int, k: int, distribution: str) -> tuple[float, float]:
    """Ours and cuBLAS's, as the norm of the error over the norm of the result."""
    a, b = (DISTRIBUTIONS[distribution](torch.empty(rows, k, device="cuda")) for rows in (m, n))
    exact = a.double() @ b.double().T
    with forced(hopper=True):
        return relative_error(tx.gemm(a, b.T), exact), relative_error(a @ b.T, exact)


def main() -> None:
    torch.manual_seed(0)
    print("| M x N | K |", " | ".join(DISTRIBUTIONS), "|")
    print("|---|--:|" + "--:|" * len(DISTRIBUTIONS))
    for m, n in RESULTS:
        for k in DEPTHS:
            pairs = (errors(m, n, k, name) for name in DISTRIBUTIONS)
            cells = (f"{ours * 1e7:.1f} / {peer * 1e7:.1f}" for ours, peer in pairs)
            print(f"| {m} x {n} | {k} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
