"""Bad arguments of the blocks, and targets outside the vocabulary."""

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import BIASES, REDUCTIONS, Loss, Mlp
from tests.helpers.moe_calls import EXPERT_BIASES, Moe
from tests.helpers.support import INF, NAN, run_python

BAD_GATING = [("limit", 0.0), ("limit", -1.0), ("limit", NAN), ("up_offset", INF)]


def assert_refused(call, name, change):
    """The message names the operator and the argument."""
    arguments = call.tensors | call.options
    arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(RuntimeError, match=rf"{call.ours.__name__}: expected .*\b{name}\b"):
        call.ours(**arguments)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("input", lambda x: x[0, 0]),
        ("input", lambda x: x[:, 1:]),
        ("input", torch.Tensor.long),
        ("up", lambda x: x[0]),
        ("up", torch.Tensor.half),
        ("gate", lambda x: x[1:]),
        ("gate", lambda x: x[:, 1:]),
        ("gate", torch.Tensor.half),
        ("gate", None),
        ("down", lambda x: x.T),
        ("down", lambda x: x[None]),
        ("down", torch.Tensor.half),
        *((name, lambda x: x[1:]) for name in (*BIASES, "residual")),
        *((name, torch.Tensor.half) for name in (*BIASES, "residual")),
        ("activation", "tanh"),
        *BAD_GATING,
    ],
)
def test_bad_argument_of_mlp(device, name, change):
    call = Mlp((5, 8, 16, 4), torch.bfloat16, device, ("gate", *BIASES, "residual"))
    assert_refused(call, name, change)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("input", lambda x: x[0, 0, 0]),
        ("input", lambda x: x[..., 1:]),
        ("input", torch.Tensor.long),
        ("weight", lambda x: x[0]),
        ("weight", lambda x: x.T),
        ("weight", torch.Tensor.half),
        ("target", lambda x: x.T),
        ("target", lambda x: x[:, 1:]),
        ("target", torch.Tensor.float),
        ("bias", lambda x: x[1:]),
        ("bias", torch.Tensor.half),
        ("reduction", "batchmean"),
        *(("label_smoothing", value) for value in (-0.1, 1.1, NAN)),
        *(("softcap", value) for value in (0.0, -1.0, NAN, INF)),
    ],
)
def test_bad_argument_of_the_loss(device, name, change):
    assert_refused(Loss((2, 5, 8, 16), torch.bfloat16, device), name, change)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("input", lambda x: x[0, 0]),
        ("input", lambda x: x[:, 1:]),
        ("input", torch.Tensor.long),
        ("expert_ids", lambda x: x[1:]),
        ("expert_ids", lambda x: x[:, 0]),
        ("expert_ids", torch.Tensor.float),
        ("expert_ids", torch.Tensor.short),
        ("expert_weights", lambda x: x[:, 1:]),
        ("expert_weights", torch.Tensor.long),
        ("expert_weights", torch.Tensor.double),
        ("up", lambda x: x[0]),
        ("up", lambda x: x[:, 1:]),
        ("up", torch.Tensor.half),
        ("down", lambda x: x.mT),
        ("down", lambda x: x[1:]),
        ("down", lambda x: x[:, 1:]),
        ("down", torch.Tensor.half),
        *((name, lambda x: x[0]) for name in EXPERT_BIASES),
        *((name, lambda x: x[:, 1:]) for name in EXPERT_BIASES),
        *((name, torch.Tensor.half) for name in EXPERT_BIASES),
        ("activation", "tanh"),
        *BAD_GATING,
    ],
)
def test_bad_argument_of_moe(device, name, change):
    assert_refused(Moe((5, 2, 3, 8, 16), torch.bfloat16, device, EXPERT_BIASES), name, change)


@pytest.mark.parametrize("name", ["limit", "up_offset"])
def test_the_options_of_a_gate_need_one(name):
    assert_refused(Mlp((5, 8, 16, 4), torch.bfloat16, "cpu", ()), name, 1.0)


def test_moe_refuses_more_experts_or_slots_than_it_can_number():
    def call(k, experts):
        ids, up = torch.zeros(1, 1, dtype=torch.int32).expand(1, k), torch.ones(experts, 0, 0)
        return tx.moe(torch.ones(1, 0), ids, torch.ones(()).expand(1, k), up, up)

    with pytest.raises(RuntimeError, match=f"moe: expected up of at most {2**24} experts"):
        call(1, 2**24 + 1)
    with pytest.raises(RuntimeError, match="moe: expected expert_ids of fewer than"):
        call(2**31, 1)


def test_a_tensor_on_another_device(device):
    mlp = Mlp((5, 8, 16, 4), torch.bfloat16, device, ("gate", *BIASES, "residual"))
    moe = Moe((5, 2, 3, 8, 16), torch.bfloat16, device, EXPERT_BIASES)
    for call in (mlp, moe, Loss((5, 8, 16), torch.bfloat16, device)):
        for name in call.tensors.keys() - {"input"}:
            assert_refused(call, name, lambda x: x.to("meta" if device == "cpu" else "cpu"))


@pytest.mark.parametrize("target", [16, -2, 2**32 + 1])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_target_outside_the_vocabulary(target, reduction):
    call = Loss((5, 8, 16), torch.bfloat16, "cpu", reduction=reduction)
    call.tensors["target"][4] = target
    for tensors in (call.tensors, call.leaves()):
        with pytest.raises(RuntimeError, match=f"linear_cross_entropy: expected .*{target}"):
            tx.linear_cross_entropy(**tensors, **call.options)


@pytest.mark.parametrize(("dtype", "target"), [("bfloat16", 4096), ("float32", -2)])
def test_the_kernel_asserts_on_a_target_outside_the_vocabulary(cuda, dtype, target):
    # A failed assertion ends the CUDA context, hence a process of its own.
    process = run_python(f"""
        import torch, torch_ext as tx
        x, target = torch.ones(4096, 512, dtype=torch.{dtype}).cuda(), torch.arange(4096).cuda()
        target[4001] = {target}
        tx.linear_cross_entropy(x, x, target)
        torch.cuda.synchronize()
    """)
    assert "device-side assert" in process.stderr
    assert "torch_ext: " in process.stderr
    assert "target" in process.stderr.partition("torch_ext: ")[2].splitlines()[0]
