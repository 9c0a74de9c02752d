"""``python -m torch_ext`` prints the build, the GPUs and their paths, and checks a few results."""

from collections.abc import Iterator

import torch
from torch import Tensor

import torch_ext as tx
from torch_ext._library import BUILD

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _results(device: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A name, our result and the exact one. Small integers make the arithmetic exact."""
    x = torch.randint(-2, 3, (200, 136), device=device).to(dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    y = tx.linear(x, x, x[:, 0], alpha=x.new_tensor(0.5), activation="relu")
    yield "linear", y, (0.5 * exact @ exact.T + exact[:, 0]).relu()
    pairs = [(tx.gemm(x.T, x, split_k=2), x), (exact.T @ exact, exact)]
    ours, wanted = (
        torch.autograd.grad(product.diagonal().sum(), leaf)[0] for product, leaf in pairs
    )
    yield "gemm backward", ours, wanted
    yield "splitk_reduce", tx.splitk_reduce(x), exact.sum(0)
    yield "reduce", tx.reduce(x), exact.sum()
    offsets = torch.arange(0, 201, 8, device=device)
    yield "segment_reduce", tx.segment_reduce(x, offsets=offsets), exact.view(25, 8, -1).sum(1)


def _check(device: str) -> bool:
    passed = True
    for dtype in DTYPES:
        square = torch.empty(2048, 2048, dtype=dtype, device=device)
        results = _results(device, dtype)
        wrong = [name for name, ours, exact in results if not torch.equal(ours, exact.to(dtype))]
        verdict = f"WRONG: {', '.join(wrong)}" if wrong else "ok"
        print(f"  {dtype!s:15} products: {tx.gemm_plan(square, square).path:7} {verdict}")
        passed &= not wrong
    return passed


def main() -> None:
    kernels = f"CUDA {BUILD['cuda']} for {', '.join(BUILD['targets'])}" if BUILD["cuda"] else "none"
    print(f"torch_ext in {tx.__path__[0]}")
    print(f"built for PyTorch {BUILD['torch']}, running on {torch.__version__}")
    print(f"GPU kernels: {kernels}\n\ncpu")
    passed = _check("cpu")
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        print(f"cuda:{index}, {torch.cuda.get_device_name(index)}, capability {major}.{minor}")
        try:
            passed &= _check(f"cuda:{index}")
        except RuntimeError as error:
            passed = False
            print(f"  {error}")
    if not torch.cuda.is_available():
        print("no GPU is visible")
    print("\nself-check", "passed" if passed else "FAILED")
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
