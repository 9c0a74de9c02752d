"""precision="fp8" under PyTorch's tools."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.fp8 import FORMULAS, arguments, both_passes, error_of, in_fp64
from tests.helpers.support import aten_products, capture, no_synchronisation

pytestmark = pytest.mark.parametrize("block", FORMULAS)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def in_fp8(block):
    function = getattr(tx, block)
    return lambda **tensors: function(**tensors, precision="fp8")


def test_the_same_bits_twice(device, block):
    tensors = arguments(block, device, tokens=(700,))
    assert_same(both_passes(in_fp8(block), tensors), both_passes(in_fp8(block), tensors))


def test_no_synchronisation_and_cuda_graphs(hopper, block):
    tensors = arguments(block, hopper)
    upstream = torch.randn_like(in_fp8(block)(**tensors))
    step = partial(both_passes, in_fp8(block), tensors, upstream)
    with no_synchronisation():
        step()
    graph, results = capture(step)
    for name, x in arguments(block, hopper).items():
        tensors[name].copy_(x)
    graph.replay()
    assert_same(results, step())
    assert not aten_products(step)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, block, dtype):
    tensors = arguments(block, device, torch.float32, biased=False)
    ours = both_passes(torch.autocast(device, dtype)(in_fp8(block)), tensors)
    kept = ("expert_ids", "expert_weights")
    cast = both_passes(
        in_fp8(block), {k: x if k in kept else x.to(dtype) for k, x in tensors.items()}
    )
    assert_same(ours.pop("result"), cast["result"])
    for name, grad in ours.items():
        assert grad.dtype == torch.float32
        assert error_of(grad, cast[name].double()) < torch.finfo(dtype).eps, name


@pytest.mark.parametrize("backend", ["inductor", "torch_ext"])
def test_compile(device, fresh_compiler, block, backend):
    dynamic = backend == "torch_ext"
    compiled = torch.compile(in_fp8(block), backend=backend, fullgraph=True, dynamic=dynamic)
    for tokens, stance in [(150, "default"), (300, "fail_on_recompile")][: 1 + dynamic]:
        tensors = arguments(
            block, device, torch.float32, tokens=(2, tokens), inner=256 - 56 * dynamic
        )
        with torch.compiler.set_stance(stance):
            ours = both_passes(compiled, tensors)
        torch.testing.assert_close(ours, both_passes(in_fp8(block), tensors))
    with torch.no_grad():
        torch.testing.assert_close(compiled(**tensors), ours["result"])


def test_export_and_meta(device, block, tmp_path):
    class Block(torch.nn.Module):
        def forward(self, tensors):
            return in_fp8(block)(**tensors)

    tensors = arguments(block, device)
    shapes = {
        name: {0: torch.export.Dim.DYNAMIC} if len(x) == 77 else None for name, x in tensors.items()
    }
    torch.export.save(
        torch.export.export(Block(), (tensors,), dynamic_shapes=[shapes]), tmp_path / "p.pt2"
    )
    program = torch.export.load(tmp_path / "p.pt2")
    tensors = arguments(block, device, tokens=(200,))
    expected = both_passes(in_fp8(block), tensors)
    assert_same(both_passes(lambda **x: program.module()(x), tensors), expected)
    assert_same(program.run_decompositions().module()(tensors), expected["result"])
    on_meta = both_passes(in_fp8(block), {name: x.to("meta") for name, x in tensors.items()})
    assert_same(on_meta, {name: x.to("meta") for name, x in expected.items()})


@pytest.mark.parametrize("kind", ["plain", "selective"])
def test_checkpointing(device, block, kind):
    policy = partial(checkpoint.create_selective_checkpoint_contexts, list(tx.MATMUL_OPS))
    options = {"context_fn": policy} if kind == "selective" else {}
    tensors = arguments(block, device)
    wrapped = partial(checkpoint.checkpoint, in_fp8(block), use_reentrant=False, **options)
    assert_same(both_passes(wrapped, tensors), both_passes(in_fp8(block), tensors))


def test_the_result_may_be_changed_in_place(device, block):
    tensors = arguments(block, device, tokens=(2, 9))
    in_place = both_passes(lambda **x: in_fp8(block)(**x).mul_(2), tensors)
    assert_same(in_place, both_passes(lambda **x: in_fp8(block)(**x) * 2, tensors))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_second_derivatives(device, block, is_leaf):
    def penalty(function):
        def of(**tensors):
            tensors["input"] = tensors["input"] if is_leaf else tensors["input"] * 1
            leaves = [x for x in tensors.values() if x.requires_grad]
            grads = torch.autograd.grad(
                function(**tensors).square().sum(), leaves, create_graph=True
            )
            return sum(grad.square().sum() for grad in grads)

        return of

    tensors = arguments(block, device, torch.float32)
    ours = both_passes(penalty(in_fp8(block)), tensors)
    exact = both_passes(penalty(partial(FORMULAS[block], None)), in_fp64(tensors))
    for name, wanted in exact.items():
        assert error_of(ours[name], wanted) < 0.15, name


def test_transforms_and_tangents(device, block):
    tensors = arguments(block, device, torch.float32)
    x, direction = tensors.pop("input"), torch.randn(77, 100, device=device)

    def ours(x):
        return in_fp8(block)(input=x, **tensors)

    def exact(x):
        return FORMULAS[block](None, x.double(), **in_fp64(tensors))

    result, tangent = torch.func.jvp(ours, (x,), (direction,))
    assert error_of(result, ours(x).double()) < 0.01
    assert error_of(tangent, torch.autograd.functional.jvp(exact, x, direction)[1]) < 0.09
    with forward_ad.dual_level():
        dual = ours(forward_ad.make_dual(x, direction))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, tangent)
    assert error_of(torch.vmap(ours)(torch.stack([direction, x]))[1], result.double()) < 0.01
    grad = torch.func.grad(lambda x: ours(x).square().sum())(x)
    (wanted,) = torch.autograd.grad(exact(x.requires_grad_()).square().sum(), x)
    assert error_of(grad, wanted.double()) < 0.12


def test_flops_are_counted(block):
    tensors = arguments(block, "cpu", tokens=(128,), width=128, inner=256)
    counts = []
    for function in in_fp8(block), getattr(tx, block):
        with FlopCounterMode(display=False) as counter:
            both_passes(function, tensors)
        counts.append(counter.get_total_flops())
    # Each of four experts may add a block of rows to the 384.
    assert counts[0] * 3 == counts[1] * (7 if block == "moe" else 3) > 0
