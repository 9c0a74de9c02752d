"""Streams, graphs, threads and very large tensors."""

import json

import pytest
import torch

import torch_ext as tx
from tests.helpers.support import (
    assert_rounded,
    capture,
    check_gemm,
    count_our_products,
    kernel_names,
    no_synchronisation,
    operands,
    profiled_kernels,
    run_python,
)
from torch_ext._ops.plan import forced


def test_a_graph_follows_changed_scalars(cuda):
    a, b = operands(200, 264, 136, torch.bfloat16, cuda)
    c = torch.randn(200, 264, dtype=a.dtype, device=cuda)
    alpha, beta = torch.ones(2, device=cuda)
    graph, result = capture(lambda: tx.gemm(a, b, c, alpha=alpha, beta=beta))
    for x, y in [(2, 0), (0, 3), (-0.5, 0.25)]:
        alpha.fill_(x)
        beta.fill_(y)
        graph.replay()
        assert torch.equal(result, check_gemm(a, b, c, alpha=x, beta=y))


def test_a_graph_outlives_another(cuda):
    a, b = operands(200, 263, 2001, torch.bfloat16, cuda, aligned=False)
    first = capture(lambda: tx.gemm(a, b, split_k=4))
    graph, result = capture(lambda: tx.gemm(a, b, split_k=4))
    del first
    torch.cuda.empty_cache()
    expected = check_gemm(a, b, split_k=4)
    for _ in range(100):
        result.zero_()
        graph.replay()
        assert torch.equal(result, expected)


def test_training_step_repeats_and_does_not_synchronise(cuda):
    shapes = [(4, 300, 520), (777, 520), (777,), (4, 300, 777), (), ()]
    inputs = [torch.randn(s, dtype=torch.bfloat16, device=cuda, requires_grad=True) for s in shapes]
    x, weight, bias, residual, alpha, beta = inputs

    def step():
        y = tx.linear(x, weight, bias, residual=residual, alpha=alpha, beta=beta, activation="gelu")
        return y, *torch.autograd.grad(y, inputs, y)

    with no_synchronisation():
        results = step(), step()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_all_three_products_are_our_kernel(hopper):
    layer = tx.nn.Linear(512, 384, device=hopper, dtype=torch.bfloat16)
    x = torch.randn(4, 256, 512, device=hopper, dtype=torch.bfloat16, requires_grad=True)
    upstream = torch.randn_like(layer(x))
    names = kernel_names(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream))
    assert count_our_products(names) == 3
    assert all("torch_ext" in name and "pack" not in name for name in names), names


def test_a_chain_of_dependent_products(cuda):
    """Each kernel starts before the previous one ends, and must still see its result."""
    x = torch.randn(512, 512, dtype=torch.bfloat16, device=cuda)
    shift = torch.eye(512, dtype=x.dtype, device=cuda).roll(1, 0)

    def chain():
        y = x
        for i in range(60):
            y = tx.gemm(shift, y, split_k=[None, 1, 4][i % 3])
        return y

    graph, result = capture(chain)
    graph.replay()
    assert torch.equal(result, x.roll(60, 0))


def test_backward_as_the_first_cuda_call_of_the_autograd_thread(cuda):
    process = run_python("""
        import torch, torch_ext as tx
        a = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        y = tx.gemm(a, a.detach())
        assert (torch.autograd.grad(y, a, torch.ones_like(y))[0] == 64).all()
    """)
    assert process.returncode == 0, process.stderr


def test_ordered_with_a_side_stream(cuda):
    a = torch.zeros(256, 256, dtype=torch.bfloat16, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert (tx.gemm(a.fill_(1), a) == 256).all()


def test_on_a_device_that_is_not_current(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_gemm(*operands(200, 264, 136, torch.bfloat16, "cuda:1"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("cublas", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(66000, 32768, 64), (66000, 32769, 64), (66000, 64, 32768), (66000, 8, 32769)]
)
def test_more_than_2_to_the_31_elements(roomy_cuda, cublas, m, n, k):
    a, b = (torch.randn(s, dtype=torch.bfloat16, device=roomy_cuda) for s in [(m, k), (k, n)])
    with forced(cublas=cublas):
        far_end = tx.gemm(a, b)[-200:]
    x, y = a[-200:].double(), b.double()
    assert_rounded(far_end, x @ y, x.abs() @ y.abs(), torch.float32)


def test_a_dimension_past_the_limit_is_refused(cuda):
    row = torch.ones(1, 1, dtype=torch.bfloat16, device=cuda).expand(1, 2**31)
    with pytest.raises(RuntimeError, match="expected M, N and K of at most 2147482624"):
        tx.gemm(row, row.T)


@pytest.mark.parametrize("in_workspace", [False, True])
def test_running_out_of_memory_raises_and_the_next_call_works(cuda, in_workspace):
    a, b = operands(256, 256, 256, torch.bfloat16, cuda)
    # Views that take no memory: the result, or the packed copy of the operand, would be a TiB.
    huge = a[:1, :1].expand(1 << 20, 1 << 19)
    other = b[:1, :1].expand(1 << 19, 8 if in_workspace else 1 << 19)
    if in_workspace:
        huge = a.new_zeros(3 << 19).as_strided(huge.shape, (1, 1))
    with pytest.raises(torch.OutOfMemoryError):
        tx.gemm(huge, other, split_k=1)
    check_gemm(a, b)


@pytest.fixture
def carve_out():
    yield torch._C._set_sm_carveout_experimental
    torch._C._set_sm_carveout_experimental(None)


@pytest.mark.parametrize("size", [(4096, 4096, 512), (65536, 32, 64)])
def test_pytorchs_carve_out_leaves_sms_free(hopper, carve_out, size, tmp_path):
    a, b = operands(*size, torch.bfloat16, hopper)
    sms = torch.cuda.get_device_properties().multi_processor_count
    carve_out(sms - 40)
    check_gemm(a, b)
    with profiled_kernels() as profile:
        tx.gemm(a, b)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (blocks,) = [e["args"]["grid"][0] for e in events if "gemm_kernel" in e.get("name", "")]
    assert blocks <= 40
    with forced(cublas=True):
        check_gemm(a, b)
    carve_out(sms)
    with pytest.raises(RuntimeError, match=f"expected an SM carve-out from 0 to {sms - 1}"):
        tx.gemm(a, b)
