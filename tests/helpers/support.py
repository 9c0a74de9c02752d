"""Inputs surrounded by NaN, poisoned outputs, and comparison with fp64."""

import contextlib
import re
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_ext as tx

ROOT = Path(__file__).parents[2]
NAN, INF = float("nan"), float("inf")
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32, torch.float64]
LAYOUTS = ["nt", "nn", "tn", "tt"]
ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: torch.square(F.relu(x)),
}


def gated(activate, gate, up, limit=None, up_offset=0):
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return activate(gate) * (up + up_offset if up_offset else up)


def factors(both, interleaved=False):
    """The gate's part of an expert's rows, and the other."""
    return (both[0::2], both[1::2]) if interleaved else both.tensor_split(2)


def poisoned(shape, dtype, device, *, transposed=False, aligned=True):
    """A view into a larger buffer of NaN. Its rows start on 16-byte boundaries if `aligned`."""
    if len(shape) < 2:
        return poisoned((1, 1, *shape)[-2:], dtype, device, aligned=aligned)[0].view(shape)
    *batch, rows, cols = shape
    if transposed:
        return poisoned((*batch, cols, rows), dtype, device, aligned=aligned).mT
    start = 8 if aligned else 1
    pitch = (cols + 23) // 8 * 8 + (0 if aligned else 1)
    buffer = torch.full((*batch, rows + 2, pitch), NAN, dtype=dtype, device=device)
    return buffer[..., 1:-1, start : start + cols]


def guarded(shape, dtype, device, **layout):
    """Random values with NaN all around them."""
    return poisoned(shape, dtype, device, **layout).normal_()


def operands(m, n, k, dtype, device, layout="nt", batch=(), aligned=True):
    a = guarded((*batch, m, k), dtype, device, transposed=layout[0] == "t", aligned=aligned)
    b = guarded((*batch, k, n), dtype, device, transposed=layout[1] == "t", aligned=aligned)
    return a, b


def leaves(shapes, device, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_only_view_written(view):
    assert (~view._base.isnan()).sum() == view.numel(), "a write went outside the output"


def assert_rounded(actual, exact, magnitude, compute_dtype):
    """Allows one rounding to the result's type, and a few ulps of the summed magnitudes."""
    assert actual.shape == exact.shape
    result, compute = torch.finfo(actual.dtype), torch.finfo(compute_dtype)
    bound = result.eps / 2 * (exact.abs() + result.tiny) + 8 * compute.eps * magnitude
    overflows = actual.isinf() & exact.isfinite() & (actual == exact.to(actual.dtype))
    wrong = ~((actual.double() - exact).abs() <= bound) & ~overflows
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"{actual[wrong][0]} for {exact[wrong][0]}"
    )


def assert_as_accurate(ours, stock, exact, dtype):
    """Each tensor is within three times stock's error, plus an ulp: stock's may be 0 by chance."""
    if not isinstance(exact, dict):
        ours, stock, exact = (dict(enumerate(each)) for each in (ours, stock, exact))
    assert ours.keys() == exact.keys()
    for name, wanted in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (stock[name].dtype, stock[name].shape), name
        our_error, stock_error = ((x[name].double() - wanted).norm() for x in (ours, stock))
        assert our_error <= 3 * stock_error + torch.finfo(dtype).eps * wanted.norm(), name


def scaled_reference(accumulated, magnitude, c=None, alpha=1, beta=1, bias=None):
    """alpha * accumulated + beta * c + bias in fp64, and the sum of the terms' magnitudes."""
    alpha, beta = float(alpha), float(beta)
    if alpha == 0:
        accumulated = magnitude = torch.zeros_like(accumulated)
    exact, magnitude = alpha * accumulated, abs(alpha) * magnitude
    for factor, term in [(beta, c), (1, bias)]:
        if term is not None and factor != 0:
            exact = exact + factor * term.double()
            magnitude = magnitude + (factor * term.double()).abs()
    return exact, magnitude


def activated(exact, magnitude, activation):
    """A square multiplies its argument's error by its slope."""
    if activation == "relu2":
        magnitude = magnitude * (2 * exact.abs() + 1)
    return ACTIVATIONS[activation](exact) if activation else exact, magnitude


def check_gemm(a, b, c=None, *, alpha=1, beta=1, bias=None, out=None, **options):
    """Runs gemm, by default into a poisoned output, and compares it with fp64."""
    x, y = a.double(), b.double()
    exact, magnitude = scaled_reference(x @ y, x.abs() @ y.abs(), c, alpha, beta, bias)
    exact, magnitude = activated(exact, magnitude, options.get("activation"))
    if out is None:
        out = poisoned(exact.shape, options.get("out_dtype") or a.dtype, a.device)
    assert tx.gemm(a, b, c, alpha=alpha, beta=beta, bias=bias, out=out, **options) is out
    assert_rounded(out, exact, magnitude, torch.promote_types(a.dtype, torch.float32))
    if out._base is not None:
        assert_only_view_written(out)
    return out


def capture(function):
    """Returns a CUDA graph of `function`, and the result that a replay overwrites."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def profiled_kernels():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        # The profiler drops kernels dated outside its window, and its GPU clock drifts when idle.
        time.sleep(0.05)
        yield profile
        torch.cuda.synchronize()
        time.sleep(0.05)


def kernel_names(function):
    with profiled_kernels() as profile:
        function()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def count_our_products(names):
    return sum(bool(re.search("torch_ext.*::(gemm|direct|stream)_kernel", name)) for name in names)


def aten_products(function):
    """The names of the products that PyTorch's own kernels ran, attention's apart."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    products = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_addmm_activation", "mv")
    return [
        event.name
        for event in profile.events()
        if event.name.removeprefix("aten::") in products
        and not any(child.name.startswith("torch_ext::") for child in event.cpu_children)
    ]


def tiny_falcon(device):
    """Its layers compute `x @ self.weight.T` themselves."""
    transformers = pytest.importorskip("transformers")
    config = transformers.FalconConfig(
        vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    return transformers.FalconForCausalLM(config).to(device)


def run_python(source, cwd=ROOT):
    """Runs a script in a fresh process."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
