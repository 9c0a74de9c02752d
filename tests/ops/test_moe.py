"""moe and its gradients against fp64."""

import itertools

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits, dirty_memory
from tests.helpers.moe_calls import EXPERT_BIASES, Moe
from tests.helpers.support import ACTIVATIONS, FLOATS, HALVES, NAN, assert_rounded, guarded
from torch_ext._ops.plan import Plan

# (hidden, inner). The fused kernels take 16-bit rows of whole vectors, and inner in steps of 64.
FUSED, ODD = (40, 64), (19, 75)
both_widths = pytest.mark.parametrize("widths", [FUSED, ODD], ids=["fused", "odd"])
# Around each size of a tile, with empty groups at both ends.
GROUPS = [0, 1, 3, 129, 0, 0, 64, 128, 63, 531, 256, 65, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("given", [(), EXPERT_BIASES], ids=["plain", "biased"])
def test_every_type_and_activation(gemm_device, dtype, activation, given):
    Moe((2, 35, 3, 5, *FUSED), dtype, gemm_device, given, activation).check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"up_offset": 1.0, "interleaved": True}, {"limit": None, "interleaved": True}],
    ids=["deepseek", "gpt-oss", "interleaved"],
)
@both_widths
def test_clamped_and_interleaved_gates(gemm_device, dtype, options, widths):
    call = Moe((70, 3, 5, *widths), dtype, gemm_device, EXPERT_BIASES, "quick_gelu")
    call.with_foreign_slots().clamped(**options).check()


@pytest.mark.parametrize("bias", EXPERT_BIASES)
@pytest.mark.parametrize("addend_dtype", [torch.bfloat16, torch.float32], ids=str)
@both_widths
def test_each_bias_alone(gemm_device, bias, addend_dtype, widths):
    call = Moe((70, 2, 5, *widths), torch.bfloat16, gemm_device, [bias], "gelu", addend_dtype)
    outcome = call.with_foreign_slots().check()
    assert outcome[bias].dtype == outcome["expert_weights"].dtype == addend_dtype


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize(
    "widths", [(8, 64), (136, 192), (264, 320), (75, 64), (64, 75), (1, 1)], ids=str
)
def test_groups_of_any_size(device, dtype, widths):
    outcome = Moe.of_groups(GROUPS, 3, *widths, dtype, device, EXPERT_BIASES).check()
    empty = [expert for expert, length in enumerate(GROUPS) if length == 0]
    for name in ("up", "down", *EXPERT_BIASES):
        assert not outcome[name][empty].any(), name


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_groups_without_biases(gemm_device, dtype, transposed):
    """Off Hopper these are PyTorch's grouped products."""
    call = Moe.of_groups(GROUPS, 3, 136, 192, dtype, gemm_device, transposed=transposed)
    outcome = call.with_foreign_slots().check()
    assert not outcome["up"][0].any() and not outcome["down"][-1].any()


@pytest.mark.parametrize("tokens", [(), (1,), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("k", [1, 8])
@both_widths
def test_a_few_tokens(gemm_device, tokens, k, widths):
    Moe((*tokens, k, 16, *widths), torch.bfloat16, gemm_device, EXPERT_BIASES).check()


@pytest.mark.parametrize("lengths", [(0, 65536, 0), (70000, 1072, 60000)], ids=str)
def test_65536_tokens(device, lengths):
    Moe.of_groups(lengths, sum(lengths) // 65536, 8, 64, torch.bfloat16, device).check()


@pytest.mark.parametrize("expert", [0, 2, 4])
@both_widths
def test_one_expert_gets_every_slot_of_every_token(device, expert, widths):
    call = Moe((150, 2, 5, *widths), torch.float16, device, EXPERT_BIASES)
    call.tensors["expert_ids"].fill_(expert)
    call.check()


@pytest.mark.parametrize(("tokens", "experts"), [(2, 300), (300, 384), (100, 1100)])
def test_hundreds_of_experts(device, tokens, experts):
    call = Moe((tokens, 8, experts, 8, 64), torch.bfloat16, device, EXPERT_BIASES)
    call.tensors["expert_ids"][0, :3] = torch.arange(experts - 3, experts)
    call.with_foreign_slots().check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "k", "experts"), [(1, 8, 128), (700, 3, 5), (9000, 8, 300)])
def test_the_routing_is_a_stable_sort(device, dtype, tokens, k, experts):
    call = Moe((tokens, k, experts, 8, 1), torch.bfloat16, device).with_foreign_slots()
    ids = call.tensors["expert_ids"] = call.tensors["expert_ids"].to(dtype)
    with dirty_memory():
        outputs = torch.ops.torch_ext._moe_forward(*call.tensors.values(), "silu", None, None)
    keys, slots = ids.long().masked_fill(ids < 0, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts + 1, device=device))
    expected = [x.int() for x in (offsets, slots, slots // k, slots.argsort())]
    assert_same_bits(list(outputs[2:]), expected)


@pytest.mark.parametrize(
    ("dtype", "foreign"),
    [
        (torch.int32, [-1, 5, 2**31 - 1, -(2**31)]),
        (torch.int64, [-1, 5, 2**32 + 1, 1 - 2**32, 2**63 - 1, -(2**63)]),
    ],
    ids=["int32", "int64"],
)
@both_widths
def test_a_slot_of_another_rank_adds_nothing(gemm_device, dtype, foreign, widths):
    call = Moe((200, 3, 5, *widths), torch.bfloat16, gemm_device, EXPERT_BIASES)
    ids = call.tensors["expert_ids"] = call.tensors["expert_ids"].to(dtype)
    for i, value in enumerate(foreign):
        ids[i::9, i % 3] = value
    ids[::50] = -1
    is_foreign = (ids < 0) | (ids >= 5)
    expected = call.check()
    assert not expected["expert_weights"][is_foreign].any()
    assert not expected["result"][::50].any()
    assert not expected["input"][::50].any()
    call.tensors["expert_weights"][is_foreign] = NAN
    call.tensors["input"][::50] = call.upstream[::50] = NAN
    with dirty_memory():
        assert_same_bits(call.outcome(), expected)


@both_widths
def test_every_slot_is_another_ranks(device, widths):
    call = Moe((70, 2, 5, *widths), torch.bfloat16, device, EXPERT_BIASES)
    call.tensors["expert_ids"].fill_(5)
    assert not any(x.any() for x in call.check().values())


@pytest.mark.parametrize("name", ["up", "down", *EXPERT_BIASES])
@both_widths
def test_nan_stays_with_its_expert(device, name, widths):
    call = Moe.of_groups([70, 3, 0, 130], 1, *widths, torch.float16, device, EXPERT_BIASES)
    expected = call.outcome()
    call.tensors[name][1:3] = NAN
    outcome, others = call.outcome(), call.tensors["expert_ids"][:, 0] != 1
    assert outcome["result"][~others].isnan().all()
    for key, x in outcome.items():
        kept = others if len(x) == len(others) else [0, 2, 3]
        assert_same_bits(x[kept], expected[key][kept])


def test_fp32_weights_are_not_rounded(device):
    call = Moe((70, 2, 1, *FUSED), torch.bfloat16, device, addend_dtype=torch.float32)
    weights = call.tensors["expert_weights"]
    weights[:, 0], weights[:, 1] = 1, 0
    output = tx.moe(**call.tensors).double()
    weights[:, 0], weights[:, 1] = 1 + 2**-10, -1
    assert_rounded(tx.moe(**call.tensors), output * 2**-10, 2 * output.abs(), torch.float32)


@pytest.mark.parametrize(("transposed", "aligned"), [(True, True), (False, False), (True, False)])
@both_widths
def test_layouts(gemm_device, transposed, aligned, widths):
    size, layout = (2, 67, 2, 3, *widths), {"transposed": transposed, "aligned": aligned}
    outcome = Moe(size, torch.float16, gemm_device, EXPERT_BIASES, **layout).check()
    # So that it becomes .grad without a copy.
    for name in ("up", "down"):
        assert (outcome[name].mT if transposed else outcome[name]).is_contiguous()


@pytest.mark.parametrize(
    "name", ["input", "expert_ids", "expert_weights", "up", "down", *EXPERT_BIASES, "upstream"]
)
@pytest.mark.parametrize(
    "restride",
    [
        lambda x: x.contiguous(),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.stack([x, -1 - x], -1)[..., 0],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["dense", "transposed", "stepped", "expanded"],
)
def test_one_tensor_with_strides_of_its_own(device, name, restride):
    call = Moe((70, 2, 3, *FUSED), torch.bfloat16, device, EXPERT_BIASES)
    if name == "upstream":
        call.upstream = restride(call.upstream)
    else:
        call.tensors[name] = restride(call.tensors[name])
    call.check()


def test_the_gradient_of_a_sum(device):
    call = Moe((2, 35, 2, 3, *FUSED), torch.bfloat16, device, EXPERT_BIASES)
    call.upstream = guarded((), torch.bfloat16, device).expand_as(call.upstream)
    call.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("empty", range(6))
def test_empty_tensors(gemm_device, dtype, empty):
    size = [0 if i == empty else side for i, side in enumerate((2, 5, 2, 3, 16, 64))]
    Moe(size, dtype, gemm_device, EXPERT_BIASES).check()


def test_every_subset_of_frozen_arguments(device):
    call = Moe((9, 2, 3, *FUSED), torch.bfloat16, device, EXPERT_BIASES).with_foreign_slots()
    names = call.trained
    for wanted in itertools.product([False, True], repeat=len(names)):
        call.trained = list(itertools.compress(names, wanted))
        call.check()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saturated_activations(device, activation):
    call = Moe((20, 2, 3, 16, 64), torch.float16, device, EXPERT_BIASES, activation)
    gate_bias = call.tensors["up_bias"][:, :64]
    gate_bias[:, ::3], gate_bias[:, 1::3] = -60000, 10 if activation == "relu2" else 100
    assert all(x.isfinite().all() for x in call.check().values())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@both_widths
def test_as_accurate_as_pytorch(device, dtype, widths):
    call = Moe((300, 2, 4, *widths), dtype, device)
    ours, stock = call.outcome(), call.outcome(call.stock)
    for name, exact in call.exact().items():
        # Where both round alike, the two errors differ by sampling alone.
        assert (ours[name] - exact).norm() <= 1.1 * (stock[name] - exact).norm(), name


@both_widths
def test_inference_gives_the_bits_of_training(device, widths):
    call = Moe((70, 2, 5, *widths), torch.bfloat16, device, EXPERT_BIASES).with_foreign_slots()
    with torch.inference_mode(), dirty_memory():
        result = tx.moe(**call.tensors)
    assert_same_bits(result, call.outcome()["result"])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_more_tiles_than_sms(cuda, dtype):
    """In each product, and with more k blocks than there are stages."""
    call = Moe((4300, 4, 40, 584, 320), dtype, cuda, EXPERT_BIASES).with_foreign_slots()
    assert_same_bits(call.outcome(), call.check())


@pytest.mark.parametrize("consumer", [(64, 256), (64, 128), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_plan(hopper, consumer, dtype):
    calls = [
        Moe.of_groups(GROUPS, 3, 136, 192, dtype, hopper),
        Moe.of_groups(GROUPS * 12, 4, 584, 320, dtype, hopper, EXPERT_BIASES, "gelu"),
    ]
    calls[1].with_foreign_slots()
    for call, pingpong, cluster in itertools.product(
        calls, [False, True], [(1, 1), (1, 2), (2, 1)]
    ):
        call.check_under(Plan(*consumer, pingpong, *cluster))
