"""fp16 has little range, so it matters whether a factor comes before or after a rounding."""

import pytest
import torch

from tests.helpers.block_calls import Loss, logits_limited
from tests.helpers.moe_calls import Moe

# The input, up, down, the score and the upstream gradient, each one value throughout.
EXPERTS = {
    "a small score times small hidden values": (0.007, 1, 1, 0.001, 32768),
    "a large gradient before a small score": (0.1, 1, 4, 0.01, 20000),
    "a large gradient before a score of 0": (0.1, 1, 4, 0, 20000),
    "a small gradient before a large score": (1, 1, 2**-13, 4096, 2**-13),
}


def one_value_each(values, device):
    """One path through one expert, in sizes that the fused kernels take."""
    call = Moe((1, 1, 1, 8, 64), torch.float16, device)
    x, up, down, score, upstream = values
    for tensor in (*call.tensors.values(), call.upstream):
        tensor.zero_()
    call.tensors["input"][0, 0], call.upstream[0, 0] = x, upstream
    call.tensors["up"][0, ::64, 0], call.tensors["down"][0, 0, 0] = up, down
    call.tensors["expert_weights"].fill_(score)
    return call


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 0.005), ("fp8", 0.02)])
@pytest.mark.parametrize("case", EXPERTS)
def test_experts(gemm_device, case, precision, tolerance):
    """A single value fills its block's range in FP8, which then loses nothing of it."""
    call = one_value_each(EXPERTS[case], gemm_device)
    exact = call.exact()
    call.options["precision"] = precision
    ours = call.outcome()
    del ours["result"], exact["result"]
    ours = {name: gradient.double() for name, gradient in ours.items()}
    torch.testing.assert_close(ours, exact, rtol=tolerance, atol=2**-24)


@pytest.mark.parametrize("limit", [None, 20_000], ids=["one chunk", "several"])
def test_the_loss_keeps_a_light_token_beside_a_heavy_one(gemm_device, limit):
    call = Loss((40, 64, 203), torch.float16, gemm_device, reduction="none", ignoring=False)
    x, bias = call.tensors["input"], call.tensors["bias"]
    # The heavy tokens reach only half of the columns and half of the classes.
    x.div_(8)[::2, 32:] = 0
    x[::2, 0], x[1::2, 0] = 4, 0
    call.tensors["weight"][:, 0] = 0
    call.tensors["weight"][100:, 0] = -30
    call.tensors["target"][::2] %= 100
    bias.zero_()
    call.upstream[::2], call.upstream[1::2] = 1e4, 1e-2
    with logits_limited(limit):
        ours = call.outcome()
    stock, exact = call.outcome(call.stock), call.exact()
    for name, light in [("weight", (..., slice(32, None))), ("bias", slice(100, None))]:
        wanted = exact[name][light]
        our_error, stock_error = ((x[name][light] - wanted).norm() for x in (ours, stock))
        assert our_error <= 2 * stock_error < 0.02 * wanted.norm(), name


def test_the_loss_can_go_backward_twice(device):
    call = Loss((40, 64, 203), torch.float16, device, reduction="none")
    function, leaves = call.positional()
    losses = function(*leaves)
    first = torch.autograd.grad(losses, leaves, call.upstream, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(losses, leaves, call.upstream)))
