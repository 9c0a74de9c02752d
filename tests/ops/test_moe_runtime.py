"""What moe keeps and costs, and how PyTorch's tools see it."""

from functools import partial

import pytest
import torch
from torch import func
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.moe_calls import EXPERT_BIASES, Moe

ops = torch.ops.torch_ext
SIZE = TOKENS, K, EXPERTS, HIDDEN, INNER = 32, 2, 5, 40, 64
# Of the product with down. That with up is twice as large.
FLOPS = 2 * TOKENS * K * HIDDEN * INNER


class Observer(TorchDispatchMode):
    """Calls observe(operator, arguments, outputs) after each operator."""

    def __init__(self, observe):
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **kwargs or {})
        self.observe(op.overloadpacket, args, outputs)
        return outputs


def private_calls(call):
    """The arguments of each operator that a training step calls."""
    calls = {}
    with Observer(lambda op, args, _: calls.update({op: args})):
        call.outcome()
    return calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_it_saves_the_routing_the_pre_activations_and_its_arguments_alone(device, dtype):
    leaves, saved = Moe(SIZE, dtype, device, EXPERT_BIASES).leaves(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tx.moe(**leaves)

    def storages(tensors):
        return {(x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()) for x in tensors}

    own = storages(saved) - storages(leaves.values())
    routing = 4 * (EXPERTS + 1 + 3 * TOKENS * K)
    assert sum(size for _, size in own) == routing + TOKENS * K * 2 * INNER * dtype.itemsize


def test_the_pre_activations_are_freed_before_the_gradient_of_up(device):
    storages, freed = [], []

    def observe(op, args, outputs):
        if op is ops._moe_forward:
            storages.append(StorageWeakRef(outputs[1].untyped_storage()))
        elif op in (ops._moe_down_backward, ops._moe_up_backward):
            freed.append(storages[0].expired())

    with Observer(observe):
        Moe(SIZE, torch.bfloat16, device).outcome()
    assert freed == [False, True]


def test_peak_memory(hopper):
    tokens, k, _, _, inner = size = 4096, 4, 16, 512, 256
    call = Moe(size, torch.bfloat16, hopper)
    call.outcome()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    outcome = call.outcome()
    peak = torch.cuda.max_memory_allocated() - before
    # The pre-activations, their gradients and the hidden values; the rest is small.
    between_layers = tokens * k * 5 * inner * 2
    assert peak <= between_layers + sum(x.nbytes for x in outcome.values())


def test_a_frozen_argument_costs_no_product(device):
    call = Moe(SIZE, torch.bfloat16, device)
    assert call.flops() == 9 * FLOPS
    assert call.flops(frozen=["down"]) == 8 * FLOPS
    assert call.flops(frozen=["up"]) == call.flops(frozen=["input"]) == 7 * FLOPS
    assert call.flops(frozen=["input", "up"]) == 5 * FLOPS
    assert call.flops(frozen=["input", "up", "expert_weights"]) == 4 * FLOPS


def test_a_selective_checkpoint_keeps_it(device):
    call = Moe(SIZE, torch.bfloat16, device)
    policy = partial(checkpoint.create_selective_checkpoint_contexts, list(tx.MATMUL_OPS))
    result = checkpoint.checkpoint(tx.moe, **call.leaves(), use_reentrant=False, context_fn=policy)
    with FlopCounterMode(display=False) as counter:
        result.backward(call.upstream)
    assert counter.get_total_flops() == 6 * FLOPS


@pytest.mark.parametrize("training", [False, True])
def test_coverage_and_the_flop_counter_count_every_slot(device, training):
    class Experts(torch.nn.Module):
        forward = staticmethod(tx.moe)

    leaves = Moe((2, TOKENS // 2, *SIZE[1:]), torch.bfloat16, device, EXPERT_BIASES).leaves()
    with torch.set_grad_enabled(training):
        report = tx.nn.coverage(Experts(), **leaves)
        with FlopCounterMode(display=False) as counter:
            tx.moe(**leaves)
    assert (report.flops, report.share) == (3 * FLOPS, 1)
    assert counter.get_total_flops() == 3 * FLOPS


@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck_of_the_private_operators(device, transposed):
    calls = private_calls(Moe(SIZE, torch.bfloat16, device, EXPERT_BIASES, transposed=transposed))
    for op in (ops._moe_forward, ops._moe_down_backward, ops._moe_up_backward):
        arguments = [x.detach() if torch.is_tensor(x) else x for x in calls[op]]
        torch.library.opcheck(op.default, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("op", [ops._moe_down_backward, ops._moe_up_backward], ids=str)
def test_the_backward_operators_check_each_tensor(op):
    arguments = private_calls(Moe(SIZE, torch.bfloat16, "cpu", EXPERT_BIASES))[op]
    for change in (lambda x: x[..., 1:], lambda x: x.to(torch.int16), lambda x: x.to("meta")):
        for i, argument in enumerate(arguments):
            if isinstance(argument, list):
                wrong = [argument[1:]]
                wrong += [[change(x) if x is y else x for x in argument] for y in argument]
            else:
                wrong = [change(argument)] if torch.is_tensor(argument) else []
            for each in wrong:
                with pytest.raises(RuntimeError, match=f"{op.__name__}: expected"):
                    op(*arguments[:i], each, *arguments[i + 1 :])


def test_gradients_for_each_sample(device):
    call = Moe((3, 5, 2, 4, 6, 7), torch.float64, device, EXPERT_BIASES).with_foreign_slots()
    samples = {name: call.tensors.pop(name) for name in ("input", "expert_ids", "expert_weights")}

    def gradient(function, sample):
        return func.grad(lambda w: function(**w, **sample, **call.options).sum())(call.tensors)

    actual = func.vmap(partial(gradient, call.ours))(samples)
    for i in range(3):
        expected = gradient(call.stock, {name: x[i] for name, x in samples.items()})
        torch.testing.assert_close({name: x[i] for name, x in actual.items()}, expected)
