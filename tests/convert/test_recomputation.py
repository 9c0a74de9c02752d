"""A checkpoint recomputes its blocks as the forward pass ran them, whatever hooks came or went."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.products import MLP, SCALED, count_products, is_inside

pytestmark = pytest.mark.filterwarnings("ignore:torch_ext. fuse_loss=True is not honoured")


@contextlib.contextmanager
def hooks_on_every_module(model):
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(lambda *_: None))
        yield


WATCHERS = {
    "hooks": hooks_on_every_module,
    "a global hook": lambda _: register_module_forward_hook(lambda *_: None),
    "FlopCounterMode": lambda _: FlopCounterMode(display=False),
}


def layers_of(family):
    def build(device):
        model, tokens = mixtures.build(family, device).double(), models.tokens(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model, lambda m: m(tokens, labels=tokens, use_cache=False).loss

    return build


def whole_language_model(device):
    model, tokens = models.build(models.llama, device).double(), models.tokens(device)
    options = {"labels": tokens, "use_cache": False, "use_reentrant": False}
    return model, lambda m: checkpoint(m, tokens, **options).loss


def graph_layer(name, **options):
    def build(device):
        gnn = pytest.importorskip("torch_geometric.nn")
        layer = getattr(gnn, name)(6, 4, **options).to(device, torch.float64)
        x, edge_attr = (torch.randn(n, 6, device=device, dtype=torch.float64) for n in (9, 30))
        inputs = [x.requires_grad_(), torch.randint(9, (2, 30), device=device)]
        inputs += [edge_attr] if options else []
        return layer, lambda m: checkpoint(m, *inputs, use_reentrant=False).square().sum()

    return build


KINDS = {
    "MLPs": layers_of(models.llama),
    "experts": layers_of(mixtures.qwen3),
    "loss": whole_language_model,
    "messages": graph_layer("GCNConv"),
    "edge features": graph_layer("GATConv", edge_dim=6),
}


def assert_same_gradients(ours, stock):
    # Transformers takes the loss in fp32, even of an fp64 model.
    torch.testing.assert_close(*map(models.gradients, (ours, stock)), rtol=1.3e-6, atol=1e-6)


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", WATCHERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_watcher_around_one_pass(device, kind, watcher, watched):
    stock, loss_of = KINDS[kind](device)
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    with WATCHERS[watcher](ours) if watched == "forward" else contextlib.nullcontext():
        loss = loss_of(ours)
    with WATCHERS[watcher](ours) if watched == "backward" else contextlib.nullcontext():
        loss.backward()
    loss_of(stock).backward()
    assert_same_gradients(ours, stock)


def test_a_hook_on_the_messages_of_the_forward_pass(device):
    stock, loss_of = KINDS["messages"](device)
    ours = tx.nn.convert(copy.deepcopy(stock))
    with ours.register_message_forward_hook(lambda *_: None):
        loss = loss_of(ours)
    loss.backward()
    loss_of(stock).backward()
    assert_same_gradients(ours, stock)


def test_evaluation_mode_between_the_passes(device):
    stock, loss_of = whole_language_model(device)
    ours = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True)
    for model in (ours, stock):
        loss = loss_of(model)
        model.eval()
        loss.backward()
    assert_same_gradients(ours, stock)


def test_each_call_keeps_its_own_answer(device):
    """In nested checkpoints, of passes that interleave, and for each of two backward passes."""
    stock = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)).to(device, torch.float64)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(5, 8, device=device).double()

    def step(model):
        def region(x):
            return model(checkpoint(model, model(x), use_reentrant=False))

        once = model[0].register_forward_hook(lambda *_: once.remove())
        with count_products() as products:
            first = checkpoint(region, x, use_reentrant=False)
            with hooks_on_every_module(model):
                second = checkpoint(region, 2 * x, use_reentrant=False)
            loss = (first * second * checkpoint(region, 3 * x, use_reentrant=False)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return products.mlps

    assert (step(ours), step(stock)) == (5, 0)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_checkpoint_that_ends_in_an_mlp_does_not_repeat_its_last_product(device, precision):
    shapes = [(9, 128), (256, 128), (128, 256), (256, 128)]
    leaves = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]

    def layer(x, up, down, gate):
        return x + tx.mlp(x, up, down, gate=gate, precision=precision)

    def outcome(function):
        """Also the products that MLPs repeat."""
        result = function(*leaves)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            grads = torch.autograd.grad(result, leaves, torch.ones_like(result))
        names = {"torch_ext::_gemm_out", *SCALED}
        products = [x for x in profile.events() if x.name in names and not is_inside(x, names)]
        return [result, *grads], sum(is_inside(x, {MLP}) for x in products)

    checkpointed = partial(checkpoint, use_reentrant=False)
    actual, repeated = outcome(partial(checkpointed, layer))
    assert repeated == outcome(partial(checkpointed, lambda *x: layer(*x).sin()))[1] - 1
    torch.testing.assert_close(actual, outcome(layer)[0], rtol=0, atol=0)
