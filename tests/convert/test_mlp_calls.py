"""A converted MLP runs its layers one by one in each call that could tell the difference."""

import copy
from types import MethodType

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products


class Subclass(torch.Tensor):
    pass


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act, self.drop, self.limit = nn.GELU(), nn.Dropout(0.0), None

    def forward(self, x, scale=1):
        hidden = self.drop(self.act(self.gate(x)) * self.up(x))
        if self.limit is not None or getattr(self, "is_clamped", False):
            hidden = hidden.clamp(max=0.01)
        return self.down(hidden * scale)


def doubled(module, inputs, *rest):
    return 2 * rest[0] if rest else (2 * inputs[0],)


def as_subclass(layer):
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Subclass))


def with_ia3(model):
    config = peft.IA3Config(target_modules=["up"], feedforward_modules=[], init_ia3_weights=False)
    peft.inject_adapter_in_model(config, model)


def offloaded(model):
    accelerate.hooks.add_hook_to_module(model.up, accelerate.hooks.ModelHook())


CHANGES = {
    "gate has a hook": lambda m: m.gate.register_forward_hook(doubled),
    "act has a hook": lambda m: m.act.register_forward_pre_hook(doubled),
    "down has a hook": lambda m: m.down.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "up has a hook": lambda m: m.up.register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    "computes tanh, mul between": lambda m: setattr(m, "act", nn.Tanh()),
    "act has a wrapped or replaced forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "computes gelu, mul, clamp between its": lambda m: setattr(m, "limit", 1.0),
    "computes gelu, mul, clamp between": lambda m: setattr(m, "is_clamped", True),
    "computes gelu, mul, dropout": lambda m: setattr(m.drop, "p", 0.5),
    "computes gelu, tanh, mul": lambda m: setattr(m, "up", nn.Sequential(m.up, nn.Tanh())),
    "up has an adapter": with_ia3,
    "up has a wrapped or replaced forward": offloaded,
    "changes _buffers": lambda m: parametrizations.spectral_norm(m.down),
    "has a weight or an input of a special type": lambda m: as_subclass(m.gate),
    "up has a weight or bias of a special type": lambda m: setattr(
        m.up, "bias", nn.Parameter(m.up.bias[None])
    ),
    "up has split_k": lambda m: setattr(m.up, "split_k", 2),
}


def pair(device):
    stock = Gated().to(device, torch.float64)
    x = torch.randn(5, 8, dtype=torch.float64, device=device, requires_grad=True)
    return tx.nn.convert(copy.deepcopy(stock)), stock, x


def result(model, x, *args):
    torch.manual_seed(1)
    y = model(x, *args)
    return y, torch.autograd.grad(y.sum(), x)


def reasons(model, *args, **kwargs):
    return [block.reason for block in tx.nn.coverage(model, *args, **kwargs).unfused]


def mlps(model, *args, **kwargs):
    with count_products() as products:
        model(*args, **kwargs)
    return products.mlps


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_convert(device, reason):
    ours, stock, x = pair(device)
    assert mlps(ours, x) == 1
    for model in (ours, stock):
        torch.manual_seed(2)
        CHANGES[reason](model)
    torch.testing.assert_close(result(ours, x), result(stock, x))
    (found,) = reasons(ours, x)
    assert found.startswith(reason)


FOLLOWED = {
    "another activation": lambda m: setattr(m, "act", nn.ReLU()),
    "an attribute": lambda m: setattr(m.act, "approximate", "tanh"),
    "a frozen layer": lambda m: m.down.requires_grad_(False),
    "a new weight": lambda m: setattr(m.up, "weight", nn.Parameter(m.gate.weight.detach().flip(0))),
    "no bias": lambda m: setattr(m.gate, "bias", None),
    "a parametrisation": lambda m: parametrizations.weight_norm(m.down),
}


@pytest.mark.parametrize("change", FOLLOWED)
def test_a_change_that_leaves_an_mlp_is_followed(device, change):
    ours, stock, x = pair(device)
    assert mlps(ours, x) == 1
    for model in (ours, stock):
        FOLLOWED[change](model)
        model(x).square().sum().backward()
    torch.testing.assert_close(result(ours, x), result(stock, x))
    torch.testing.assert_close(models.gradients(ours), models.gradients(stock))
    assert mlps(ours, x) == 1


def test_it_is_fused_again_once_the_cause_is_gone(device):
    ours, _, x = pair(device)
    with ours.up.register_forward_hook(doubled):
        assert mlps(ours, x) == 0
    offloaded(ours)
    accelerate.hooks.remove_hook_from_submodules(ours)
    assert mlps(ours, x) == 1
    for act, count in [(nn.Tanh(), 0), (nn.ReLU(), 1)]:
        ours.act = act
        assert mlps(ours, x) == count


def test_a_global_hook_sees_every_layer_and_its_own_hook_is_no_obstacle(device):
    (ours, stock, x), seen = pair(device), []
    with every_module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert reasons(ours, x) == ["a global module hook is registered"]
    assert set(seen) == set(ours.modules())
    ours.register_forward_hook(doubled)
    assert mlps(ours, x) == 1
    torch.testing.assert_close(ours(x), 2 * stock(x))


def test_other_arguments_and_inputs(device):
    ours, stock, x = pair(device)
    assert mlps(ours, x=x) == 1
    torch.testing.assert_close(result(ours, x, 3), result(stock, x, 3))
    assert type(ours(x.as_subclass(Subclass))) is Subclass
    for shape in [(8,), (0, 8)]:
        torch.testing.assert_close(ours(x.new_ones(shape)), stock(x.new_ones(shape)))


def test_a_rejected_layer_an_inner_dropout_and_main_grad(device):
    _, stock, x = pair(device)
    ours = tx.nn.convert(copy.deepcopy(stock), lambda name, _: name != "down")
    assert reasons(ours, x) == ["down is not a converted layer"]
    ours.drop.p = 0.5
    assert reasons(tx.nn.convert(ours), x) == ["computes gelu, mul, dropout between its layers"]
    assert mlps(ours.eval(), x) == 1
    ours.drop.train()
    assert reasons(ours, x) == ["computes gelu, mul, dropout between its layers"]
    ours.eval().down.fuse_wgrad_accumulation = True
    ours.down.weight.main_grad = torch.zeros_like(ours.down.weight)
    for model in (ours, stock):
        model(x).sum().backward()
    torch.testing.assert_close(ours.down.weight.main_grad, stock.down.weight.grad)


def test_a_sequential_that_grows_or_is_cut(device):
    stock = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 8)).to(device)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(5, 8, device=device)
    assert mlps(ours, x) == 1
    torch.testing.assert_close(ours[:2](x), stock[:2](x))
    torch.testing.assert_close(ours.append(nn.Tanh())(x), stock(x).tanh())


def patched_forward(self, x):
    return self.down(self.up(x))


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_patched_forward_is_left_alone(convert_first, on_the_class, monkeypatch):
    """Liger patches in both ways."""
    model, x = Gated(), torch.randn(5, 8)
    if convert_first:
        tx.nn.convert(model)
    if on_the_class:
        monkeypatch.setattr(Gated, "forward", patched_forward)
    else:
        model.forward = MethodType(patched_forward, model)
    if not convert_first:
        tx.nn.convert(model)
    assert torch.equal(model(x), patched_forward(model, x))


@pytest.mark.parametrize("convert_first", [False, True])
def test_an_mlp_with_ia3_is_fused_once_merged(device, convert_first):
    model, tokens = models.build(models.llama, device), models.tokens(device)
    config = peft.IA3Config(
        target_modules=["up_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    model = peft.get_peft_model(tx.nn.convert(model) if convert_first else model, config)
    model = model if convert_first else tx.nn.convert(model)
    assert reasons(model, tokens) == ["up_proj has an adapter"] * 2
    expected = model(tokens).logits
    merged = model.merge_and_unload()
    assert mlps(merged, tokens) == 2
    torch.testing.assert_close(merged(tokens).logits, expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_mlp_notices_a_change(device):
    (ours, stock, x), graphs = pair(device), []

    def backend(graph, inputs):
        graphs.append("torch_ext.mlp" in graph.print_readable(print_output=False))
        return graph

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(ours, x, use_reentrant=False)

    compiled = torch.compile(checkpointed, backend=backend, fullgraph=True, dynamic=True)
    for limit in (None, 1.0):
        ours.limit = stock.limit = limit
        for rows in (5, 3):
            torch.testing.assert_close(compiled(x[:rows].detach()), stock(x[:rows]))
    assert graphs == [True, False]


@pytest.mark.usefixtures("fresh_compiler")
def test_classes_do_not_share_the_compilers_limit():
    x = torch.randn(5, 8)
    with torch._dynamo.config.patch(recompile_limit=1):
        for cls in (Gated, type("Other", (Gated,), {})):
            model = tx.nn.convert(cls())
            compiled = torch.compile(model, backend="eager", fullgraph=True)
            assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("activation", ["gelu", "gelu_python", "gelu_pytorch_tanh"])
def test_an_activation_held_as_a_function_method_or_partial_is_followed(activation):
    act = transformers.activations.ACT2FN[activation]
    model = tx.nn.convert(nn.Sequential(nn.Linear(8, 12), act, nn.Linear(12, 8)))
    x = torch.randn(5, 8)
    assert mlps(model, x) == 1
    act.act = torch.tanh
    torch.testing.assert_close(model(x), model[2](model[0](x).tanh()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", [models.gemma2, models.phi3, models.gpt2])
@pytest.mark.usefixtures("fresh_compiler")
def test_export(device, family, strict):
    modules = models.build(family, device).named_modules()
    stock = next(module for name, module in modules if name.endswith("mlp"))
    x = torch.randn(3, 5, 32, device=device)
    program = torch.export.export(tx.nn.convert(copy.deepcopy(stock)), (x,), strict=strict)
    assert torch.ops.torch_ext.mlp.default in [node.target for node in program.graph.nodes]
    torch.testing.assert_close(program.module()(x), stock(x))
