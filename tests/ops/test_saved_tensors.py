"""What the operators keep for the backward pass, of the memory that is the caller's."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torch_ext as tx
from tests.helpers.block_calls import Loss, Mlp, assert_same_bits
from tests.helpers.moe_calls import Moe


def routed(x):
    return torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3, x[:, :2].detach().softmax(1)


def experts(x, up, down, **options):
    return tx.moe(x, *routed(x), up.mT, down.mT, **options)


def loss(x, weight):
    return tx.linear_cross_entropy(x, weight.T, routed(x)[0][:, 0])


def joined_mlp(x, joined, down, **options):
    gate, up = joined.chunk(2)
    return tx.mlp(x, up, down.T, gate=gate, **options)


def groups(x, weights):
    return tx.grouped_gemm(x, weights.mT, offsets=torch.tensor([0, 2, 2, 6], device=x.device))


def in_fp8(function):
    return lambda *tensors: function(*tensors, precision="fp8")


# Each takes an input of [6, 16], and views of weights of these shapes.
WITH_VIEWS = {
    "linear": (tx.linear, [(24, 16)]),
    "groups": (groups, [(3, 24, 16)]),
    "loss": (loss, [(16, 24)]),
    "mlp": (joined_mlp, [(256, 16), (128, 16)]),
    "moe": (experts, [(3, 16, 256), (3, 128, 16)]),
    "fp8 linear": (in_fp8(tx.linear), [(24, 16)]),
    "fp8 mlp": (in_fp8(joined_mlp), [(256, 16), (128, 16)]),
    "fp8 moe": (in_fp8(experts), [(3, 16, 256), (3, 128, 16)]),
}


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("name", WITH_VIEWS)
def test_a_weight_whose_data_is_replaced_is_freed(device, name, learns):
    """ZeRO-3 does so after a layer's forward pass, and gathers it again for the backward pass."""
    function, shapes = WITH_VIEWS[name]
    x = torch.randn(6, 16, device=device, requires_grad=True)
    weights = [torch.randn(shape, device=device).div(4).requires_grad_(learns) for shape in shapes]
    leaves = [leaf for leaf in (x, *weights) if leaf.requires_grad]
    expected = torch.autograd.grad(function(x, *weights).sum(), leaves)

    result = function(x, *weights)
    for weight in weights:
        memory = StorageWeakRef(weight.untyped_storage())
        # Elsewhere in a larger buffer.
        weight.data = torch.cat([weight.data, weight.data])[len(weight) :]
        assert memory.expired()
    assert_same_bits(torch.autograd.grad(result.sum(), leaves), expected)


def test_a_second_derivative_reaches_a_view_of_a_weight(device):
    x, weight = (torch.randn(4, 4, device=device).requires_grad_() for _ in range(2))

    def penalty_gradient(product):
        view = weight.T
        (slope,) = torch.autograd.grad(product(x, view).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [view, weight])

    torch.testing.assert_close(penalty_gradient(tx.gemm), penalty_gradient(torch.mm))


def test_a_weight_changed_in_place_is_still_noticed(device):
    x, weight = torch.randn(4, 4, device=device).requires_grad_(), torch.ones(4, 4, device=device)
    result = tx.linear(x, weight)
    weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_checkpoint_whose_inputs_are_offloaded_takes_a_view(device):
    x, weight = (torch.randn(size, device=device).requires_grad_() for size in [(3, 4), (5, 4)])
    with torch.autograd.graph.save_on_cpu():
        result = checkpoint(tx.gemm, x, weight.T, use_reentrant=False)
    torch.testing.assert_close(
        torch.autograd.grad(result.sum(), [x, weight]),
        torch.autograd.grad((x @ weight.T).sum(), [x, weight]),
    )


# A call, its tensors that learn, and those that PyTorch then does not keep.
FROZEN = {
    "mlp": (
        lambda device: Mlp(
            (7, 16, 24, 16), torch.float64, device, ("gate", "up_bias", "gate_bias")
        ),
        ["input", "down", "up_bias"],
        ["input", "up_bias", "gate_bias"],
    ),
    "moe": (
        lambda device: Moe((7, 2, 3, 16, 8), torch.float64, device, ("up_bias",)),
        ["input", "down", "up_bias", "expert_weights"],
        ["input", "up_bias"],
    ),
    "loss": (
        lambda device: Loss((7, 16, 24), torch.float64, device),
        ["input", "bias"],
        ["input", "bias"],
    ),
}


def after_changes(call, function, changed, order):
    """Gradients of the given order, where tensors change in place after the forward pass."""
    leaves = call.leaves()
    wanted = [leaves[name] for name in call.trained]
    given = {name: x.clone() for name, x in leaves.items()}
    total = function(**given, **call.options).sin().sum()
    for name in changed:
        given[name] += 1
    for _ in range(order - 1):
        slopes = torch.autograd.grad(total, wanted, create_graph=True)
        total = sum(slope.square().sum() for slope in slopes)
    return torch.autograd.grad(total, wanted)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", FROZEN)
def test_the_input_of_a_frozen_weight_may_change_in_place(device, name, order):
    make, trained, changed = FROZEN[name]
    call = make(device)
    call.trained = trained
    ours, stock = (after_changes(call, f, changed, order) for f in (call.ours, call.stock))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ["mlp", "moe"])
def test_the_same_in_fp8(device, name, order):
    call = (Mlp if name == "mlp" else Moe)(
        (7, 16, 24, 16) if name == "mlp" else (7, 2, 3, 16, 8), torch.float32, device
    )
    call.trained, call.options["precision"] = ["input", "down"], "fp8"
    assert_same_bits(*(after_changes(call, call.ours, x, order) for x in (["input"], [])))


def test_a_frozen_mlp_lets_its_input_go(device):
    call = Mlp((7, 16, 24, 16), torch.bfloat16, device)
    call.trained = ["input"]
    leaves = call.leaves()
    x = leaves.pop("input").clone()
    memory, result = StorageWeakRef(x.untyped_storage()), tx.mlp(x, **leaves)
    del x
    assert memory.expired()
    assert result.requires_grad


def test_a_node_that_is_called_directly(device):
    """As under compiled autograd, it cannot find its own edges."""
    x, weight = (torch.randn(4, 4, device=device).requires_grad_() for _ in range(2))
    slope, _ = tx.linear(x, weight).grad_fn(torch.ones_like(x))
    (second,) = torch.autograd.grad(slope.sum(), weight)
    assert (second == 4).all()
    node = tx.mlp(x, weight.detach(), weight).grad_fn
    with pytest.raises(RuntimeError, match="expected autograd's own engine"):
        node(torch.ones_like(x))
    with torch.no_grad():
        assert node(torch.ones_like(x))[0].shape == x.shape
