"""rms_norm and layer_norm against fp64."""

import math

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.row_calls import Norm
from tests.helpers.support import FLOATS, HALVES, guarded

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
both_norms = pytest.mark.parametrize("centers", [False, True], ids=["rms", "layer"])
# Teams of part of a warp, of a few warps and of a block; odd rows; more than a team holds.
SHAPES = [(5,), (300, 8), (3, 50, 136), (1100, 1032), (3, 2560), (2, 8192), (70, 77), (3, 8201)]


@both_norms
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("given", [(), ("weight",), ("weight", "bias", "residual")], ids=len)
def test_sizes_and_types(device, centers, dtype, shape, given):
    Norm(shape, dtype, device, centers, given).check()


@both_norms
@pytest.mark.parametrize("shape", [(0, 16), (4, 0), (2, 0, 3), (7, 1)], ids=str)
def test_empty_and_single(device, centers, shape):
    Norm(shape, BF16, device, centers, ("weight", "bias", "residual")).check()


@both_norms
@pytest.mark.parametrize("width", [24, 21])
@pytest.mark.parametrize(
    ("dtype", "others"),
    [
        (BF16, {"residual": FP32, "weight": FP32}),
        (FP32, {"residual": torch.float16, "bias": BF16}),
        (torch.float16, {"residual": BF16, "weight": FP64}),
        (BF16, {"residual": FP64}),
    ],
    ids=str,
)
def test_mixed_types(device, centers, width, dtype, others):
    Norm((40, width), dtype, device, centers, ("weight", "bias", "residual"), others).check()


@both_norms
@pytest.mark.parametrize("layout", [{"aligned": False}, {"transposed": True}], ids=str)
@pytest.mark.parametrize("width", [264, 77])
def test_strides_change_no_bit(cuda, centers, layout, width):
    call = Norm((2, 30, width), BF16, cuda, centers, ("weight", "bias", "residual"), **layout)
    assert_same_bits(call.check(), call.outcome(change=torch.Tensor.contiguous))


@both_norms
@pytest.mark.parametrize("frozen", ["input", "weight", "residual"])
def test_a_frozen_argument(device, centers, frozen):
    call = Norm((9, 40), BF16, device, centers, ("weight", "bias", "residual"))
    call.trained.remove(frozen)
    call.check()


@both_norms
@pytest.mark.parametrize("used", [0, 1])
def test_only_one_of_the_pair_is_used(device, centers, used):
    call = Norm((9, 40), FP64, device, centers, ("weight", "residual"))

    def gradients(function):
        leaves = call.leaves()
        function(**leaves, **call.options)[used].sin().sum().backward()
        return [x.grad for x in leaves.values()]

    torch.testing.assert_close(gradients(call.function), gradients(call.pair))


@both_norms
def test_a_residual_broadcasts(device, centers):
    call = Norm((3, 9, 40), FP32, device, centers, ("weight", "residual"))
    call.tensors["residual"] = call.tensors["residual"][0, :, :1]
    torch.testing.assert_close(call.outcome(), call.outcome(call.stock), rtol=1e-4, atol=1e-4)


@both_norms
def test_the_offset_is_added_in_fp32(device, centers):
    x = torch.tensor([1.0, -1.0] * 8, device=device)
    norm = tx.layer_norm if centers else tx.rms_norm
    result = norm(x, torch.full_like(x, 2**-8, dtype=BF16), eps=0, offset=1)
    assert_same_bits(result, x * 1.00390625)


@both_norms
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_zero_weights_a_large_eps_many_narrow_rows_and_a_broadcast_gradient(device, centers, dtype):
    call = Norm((70_000, 16), dtype, device, centers, ("weight",), {"weight": FP32})
    call.tensors["weight"][::2] = 0
    call.tensors["input"][5] = 0
    call.options["eps"] = 0.1
    call.upstream = call.upstream[:1, :1].expand_as(call.upstream)
    assert all(x.isfinite().all() for x in call.check().values())


@pytest.mark.parametrize("width", [896, 1664, 77])
def test_a_constant_row_gives_zeros(device, width):
    x = torch.tensor([[3.0], [1000.0]], device=device).repeat(1, width)
    assert not tx.layer_norm(x, eps=1e-12).any()


def test_a_residual_without_dimensions_takes_the_inputs_type(device):
    x, residual = torch.randn(3, 8, dtype=BF16, device=device), torch.ones((), device=device)
    assert_same_bits(tx.rms_norm(x, residual=residual)[1], x + residual)


def test_the_result_is_contiguous_under_torch_func(device):
    x = torch.randn(2, 5, 3, 8, device=device).transpose(1, 2)
    assert torch.func.jvp(tx.rms_norm, (x,), (x,))[0].is_contiguous()


@pytest.mark.parametrize("name", ["eps", "offset"])
def test_a_tensor_for_a_number(name):
    with pytest.raises(TypeError, match=f"layer_norm: expected {name} to be a number"):
        tx.layer_norm(torch.ones(3), torch.ones(3), **{name: torch.ones(())})


def test_a_mean_far_above_the_deviation(device):
    x = guarded((6, 1000), FP32, device).add_(1e4)
    exact = torch.nn.functional.layer_norm(x.double(), [1000])
    # The mean is rounded to fp32 a few times.
    torch.testing.assert_close(tx.layer_norm(x).double(), exact, rtol=0, atol=4e4 * 2**-23)


@both_norms
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_stays_in_its_row(device, centers, bad):
    call = Norm((70, 24), BF16, device, centers, ())
    expected = call.outcome()
    call.tensors["input"][3, 4] = bad
    for name, x in call.outcome().items():
        assert x[3].isnan().any()
        assert_same_bits(x[4:], expected[name][4:])


def test_more_than_2_31_values(roomy_cuda):
    x = torch.randn(2**19 + 3, 4096, dtype=BF16, device=roomy_cuda, requires_grad=True)
    result = tx.rms_norm(x)
    (grad,) = torch.autograd.grad(result, x, x.detach().roll(1, 1))
    last = x[-3:].detach().requires_grad_()
    expected = tx.rms_norm(last)
    assert_same_bits(result[-3:], expected)
    assert_same_bits(grad[-3:], torch.autograd.grad(expected, last, last.detach().roll(1, 1))[0])


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.ones(())}, r"expected input of shape \[..., width\], got \[\]"),
        ({"input": torch.ones(2, 3).long()}, "expected input .* got torch.int64"),
        ({"weight": torch.ones(4)}, r"expected weight of shape \[3\], got \[4\]"),
        ({"weight": torch.ones(3).int()}, "expected weight .* got torch.int32"),
        ({"residual": torch.ones(4, 3)}, r"expected residual to broadcast .* got \[4, 3\]"),
        ({"eps": -1.0}, "expected a finite eps of at least 0, got -1"),
        ({"offset": math.inf}, "expected a finite offset, got inf"),
        ({"eps": math.nan}, "expected a finite eps"),
        ({"weight": None, "offset": 1.0}, "expected a weight beside offset 1, got None"),
    ],
)
def test_errors(device, name, changes, message):
    arguments = {"input": torch.ones(2, 3), "weight": torch.ones(3)} | changes
    arguments = {k: x.to(device) if torch.is_tensor(x) else x for k, x in arguments.items()}
    with pytest.raises(RuntimeError, match=f"{name}: {message}"):
        getattr(tx, name)(**arguments)


def test_a_weight_on_another_device(cuda):
    with pytest.raises(RuntimeError, match=r"rms_norm: expected weight .* got cpu"):
        tx.rms_norm(torch.ones(2, 3, device=cuda), torch.ones(3))
