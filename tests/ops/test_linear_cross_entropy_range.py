"""Logits whose exponentials overflow or vanish, and special values."""

import pytest
import torch

from tests.helpers.block_calls import IGNORED, Loss, logits_limited
from tests.helpers.support import FLOATS, HALVES, INF, NAN

SIZE = (140, 64, 603)


def ordinary(input, weight, target, bias):
    pass


def losses_up_to_1000(input, weight, target, bias):
    """Dense around 88, where fp32's exponential overflows, and around 11, where fp16's does."""
    margins = torch.cat([torch.arange(120), torch.linspace(120, 1000, len(target) - 120)])
    target.copy_(torch.arange(len(target)) * 4)
    bias[target] = -margins.to(bias)


def some_huge_rows(input, weight, target, bias):
    input[::9] *= 200


def one_huge_class(input, weight, target, bias):
    bias[-1] = 1000


def all_near_minus_100(input, weight, target, bias):
    bias -= 100


def all_near_10000(input, weight, target, bias):
    input[:, 0] = weight[:, 0] = 100


def confident(input, weight, target, bias):
    strength = torch.linspace(3, 30, len(target), device=input.device)
    input.copy_(weight[target.clamp(min=0)] * strength[:, None])


def very_confident(input, weight, target, bias):
    input.copy_(weight[target.clamp(min=0)] * 100)


FINITE = [
    ordinary,
    losses_up_to_1000,
    some_huge_rows,
    one_huge_class,
    all_near_minus_100,
    all_near_10000,
    confident,
    very_confident,
]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("arrange", FINITE[1:])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"label_smoothing": 0.1}, {"softcap": 30.0}, {"softcap": 500.0}],
    ids=str,
)
def test_any_finite_logits(gemm_device, dtype, arrange, options):
    call = Loss(SIZE, dtype, gemm_device, **options)
    arrange(**call.tensors)
    call.check()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_large_losses_in_chunks(gemm_device, dtype, reduction):
    call = Loss(SIZE, dtype, gemm_device, reduction=reduction)
    losses_up_to_1000(**call.tensors)
    with logits_limited(50_000):
        call.check()


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("arrange", FINITE)
def test_the_loss_is_as_accurate_as_pytorchs(gemm_device, dtype, arrange):
    call = Loss(SIZE, dtype, gemm_device, reduction="none")
    arrange(**call.tensors)
    exact = call.exact()["result"]
    ours, stock = ((call.outcome(f)["result"] - exact).norm() for f in (call.ours, call.stock))
    # Both round the loss, and 1 plus a small sum. In fp32 both also round the logits, each its way.
    rounding = torch.finfo(torch.float32).eps * (exact + 1).norm()
    assert ours <= (2 if dtype == torch.float32 else 1) * stock + rounding


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("masked", [slice(0, 520), slice(90, None), slice(0, None, 2)], ids=str)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_classes_masked_by_a_bias_of_minus_infinity(gemm_device, dtype, masked, softcap):
    call = Loss(SIZE, dtype, gemm_device, softcap=softcap)
    bias, target = call.tensors["bias"], call.tensors["target"]
    bias[masked] = -INF
    target[bias[target].isinf()] = IGNORED
    outcome = call.check()
    assert outcome["result"].isfinite()
    assert not outcome["weight"][masked].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_masked_target_has_an_infinite_loss(gemm_device, dtype):
    call = Loss(SIZE, dtype, gemm_device, reduction="none")
    call.tensors["bias"][0] = -INF
    assert call.check()["result"][1] == INF


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["input", "weight", "bias"])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"softcap": 5.0}], ids=str)
def test_nan_reaches_what_it_does_in_pytorch(gemm_device, dtype, name, options):
    call = Loss(SIZE, dtype, gemm_device, ignoring=False, **options)
    tensor = call.tensors[name]
    tensor[(5,) * tensor.dim()] = NAN
    assert call.check()["result"].isnan().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nan_in_an_ignored_row_stays_out_of_the_loss(gemm_device, dtype):
    call = Loss(SIZE, dtype, gemm_device)
    call.tensors["input"][call.tensors["target"] == IGNORED] = NAN
    call.trained = []
    assert call.check()["result"].isfinite()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_masked_target_beside_label_smoothing(gemm_device, dtype):
    call = Loss(SIZE, dtype, gemm_device, reduction="none", label_smoothing=0.1, ignoring=False)
    call.tensors["bias"][call.tensors["target"][0]] = -INF
    assert (call.outcome()["result"] == INF).all()


@pytest.mark.parametrize("special", [INF, NAN, 1e30])
def test_a_tokens_upstream_gradient_reaches_no_other_token(gemm_device, special):
    call = Loss(SIZE, torch.bfloat16, gemm_device, reduction="none")
    call.upstream.mul_(1e-20)
    before = call.outcome()["input"]
    call.upstream[0] = special
    assert before[1:].any()
    assert torch.equal(call.outcome()["input"][1:], before[1:])
