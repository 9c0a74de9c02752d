"""Steps that run in another mode than their neighbours, and tensors that change after a rewrite."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.lowering import assert_near, check_fused, halves, lower, masks, rewritten

pytestmark = pytest.mark.usefixtures("fresh_compiler")

N, WIDTH = 8, 16
MLP = [(2, N, WIDTH), (24, WIDTH), (WIDTH, 24)]


def heads(device, groups=2):
    return halves([(2, 4, N, WIDTH), *[(2, groups, N, WIDTH)] * 2], device)


def causal(q, k, v, rank=2):
    mask = torch.ones([1] * (rank - 2) + [N, N], dtype=torch.bool, device=q.device).tril()
    return F.scaled_dot_product_attention(q, k, v, mask)


def repeated(x):
    return x.repeat_interleave(2, 1)


def mlp(x, up, down, bias=None):
    return F.linear(F.gelu(F.linear(x, up, bias)), down)


def loss(x, weight, bias=None):
    logits = F.linear(x, weight, bias).flatten(0, 1).float()
    return F.cross_entropy(logits, torch.arange(2 * N, device=x.device))


# Each gives `step(n)`, the context of its step n, a place among its steps.
def interleaving(step, q, k, v):
    with step(0):
        k = repeated(k)
    with step(1):
        v = repeated(v)
    with step(2):
        result = causal(q, k, v)
    return result + q


def expanding(step, q, k, v):
    with step(0):
        k = k[:, :, None]
    with step(1):
        k = k.expand(2, 2, 2, N, WIDTH)
    with step(2):
        k = k.reshape(q.shape)
    return causal(q, k, repeated(v))


def gated_by_views(step, x, up, down):
    with step(0):
        first = x.view(-1, WIDTH)
    with step(1):
        second = x.view(-1, WIDTH)
    with step(2):
        gate = up.flip(0).T
    return F.linear(F.silu(first @ gate) * F.linear(second, up), down)


def with_a_residual(step, x, up, down):
    with step(0):
        result = mlp(x, up, down)
    with step(1):
        residual = x.view(x.shape)
    with step(2):
        result = result + residual
    return result + down.sum()


def scaled_loss(step, x, weight, down):
    logits = F.linear(x, weight)
    with step(0):
        logits = logits.flatten(0, 1)
    with step(1):
        logits = logits.float().tanh()
    with step(2):
        result = F.cross_entropy(logits, torch.arange(2 * N, device=x.device))
    return result + down.sum()


def aggregating(step, x, up, down):
    index = torch.arange(24, device=x.device) % 5
    with step(0):
        weights = down[:1].T
    with step(1):
        rows = up[index]
    with step(2):
        result = torch.zeros_like(up).index_add_(0, index, rows * weights)
    return result + x.sum()


def gradients(function, inputs):
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, y.detach().cos(), materialize_grads=True)]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "program", [interleaving, expanding, gated_by_views, with_a_residual, scaled_loss, aggregating]
)
def test_a_step_without_gradients(device, program, place):
    function = partial(
        program, lambda n: torch.no_grad() if n == place else contextlib.nullcontext()
    )
    inputs = heads(device) if program in (interleaving, expanding) else halves(MLP, device)
    # Wrong gradients are wrong by their whole size.
    results = (gradients(f, inputs) for f in (rewritten(function), function))
    assert_near(*results, 8 * torch.finfo(torch.float16).eps)


def test_a_step_with_other_annotations_is_not_folded():
    def function(x, weight):
        with torch.fx.traceback.annotate({"stage": 0}):
            product = x @ weight * 2
        return product.relu()

    with torch.fx.traceback.preserve_node_meta():
        _, folded = lower(function, [torch.randn(4, 4), torch.randn(4, 4)])
    assert folded == ["[alpha]"]


def test_heads_that_are_repeated_in_inference_mode(device):
    def function(q, k, v):
        with torch.inference_mode():
            k = repeated(k)
        return causal(q, k, repeated(v))

    with masks() as logged, torch.no_grad():
        rewritten(function)(*heads(device))
    assert logged == ["[]"]


def test_a_hook_on_repeated_heads(device):
    def function(q, k, v):
        k = repeated(k)
        k.register_hook(lambda grad: 2 * grad)
        return causal(q, k, repeated(v))

    inputs = heads(device)
    results = (gradients(f, inputs) for f in (rewritten(function), function))
    assert_near(*results, 8 * torch.finfo(torch.float16).eps)


def adds_in_place(x, up, down):
    x += mlp(x, up, down)
    return x


def changes_a_view_of_a_block(x, up, down):
    hidden = mlp(x, up, down)
    view = hidden[0]
    result = mlp(hidden, up, down)
    view.mul_(2)
    return result + hidden


def changes_a_bias(x, up, down):
    bias = down[0].clone()
    return mlp(x, up, down, bias) + loss(x, up.flip(0), bias) * bias.mul_(2).mean()


def changes_the_input_of_a_loss(x, up, down):
    return loss(x, up) + x.mul_(2).mean()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (adds_in_place, ["mlp [gelu]"]),
        (changes_a_view_of_a_block, ["mlp [gelu]"] * 2),
        (changes_a_bias, ["loss [bias, mean]", "mlp [bias, gelu]"]),
        (changes_the_input_of_a_loss, ["loss [mean]"]),
    ],
)
def test_a_tensor_that_frozen_layers_do_not_save(device, function, expected):
    x, up, down = halves(MLP, device)
    compiled = rewritten(function, "aot_eager")
    check_fused(function, [x, up.detach(), down.detach()], expected, compiled)


def test_an_input_of_which_the_layer_saves_a_copy(device):
    def function(x, up, down):
        x = x.transpose(0, 1)
        return mlp(x, up, down) + x.mul_(2)

    check_fused(function, halves(MLP, device), ["mlp [gelu]"], rewritten(function, "aot_eager"))


def test_keys_of_which_attention_saves_the_repeats(device):
    def function(q, k, v):
        return causal(q, repeated(k), repeated(v)) + k.mul_(2).mean()

    check_fused(function, heads(device), ["[enable_gqa]"], rewritten(function), log=masks)


def test_a_result_that_unfused_attention_does_not_save():
    def function(q, k, v):
        # No fused kernel takes a mask of three dimensions on the CPU.
        return causal(q, k, v, rank=3).mul_(2) + q.mul_(2)

    check_fused(function, heads("cpu", 4), ["[]"], rewritten(function), log=masks)


def test_a_frozen_mlp_that_is_added_to_an_input_under_inductor(device):
    x, up, down = halves(MLP, device)
    compiled = torch.compile(adds_in_place, backend="torch_ext", fullgraph=True)
    check_fused(adds_in_place, [x, up.detach(), down.detach()], ["mlp [gelu]"], compiled)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_gathered_rows_of_an_input_that_is_overwritten_under_inductor(device, needs_gradient):
    def function(x, index, weights):
        return torch.zeros_like(x).index_add(0, index, x[index] * weights) + x.mul_(2)

    x, weights = (torch.randn(shape, device=device) for shape in [(6, 4), (3, 1)])
    index = torch.tensor([1, 2, 2], device=device)
    inputs = x.requires_grad_(needs_gradient), index, weights.requires_grad_()
    compiled = torch.compile(function, backend="torch_ext", fullgraph=True)
    check_fused(function, inputs, ["sum [weights]"], compiled, torch.float32)


def test_nothing_is_copied_without_a_backward_pass(device):
    graphs, inputs = [], halves(MLP, device)
    compiled = rewritten(adds_in_place, lambda graph, _: graphs.append(graph.code) or graph)
    for mode in (True, False):
        with torch.set_grad_enabled(mode):
            compiled(inputs[0].clone(), *inputs[1:])
    assert ["opaque_copy" in code for code in graphs] == [True, False]
