"""PyTorch's tools on our operators: autocast, torch.func, FLOP counts and checkpointing."""

import re
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.support import NAN, leaves, run_python


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def test_autocast_casts_a_weight_once(device):
    layer, x = tx.nn.Linear(8, 8, device=device), torch.ones(4, 8, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16), Calls() as calls:
        assert layer(layer(x)).dtype == torch.bfloat16
    assert calls.ops.count(torch.ops.aten._to_copy.default) == 1


def test_second_derivative_under_autocast(device):
    x, weight = inputs = leaves([(5, 8), (4, 8)], device, torch.float32)
    results = []
    for linear in (tx.linear, torch.nn.functional.linear):
        with torch.autocast(device, torch.float16):
            y = linear(x, weight).float()
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        results.append(torch.cat(torch.autograd.grad(slope.sum(), inputs)))
    assert (results[0] - results[1]).norm() < 2e-3 * results[1].norm()


def test_grad_scaler_skips_an_overflow_and_then_steps(device):
    layer, x = tx.nn.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1), layer.weight.detach().clone()
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16)
    for change in (0, 4):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = layer(x).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(layer.weight, before - change)


def test_inference_mode(device):
    layer, x = tx.nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device)
    with torch.inference_mode():
        y = tx.gemm(layer(x), layer.weight, activation="gelu")
        with torch.autocast(device, torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
    assert torch.equal(y, tx.gemm(layer(x), layer.weight, activation="gelu"))


def functions(device):
    """Each takes an x of shape [6, 3]."""
    weight = torch.randn(3, 3, dtype=torch.float64, device=device)
    segments = {"offsets": torch.tensor([0, 2, 2, 5], device=device)}
    index = torch.tensor([4, 0, 4, 4, 1, 2], device=device)
    return {
        "gemm": lambda x: tx.gemm(x, x[:3], x, alpha=x[0, 0], beta=x[1, 1], activation="gelu"),
        "linear": lambda x: tx.linear(x, weight, x[0], residual=x, beta=2, activation="silu"),
        "batches": lambda x: tx.linear(x.view(2, 3, 3), x[:3], x[0], activation="relu"),
        "split_k": lambda x: tx.gemm(x, x[:3], bias=x[0], split_k=2),
        "splitk": lambda x: tx.splitk_reduce(x, x[0], alpha=x[1, 0], beta=3),
        "whole": lambda x: tx.reduce(x, "logsumexp"),
        "softmax": lambda x: tx.segment_softmax(x, **segments),
        "gathered": lambda x: tx.segment_reduce(x, index=index, weights=x[:, 0], **segments),
        "expand": lambda x: tx.segment_expand(x, size=7, dim=-1, **segments),
        **{
            op: partial(tx.segment_reduce, op=op, empty_value=1, **segments)
            for op in ("sum", "mean", "max", "prod", "logsumexp")
        },
    }


@pytest.mark.parametrize("name", functions("cpu"))
def test_torch_func_agrees_with_autograd(device, name):
    function = functions(device)[name]
    batch = torch.randn(2, 6, 3, dtype=torch.float64, device=device)

    def loss(x):
        return function(x).square().sum()

    def each(f):
        return torch.stack([f(x) for x in batch])

    plain = torch.autograd.functional
    torch.testing.assert_close(func.vmap(function)(batch), each(function))
    torch.testing.assert_close(
        func.vmap(func.grad(loss))(batch), each(partial(plain.jacobian, loss))
    )
    torch.testing.assert_close(func.jacfwd(function)(batch[0]), plain.jacobian(function, batch[0]))
    torch.testing.assert_close(func.hessian(loss)(batch[0]), plain.hessian(loss, batch[0]))


@pytest.mark.parametrize("name", functions("cpu"))
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr", "ignore:Node _tensor_constant")
def test_tangents_and_batched_gradients_outside_torch_func(device, name):
    function = functions(device)[name]
    x, tangent = leaves([(6, 3)] * 2, device)
    jacobian = torch.autograd.functional.jacobian(function, x)
    expected = function(x), (jacobian * tangent).sum((-2, -1))
    with forward_ad.dual_level():
        pair = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent)))
        torch.testing.assert_close(tuple(pair), expected)
    result, linear_map = func.linearize(function, x.detach())
    torch.testing.assert_close((result, linear_map(tangent.detach())), expected)
    vectorized = torch.autograd.functional.jacobian(function, x, vectorize=True)
    torch.testing.assert_close(vectorized, jacobian)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tx.gemm(x[0], x),
        lambda x: tx.gemm(x, x, x[None]),
        lambda x: tx.gemm(x, x, bias=x),
        lambda x: tx.gemm(x, x, x.double()),
        lambda x: tx.gemm(x, x, out_dtype=torch.half),
        lambda x: tx.gemm(x, x, split_k=0),
        lambda x: tx.gemm(x, x, activation="tanh"),
        lambda x: tx.gemm(x.int(), x.int()),
        lambda x: tx.linear(x, x, residual=x[None]),
        lambda x: tx.splitk_reduce(x, x),
        lambda x: tx.splitk_reduce(x.int()),
        lambda x: tx.reduce(x, "median"),
        lambda x: tx.segment_reduce(x, lengths=torch.tensor([3]), weights=x[0, :2]),
        lambda x: tx.segment_reduce(x, lengths=torch.tensor([3]), index=x[0]),
        lambda x: torch.ops.torch_ext._segment_softmax(x, x[0].long(), -3),
    ],
)
def test_a_transform_raises_eagers_error(call):
    x = torch.ones(3, 3)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        call(x)
    with pytest.raises(eager.type, match=re.escape(str(eager.value).splitlines()[0])):
        func.vmap(call)(torch.stack([x, x]))


def test_a_transform_under_autocast(device):
    layer, x = tx.nn.Linear(8, 8, device=device), torch.randn(4, 8, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(func.vmap(layer)(x), layer(x), rtol=2**-7, atol=2**-7)


def test_vmap_over_offsets_and_a_term_left_out(device):
    x, offsets = (
        torch.arange(4.0, device=device),
        torch.tensor([[0, 1, 4], [0, 3, 4]], device=device),
    )
    sums = func.vmap(lambda row: tx.segment_reduce(x, offsets=row))(offsets)
    assert sums.tolist() == [[0, 6], [3, 3]]
    a, c = torch.ones(2, 2, device=device), torch.full((2, 2), NAN, device=device)
    assert (func.vmap(lambda beta: tx.gemm(a, a, c, beta=beta))(x * 0) == 2).all()


def test_flops_match_stock(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)).to(device)
    counts = []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(3, 5, 8, device=device)).sum().backward()
        counts.append(counter.get_total_flops())
        tx.nn.convert(model)
    assert counts == [2 * 15 * (2 * 8 * 16 + 3 * 16 * 4)] * 2


def block(x, weight):
    return tx.linear(tx.linear(x, weight, activation="gelu"), weight).sin()


@pytest.mark.parametrize("kind", ["reentrant", "whole", "selective"])
def test_checkpointing(device, kind):
    inputs = leaves([(5, 8), (8, 8)], device)
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = partial(
            checkpoint.create_selective_checkpoint_contexts, list(tx.MATMUL_OPS)
        )
    loss = checkpoint.checkpoint(block, *inputs, **options).sum()
    with Calls() as calls:
        loss.backward()
    assert sum(op in tx.MATMUL_OPS for op in calls.ops) == (4 if kind == "selective" else 6)
    torch.testing.assert_close([x.grad for x in inputs], expected, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_ends_in_our_operator(device, autocast, reentrant):
    """The recomputation then starts inside our own backward pass."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), tx.nn.Linear(4, 4)).to(device)
    results = []
    for run in (model, partial(checkpoint.checkpoint, model, use_reentrant=reentrant)):
        x = torch.ones(3, 4, device=device, requires_grad=True)
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = run(x).square().sum()
        loss.backward()
        results.append([t.grad for t in (x, *model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        tx.splitk_reduce,
        lambda x: tx.splitk_reduce(x.new_zeros(3, 1, 1), x),
        tx.reduce,
        lambda x: tx.reduce(x, "mean"),
        lambda x: tx.gemm(torch.zeros_like(x), torch.zeros_like(x), x),
        lambda x: tx.linear(x.new_zeros(1, 1, 3), x.new_zeros(3), residual=x),
    ],
)
def test_a_gradient_shares_no_memory(device, function):
    (x,) = leaves([(1, 1)], device)
    upstream = torch.ones_like(function(x))
    (once,) = torch.autograd.grad(function(x), x, upstream.clone())
    for _ in range(2):
        function(x).backward(upstream)
    assert torch.equal(x.grad, 2 * once)
    assert (upstream == 1).all()


@pytest.mark.parametrize("aggressive", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_the_compiler_does_not_recompute_products(aggressive):
    # The products' results are far larger than their operands, so recomputing would save memory.
    def wide(x, weight):
        return tx.linear(x, weight).sin().sin()

    with torch._functorch.config.patch(aggressive_recomputation=aggressive):
        loss = torch.compile(wide, backend="aot_eager_decomp_partition")(
            *leaves([(99, 2)] * 2, "cpu")
        ).sum()
        with Calls() as calls:
            loss.backward()
    assert sum(op in tx.MATMUL_OPS for op in calls.ops) == 2


@pytest.mark.parametrize("ours_first", [False, True])
def test_tools_are_told_in_either_order_of_import(ours_first):
    ours = "import torch_ext; assert {'torch._dynamo', 'triton'}.isdisjoint(sys.modules) or %s"
    theirs = "import torch._dynamo, torch.utils.flop_counter"
    first, second = (ours % False, theirs) if ours_first else (theirs, ours % True)
    process = run_python(f"""
        import sys
        {first}
        {second}
        assert "torch_ext" in torch.compiler.list_backends()
        assert torch.ops.torch_ext._gemm in torch.utils.flop_counter.flop_registry
        assert "torch_ext" in torch.compiler.config.cache_key_tag
    """)
    assert process.returncode == 0, process.stderr
