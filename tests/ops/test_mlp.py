"""mlp and its gradients against fp64."""

import itertools
from functools import partial

import pytest
import torch
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.block_calls import BIASES, Mlp, assert_same_bits
from tests.helpers.support import ACTIVATIONS, FLOATS, HALVES, INF, NAN, guarded

GATED = ("gate", *BIASES, "residual")
PLAIN = ("up_bias", "down_bias", "residual")
both_kinds = pytest.mark.parametrize("given", [GATED, PLAIN], ids=["gated", "plain"])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("given", [(), ("gate",), PLAIN, GATED], ids="+".join)
def test_every_type_and_activation(gemm_device, dtype, activation, given):
    Mlp((2, 35, 40, 100, 56), dtype, gemm_device, given, activation).check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "options", [{}, {"up_offset": 1.0}, {"limit": None, "up_offset": -0.5}], ids=str
)
@pytest.mark.parametrize("inner", [75, 128])
def test_a_clamped_gate(gemm_device, dtype, options, inner):
    Mlp((70, 40, inner, 56), dtype, gemm_device, GATED).clamped(**options).check()


def test_a_limit_keeps_nan_and_tames_inf(gemm_device):
    call = Mlp((70, 40, 64, 56), torch.float16, gemm_device, GATED).clamped()
    call.tensors["up_bias"][:2] = call.tensors["gate_bias"][1:3] = 100
    expected = call.check()
    call.tensors["up_bias"][:2] = call.tensors["gate_bias"][1:3] = INF
    assert_same_bits(call.outcome(), expected)
    for name in ("up_bias", "gate_bias"):
        spoilt = call.tensors | {
            name: call.tensors[name].index_fill(0, torch.tensor(5, device=gemm_device), NAN)
        }
        assert tx.mlp(**spoilt, **call.options).isnan().all()


@pytest.mark.parametrize("addend", GATED[1:])
@pytest.mark.parametrize("addend_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_addend_alone(gemm_device, addend, addend_dtype):
    given = ("gate", addend)
    Mlp((70, 40, 136, 56), torch.bfloat16, gemm_device, given, "gelu", addend_dtype).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "size",
    [
        (64, 128, 64),
        (1, 1, 1, 1),
        (1, 72, 75, 72),
        (3, 1, 5, 33, 75, 17),
        (129, 64, 64, 64),
        (300, 136, 384, 136),
        (531, 200, 328, 264),
    ],
    ids=str,
)
@both_kinds
def test_sizes(gemm_device, dtype, size, given):
    Mlp(size, dtype, gemm_device, given).check()


@pytest.mark.parametrize(("transposed", "aligned"), [(True, True), (False, False), (True, False)])
@pytest.mark.parametrize("inner", [75, 128])
@both_kinds
def test_layouts(gemm_device, transposed, aligned, inner, given):
    size = (2, 67, 48, inner, 40)
    Mlp(size, torch.float16, gemm_device, given, transposed=transposed, aligned=aligned).check()


@pytest.mark.parametrize("name", ["input", "up", "down", *GATED])
@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.contiguous(),
        lambda x: guarded(x.shape, x.dtype, x.device, transposed=True).copy_(x),
        lambda x: guarded((*x.shape, 2), x.dtype, x.device)[..., 0].copy_(x),
        lambda x: x[:1].expand_as(x),
    ],
    ids=["dense", "transposed", "stepped", "expanded"],
)
def test_one_tensor_with_strides_of_its_own(gemm_device, name, restride):
    call = Mlp((70, 48, 128, 40), torch.bfloat16, gemm_device, GATED)
    call.tensors[name] = restride(call.tensors[name])
    call.check()


@pytest.mark.parametrize("shape", [(), (24,), (5, 1), (3, 1, 24)], ids=str)
def test_the_residual_and_the_upstream_gradient_broadcast(gemm_device, shape):
    call = Mlp((3, 5, 16, 40, 24), torch.bfloat16, gemm_device, GATED)
    call.tensors["residual"] = guarded(shape, torch.bfloat16, gemm_device)
    call.upstream = guarded(shape, torch.bfloat16, gemm_device).expand(3, 5, 24)
    call.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("empty", range(5))
@both_kinds
def test_empty_tensors(gemm_device, dtype, empty, given):
    size = [0 if i == empty else side for i, side in enumerate((2, 5, 16, 24, 8))]
    Mlp(size, dtype, gemm_device, given).check()


@both_kinds
def test_every_subset_of_frozen_arguments(gemm_device, given):
    call = Mlp((9, 16, 72, 24), torch.bfloat16, gemm_device, given)
    names = call.trained
    for wanted in itertools.product([False, True], repeat=len(names)):
        call.trained = list(itertools.compress(names, wanted))
        call.check()


def test_a_frozen_argument_costs_no_product(gemm_device):
    call, product = Mlp((32, 64, 128, 64), torch.bfloat16, gemm_device), 2 * 32 * 64 * 128
    assert call.flops() == 9 * product
    for name in ("up", "gate", "down"):
        assert call.flops(frozen=[name]) == 8 * product
    assert call.flops(frozen=["input"]) == 7 * product
    assert call.flops(frozen=["input", "up", "gate"]) == 4 * product


@pytest.mark.parametrize("inner", [75, 128])
def test_weights_and_tensors_that_are_shared(gemm_device, inner):
    call = Mlp((70, 48, inner, 48), torch.bfloat16, gemm_device, GATED)
    tensors = call.tensors
    tensors["gate"], tensors["up"] = torch.cat([tensors["gate"], tensors["up"]]).chunk(2)
    call.check()
    tensors |= {"gate": tensors["up"], "gate_bias": tensors["up_bias"]}
    tensors["residual"] = tensors["input"]
    call.check()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("given", [(), ("gate",)], ids=["plain", "gated"])
def test_as_accurate_as_pytorch(gemm_device, dtype, activation, given):
    call = Mlp((100, 72, 136, 72), dtype, gemm_device, given, activation)
    ours, stock = call.outcome(), call.outcome(call.stock)
    for name, exact in call.exact().items():
        # Where both round alike, the two errors differ by sampling alone.
        assert (ours[name] - exact).norm() <= 1.1 * (stock[name] - exact).norm(), name


@pytest.mark.parametrize("name", ["input", "up", "down", "up_bias"])
@both_kinds
def test_nan_reaches_what_it_does_in_pytorch(gemm_device, name, given):
    call = Mlp((70, 48, 75, 40), torch.bfloat16, gemm_device, given)
    tensor = call.tensors[name]
    tensor[(-1,) * tensor.dim()] = NAN
    # On some CPUs, oneDNN's bf16 product lets a NaN into the row before.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert call.check()["result"].isnan().any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@both_kinds
def test_saturated_activations(gemm_device, activation, given):
    call = Mlp((20, 16, 72, 16), torch.float16, gemm_device, given, activation)
    bias = call.tensors.get("gate_bias", call.tensors["up_bias"])
    bias[::3], bias[1::3] = -60000, 10 if activation == "relu2" else 100
    assert all(x.isfinite().all() for x in call.check().values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@both_kinds
def test_it_saves_the_pre_activations_and_its_arguments_alone(gemm_device, dtype, given):
    call = Mlp((2, 16, 64, 128, 64), dtype, gemm_device, given)
    leaves, saved = call.leaves(torch.Tensor.contiguous), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tx.mlp(**leaves)

    def storages(tensors):
        return {(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors}

    own = storages(saved) - storages(leaves.values())
    assert sum(size for _, size in own) == (1 + ("gate" in given)) * 32 * 128 * dtype.itemsize


@both_kinds
def test_inference_gives_the_bits_of_training(gemm_device, given):
    call = Mlp((70, 48, 100, 40), torch.bfloat16, gemm_device, given)
    with torch.inference_mode():
        result = tx.mlp(**call.tensors)
    assert_same_bits(result, call.outcome()["result"])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_pre_activation_below_the_range_of_fp16_gives_0(gemm_device, activation, gated):
    x, low, one = (
        torch.full((1, 1), value, dtype=torch.float16, device=gemm_device, requires_grad=True)
        for value in (300, -300, 1)
    )
    up, gate = (one, low) if gated else (low, None)
    result = tx.mlp(x, up, one, gate=gate, activation=activation)
    for value in (result, *torch.autograd.grad(result, (x, low, one))):
        assert value == 0


def test_a_selective_checkpoint_keeps_it(device):
    call = Mlp((32, 64, 128, 64), torch.bfloat16, device)
    policy = partial(checkpoint.create_selective_checkpoint_contexts, list(tx.MATMUL_OPS))
    leaves = call.leaves()
    result = checkpoint.checkpoint(tx.mlp, **leaves, use_reentrant=False, context_fn=policy)
    with FlopCounterMode(display=False) as counter:
        result.backward(call.upstream)
    assert counter.get_total_flops() == 6 * 2 * 32 * 64 * 128
