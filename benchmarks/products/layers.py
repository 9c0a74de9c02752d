"""Linear layers where our own kernel does not run: on other GPUs, and on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.timing import OURS, Case, Families, Inputs, on_other_gpus, relative_error
from torch_ext._ops.products import plain_linear

# (M, N, K)
ELSEWHERE = [(8192, 3072, 768), (4096, 4096, 4096), (16, 4096, 4096)]
ON_CPU = [(1, 4096, 4096), (16, 2048, 2048), (512, 1024, 1024)]


def forward_error(result: Tensor, inputs: Inputs) -> float:
    x, weight, bias = (tensor.detach().double() for tensor in inputs)
    return relative_error(result[-64:].detach(), F.linear(x[-64:], weight, bias))


def with_backward(linear: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    result = linear(*inputs)
    torch.autograd.grad(result, inputs, result)
    return result


def layer_case(shape: tuple[int, int, int], dtype: torch.dtype, device: str, trains: bool) -> Case:
    m, n, k = shape
    random = partial(torch.randn, dtype=dtype, device=device, requires_grad=trains)
    candidates: dict[str, Callable[..., Tensor]] = {
        OURS: partial(plain_linear, split_k=None),
        "stock": F.linear,
    }
    return Case(
        name=f"{m}x{n}x{k} {str(dtype)[6:]}" + (" with backward" if trains else ""),
        make_inputs=lambda: (random(m, k), random(n, k), random(n)),
        candidates={k: partial(with_backward, f) if trains else f for k, f in candidates.items()},
        error_of=forward_error,
        tolerance=max(torch.finfo(dtype).eps / 2, 2**-20),
        bytes_moved=dtype.itemsize * (m * k + k * n + m * n),
        flops=(6 if trains else 2) * m * n * k,
        on_cpu=device == "cpu",
    )


def gpu_layers() -> Iterator[Case]:
    return (layer_case(shape, torch.bfloat16, "cuda", False) for shape in ELSEWHERE)


def on_cpu() -> Iterator[Case]:
    for dtype in (torch.bfloat16, torch.float32):
        yield from (layer_case(s, dtype, "cpu", trains) for trains in (False, True) for s in ON_CPU)


FAMILIES: Families = {"elsewhere": partial(on_other_gpus, gpu_layers), "cpu-linear": on_cpu}
