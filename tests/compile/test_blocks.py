"""Fused blocks from end to end, with Inductor: sizes, checkpoints, options and caches."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

from tests.helpers.lowering import blocks, check_fused, halves

FUSED = ["loss [sum]", "mlp [gate, silu, residual]"]


def mlp(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def model(x, gate, up, down, head, targets):
    logits = F.linear(mlp(x, gate, up, down), head).float()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), reduction="sum")


def inputs(device, batch=2, length=9):
    shapes = [(batch, length, 24), (40, 24), (40, 24), (24, 40), (37, 24)]
    return [*halves(shapes, device), torch.randint(37, (batch, length), device=device)]


@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_serves_all_sizes(device):
    compiled = torch.compile(model, backend="torch_ext", fullgraph=True, dynamic=True)
    check_fused(model, inputs(device), FUSED, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_fused(model, inputs(device, 5, 70), [], compiled)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_checkpoint_does_not_repeat_the_last_product(device):
    def function(*args):
        return checkpoint(mlp, *args, use_reentrant=False)

    compiled, args = torch.compile(function, backend="torch_ext"), inputs(device)[:4]
    check_fused(function, args, FUSED[1:], compiled)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(*(x.clone() for x in args)).sum().backward()
    calls = [event for event in profile.events() if event.name == "torch_ext::_mlp_forward"]
    assert [call.input_shapes[2] for call in calls] == [[24, 40], [0, 40]]


def test_options_and_a_warm_cache(device):
    def function(x, up, down):
        return (x @ up.T).relu() @ down.T

    x, _, up, down, *_ = (each.detach() for each in inputs(device))

    def run(**options):
        """The log, whether the cache had the graph, and whether it calls the operator."""
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(function, backend="torch_ext", options=options)
        with blocks() as logged:
            compiled(x, up, down)
        with torch.profiler.profile() as profile:
            compiled(x, up, down)
        is_fused = any(event.name == "torch_ext::mlp" for event in profile.events())
        return logged, counters["aot_autograd"]["autograd_cache_hit"], is_fused

    refusal = "emulate_precision_casts asks for its roundings"
    with fresh_cache():
        assert run() == (["mlp [relu]"], 0, True)
        assert run(emulate_precision_casts=True) == ([refusal], 0, False)
        assert run() == (["mlp [relu]"], 1, True)
