"""GPUs other than Hopper: the cuBLAS path, and kernels compiled from PTX."""

import re
import subprocess
import sys

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import Loss, Mlp
from tests.helpers.groups import FORMS, SIZES, check_grouped, problem
from tests.helpers.moe_calls import Moe
from tests.helpers.support import (
    FLOATS,
    LAYOUTS,
    NAN,
    ROOT,
    check_gemm,
    guarded,
    kernel_names,
    no_synchronisation,
    operands,
    run_python,
)
from torch_ext._ops.plan import forced


@pytest.fixture
def cublas(cuda):
    with forced(cublas=True):
        yield cuda


def own_kernels(function):
    return [name for name in kernel_names(function) if "torch_ext" in name]


@pytest.mark.parametrize("dtype", FLOATS)
def test_cublas_does_the_scaling_c_and_bias_itself(cublas, dtype):
    shapes = [(512, 256), (256, 384), (512, 384), (384,)]
    a, b, c, bias = (guarded(shape, dtype, cublas) for shape in shapes)
    assert not own_kernels(lambda: tx.gemm(a, b, c, alpha=0.5, beta=-3, bias=bias))
    check_gemm(a, b, c, alpha=0.5, beta=-3, bias=bias)


@pytest.mark.parametrize(("bias", "rows", "kernels"), [(False, 70, 0), (True, 1, 0), (True, 70, 1)])
def test_a_ragged_layer_needs_a_kernel_of_ours_only_to_repeat_its_bias(cublas, bias, rows, kernels):
    """cuBLAS would round before it adds a bias, and takes no c with a row stride of 0."""
    layer = tx.nn.Linear(50, 33, bias, device=cublas, dtype=torch.bfloat16)
    x = torch.randn(rows, 50, device=cublas, dtype=torch.bfloat16)
    assert len(own_kernels(lambda: layer(x))) == kernels


def test_a_layer_under_autocast_needs_no_kernel_of_ours(cublas):
    layer, x = tx.nn.Linear(256, 384, device=cublas), torch.randn(512, 256, device=cublas)
    with torch.autocast(cublas, torch.bfloat16):
        assert not own_kernels(lambda: layer(x))
        result = layer(x)
    weight, bias = (parameter.detach().bfloat16() for parameter in layer.parameters())
    assert torch.equal(result, check_gemm(x.bfloat16(), weight.T, bias=bias))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 520, 4100), (16, 72, 9000), (70, 33, 50), (333, 256, 64), (1030, 1101, 1003)],
)
@pytest.mark.parametrize("addends", ["bias", "c", "c, bias", "a row of c", "c in place"])
def test_one_rounding_whichever_kernel_cublas_picks(gemm_device, dtype, aligned, m, n, k, addends):
    a, b = operands(m, n, k, dtype, gemm_device, aligned=aligned)
    c, row, bias, out = (
        guarded(shape, dtype, gemm_device, aligned=aligned).mul_(k**0.5)
        for shape in [(m, n), (1, n), (n,), (m, n)]
    )
    options = {
        "bias": {"bias": bias},
        "c": {"c": c, "alpha": 0.5, "beta": 3},
        "c, bias": {"c": c, "bias": bias},
        "a row of c": {"c": row},
        "c in place": {"c": out},
    }
    check_gemm(a, b, **options[addends], out=out)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("aligned", [False, True])
def test_a_large_product_is_cut_at_its_last_whole_vectors(cublas, layout, out_dtype, aligned):
    m, n, k = 1031, 1101, 1003
    a, b = operands(m, n, k, torch.bfloat16, cublas, layout, aligned=aligned)
    c, bias = (guarded(shape, out_dtype, cublas, aligned=aligned) for shape in [(m, n), (n,)])
    check_gemm(a, b, out_dtype=out_dtype)
    check_gemm(a, b, c, beta=2, bias=bias, out=c)
    check_gemm(a, b, alpha=torch.tensor(0.01, device=cublas), activation="silu", out=c)


def test_the_loss_of_a_ragged_vocabulary_and_large_products(cublas):
    Loss((1024, 1024, 2057), torch.bfloat16, cublas).check()


def test_only_a_large_product_aligns_its_operands(cublas):
    for rows, packs in [(16, False), (2048, True)]:
        a, b = operands(rows, 1024, 1025, torch.bfloat16, cublas, aligned=False)
        assert tx.gemm_plan(a, b).packs == packs
        assert any("pack" in name for name in own_kernels(lambda: tx.gemm(a, b))) == packs  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_block_is_products_and_one_pass_each_way(cublas, dtype):
    for call, passes in [
        (Loss((256, 64, 512), dtype, cublas, bias=False), 1),
        (Mlp((256, 64, 128, 64), dtype, cublas), 2),
        (Moe((256, 2, 4, 64, 128), dtype, cublas), 2),
    ]:
        names = kernel_names(call.outcome)
        assert sum("pass_kernel" in name for name in names) == passes
        assert not [name for name in names if re.search("(?i)softmax|silu|sigmoid|exp_k", name)]


@pytest.mark.parametrize("form", FORMS)
def test_one_grouped_kernel_of_pytorchs_does_not_synchronise(hopper, cublas, form):
    layout = "nt" if form == "rows" else "tn"
    inputs = problem(form, SIZES, 72, 136, torch.bfloat16, cublas, layout, margins=(3, 6))
    check_grouped(inputs)
    with no_synchronisation():
        tx.grouped_gemm(inputs.a, inputs.b, offsets=inputs.offsets)


def test_nor_do_experts_on_it(hopper, cublas):
    call = Moe((256, 2, 4, 64, 128), torch.bfloat16, cublas).with_foreign_slots()
    with no_synchronisation():
        outcome = call.outcome()
    call.assert_right(outcome)


def test_relu_keeps_a_nan(gemm_device):
    a, b = operands(64, 64, 64, torch.bfloat16, gemm_device)
    a[3, 5] = NAN
    result = tx.gemm(a, b, bias=b[0], activation="relu")
    assert result.isnan().nonzero()[:, 0].tolist() == [3] * 64


def test_every_other_kernel_runs_from_its_ptx(cuda):
    command = [sys.executable, "-m", "checks.ptx"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stdout + process.stderr


def test_when_the_driver_is_told_to_take_the_ptx(cuda):
    process = run_python("""
        import os
        os.environ["CUDA_FORCE_PTX_JIT"] = "1"
        import torch, torch_ext as tx
        assert tx.reduce(torch.ones(20_000).cuda()).item() == 20_000
    """)
    assert process.returncode == 0, process.stderr
