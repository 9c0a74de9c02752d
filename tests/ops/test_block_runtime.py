"""What the blocks, the norms and rotary promise of autograd, autocast, bits and streams."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_ext as tx
from tests.helpers.block_calls import BIASES, Logprobs, Loss, Mlp, assert_same_bits, logits_limited
from tests.helpers.lora_calls import Lora, LoraMlp, LoraMoe
from tests.helpers.moe_calls import EXPERT_BIASES, Moe
from tests.helpers.row_calls import Norm, Rotary
from tests.helpers.support import HALVES, capture, no_synchronisation

MAKERS = {
    "gated": partial(Mlp, (2, 70, 48, 100, 48), given=("gate", *BIASES, "residual")),
    "plain": partial(Mlp, (140, 48, 128, 40), given=("up_bias",), activation="gelu"),
    "one-token": partial(Mlp, (1, 48, 75, 48), given=("gate", *BIASES, "residual")),
    "lora": partial(Lora, (2, 70, 48, 72, 5), given=("bias", "residual"), activation="gelu"),
    "lora-mlp": lambda *where: LoraMlp((2, 70, 48, 100, 48), *where, ("gate", "residual")).adapted(
        {"up": 8, "gate": 3, "down": 16}
    ),
    "mean": partial(Loss, (2, 70, 48, 203)),
    "none": partial(Loss, (140, 48, 203), reduction="none", softcap=5.0),
    "chunked-sum": partial(Loss, (140, 48, 1003), reduction="sum", label_smoothing=0.1),
    "chunked-none": partial(Loss, (140, 48, 1003), reduction="none"),
    "logprobs": partial(Logprobs, (2, 70, 64, 203), temperature=0.7, statistics=True),
    "chunked-logprobs": partial(Logprobs, (140, 64, 1003), temperature=1.5, softcap=5.0),
    "chunked-entropy": partial(Logprobs, (140, 48, 1003), bonus=0.5),
    "moe": lambda *where: Moe((2, 70, 3, 5, 48, 64), *where, EXPERT_BIASES).with_foreign_slots(),
    "moe-odd": partial(Moe, (140, 2, 5, 27, 75)),
    "moe-one-token": partial(Moe, (1, 4, 9, 48, 64)),
}
# Its experts are frozen.
OTHER_MAKERS = {"lora-moe": lambda *where: LoraMoe((2, 70, 3, 5, 48, 64), *where).adapted(4, 16)}
ROW_MAKERS = {
    "rms": partial(Norm, (2, 700, 1032)),
    "layer": partial(Norm, (140, 77), centers=True, given=("weight", "bias", "residual")),
    "rotary": partial(Rotary, (2, 70, 3, 32), (70, 1, 16)),
}
only_blocks = pytest.mark.parametrize("make", MAKERS, indirect=True)


@pytest.fixture(params=MAKERS | OTHER_MAKERS | ROW_MAKERS)
def make(request):
    with logits_limited(100_000 if request.param.startswith("chunked") else None):
        yield (MAKERS | OTHER_MAKERS | ROW_MAKERS)[request.param]


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def call(request, make, gemm_device):
    return make(request.param, gemm_device)


def test_same_bits_twice(call):
    assert_same_bits(call.outcome(), call.check())


def test_the_arguments_are_left_as_they_were(call):
    before = [x.clone() for x in (*call.tensors.values(), call.upstream)]
    call.outcome()
    assert_same_bits([*call.tensors.values(), call.upstream], before)


def test_a_retained_graph_gives_new_gradients(call):
    call.upstream = call.upstream.contiguous()
    function, leaves = call.positional()
    result, expected = function(*leaves), call.outcome()
    for factor in (1, 4, 1):
        grads = torch.autograd.grad(result, leaves, factor * call.upstream, retain_graph=True)
        assert_same_bits(list(grads), [factor * expected[name] for name in call.trained])
        for grad in grads:
            grad.zero_()


def test_gradients_do_not_alias(call):
    # Dense gradients become .grad without a copy, and the second pass adds into them.
    call.tensors = {name: x.contiguous() for name, x in call.tensors.items()}
    call.upstream = call.upstream.contiguous()
    expected = {name: 2 * grad for name, grad in call.outcome().items() if name != "result"}
    leaves, upstream = call.leaves(), call.upstream.clone()
    result = call.ours(**leaves, **call.options)
    for _ in range(2):
        result.backward(upstream, retain_graph=True)
    assert_same_bits({name: leaves[name].grad for name in call.trained}, expected)
    assert_same_bits(upstream, call.upstream)


def test_the_result_may_change_in_place(call):
    call.upstream = call.upstream.contiguous()
    outcome = call.outcome(lambda **arguments: call.ours(**arguments).div_(2))
    assert_same_bits(outcome, {name: x / 2 for name, x in call.outcome().items()})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant):
    function, leaves = call.positional()
    result = checkpoint(function, *leaves, use_reentrant=reentrant)
    result.backward(call.upstream)
    assert_same_bits([result, *(x.grad for x in leaves)], list(call.outcome().values()))


def test_saved_tensors_may_come_back_with_other_strides(call):
    def pack(x):
        return x.to("cpu", copy=True).contiguous(), x.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        outcome = call.outcome()
    call.assert_right(outcome)


@only_blocks
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(make, gemm_device, dtype):
    call = make(dtype, gemm_device)
    outcome = call.outcome(torch.autocast(gemm_device, dtype)(call.ours), torch.Tensor.float)
    call.assert_right(outcome)
    narrow = isinstance(call, Lora) or (isinstance(call, Mlp) and "residual" not in call.tensors)
    assert outcome["result"].dtype == (dtype if narrow else torch.float32)
    weight_grad = outcome["up" if isinstance(call, Mlp) else "weight"]
    assert not torch.equal(weight_grad, weight_grad.to(dtype).float()), "rounded on the way"
    with torch.autocast(gemm_device, dtype):
        assert_same_bits(call.outcome(change=torch.Tensor.float), outcome)


@pytest.mark.parametrize("make", ROW_MAKERS, indirect=True)
def test_autocast_changes_nothing_of_norms_and_rotary(call, gemm_device):
    with torch.autocast(gemm_device, torch.bfloat16):
        outcome = call.outcome()
    assert_same_bits(outcome, call.outcome())


def test_autocast_leaves_fp64_alone(make, device):
    call = make(torch.float64, device)
    call.assert_right(call.outcome(torch.autocast(device, torch.bfloat16)(call.ours)))


@pytest.mark.parametrize("gemm_device", ["cuda", "cublas"], indirect=True)
def test_no_synchronisation_and_cuda_graphs(gemm_device, call, make):
    x = call.tensors["input"]
    if isinstance(call, Moe) and tx.gemm_plan(x, x.mT, split_k=1).path == "cublas":
        pytest.skip("grouped_gemm reads its offsets on the host there")
    with no_synchronisation():
        call.outcome()
    graph, outcome = capture(call.outcome)
    # The second set has large logits, which a kernel may treat apart.
    for scale in (1, 100):
        for name, x in make(call.dtype, gemm_device).tensors.items():
            call.tensors[name].copy_(x.roll(1, 0))
        call.tensors["input"] *= scale
        graph.replay()
        assert_same_bits(outcome, call.outcome())
