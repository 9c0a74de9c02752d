"""Calls of Transformers' experts after convert: which run as moe, and what all of them give."""

import copy

import pytest
import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import torch_ext as tx
from tests.helpers.block_calls import assert_same_bits
from tests.helpers.mixtures import EXPERTS, INNER, converted, layer, outcome, routed
from tests.helpers.support import NAN, assert_as_accurate, capture, no_synchronisation

OWN_GATE = "has a gate or an activation that moe lacks"
# The family, its options, and why it does not run as moe. The limits are low enough to clamp.
KINDS = {
    "silu": ("Mixtral", {}, None),
    "gelu": ("Mixtral", {"hidden_act": "gelu"}, None),
    "spelled-out": ("Mixtral", {"hidden_act": "gelu_new"}, None),
    "mish": ("Mixtral", {"hidden_act": "mish"}, OWN_GATE),
    "clamped": ("DeepseekV4", {"swiglu_limit": 0.5}, None),
    "gpt-oss": ("GptOss", {"swiglu_limit": 0.5}, None),
    "transposed": ("AriaText", {}, None),
    "no-gate": ("NemotronH", {}, "has no gate"),
    "norm": ("MuseSparkText", {}, "has a norm after each expert"),
    "norm-by-id": ("Ergo", {}, "has no gate"),
}
PATHS = ["Mixtral", "GptOss", "NemotronH"]


def reasons(experts, call):
    report = tx.nn.coverage(experts, *call[:3])
    assert report.share == 1
    return [entry.reason for entry in report.unfused]


def build(kind, device):
    """The norms compute in fp32 whatever they get, so fp64 could not show more of them."""
    name, options, _ = KINDS[kind]
    dtype = torch.float32 if "norm" in kind else torch.float64
    return layer(name, device, dtype, **options), routed(device, dtype)


def assert_agrees(actual, stock, call, foreign=None):
    def expected(experts, call):
        found = outcome(experts, *call)
        if foreign is not None:
            found["scores"].masked_fill_(foreign, 0)
        return found

    if call[0].dtype == torch.float64:
        torch.testing.assert_close(actual, expected(stock, call))
    else:
        wide = [x.double() if x.is_floating_point() else x for x in call]
        exact = expected(copy.deepcopy(stock).double(), wide)
        assert_as_accurate(actual, expected(stock, call), exact, call[0].dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_experts(device, kind):
    (stock, call), reason = build(kind, device), KINDS[kind][2]
    ours = converted(stock)
    assert reasons(ours, call) == ([reason] if reason else [])
    assert_agrees(outcome(ours, *call), stock, call)


@pytest.mark.parametrize("kind", ["silu", "gpt-oss", "norm-by-id"])
@pytest.mark.parametrize("mark", [EXPERTS, EXPERTS + 7, -1])
def test_ids_that_another_rank_serves(device, kind, mark):
    stock, (x, ids, scores, upstream) = build(kind, device)
    foreign = torch.rand_like(scores) < 0.4
    foreign[0] = True
    marked = ids.masked_fill(foreign, mark), scores.masked_fill(foreign, NAN)
    actual = outcome(converted(stock), x, *marked, upstream)
    assert_agrees(actual, stock, (x, ids, scores.masked_fill(foreign, 0), upstream), foreign)


@pytest.mark.parametrize("name", PATHS)
def test_no_tokens_and_no_slots_of_this_rank(device, name):
    ours, (x, ids, scores, upstream) = converted(layer(name, device)), routed(device)
    for call in (routed(device, tokens=0), (x, ids * 0 + EXPERTS, scores, upstream)):
        assert not any(value.any() for value in outcome(ours, *call).values())


@pytest.mark.parametrize("name", PATHS)
def test_fp32_scores_and_input_beside_bf16_weights(device, name):
    stock = layer(name, device, torch.bfloat16)
    x, ids, scores, upstream = routed(device, torch.bfloat16)
    ours = outcome(converted(stock), x.float(), ids, scores.float(), upstream.float())
    assert ours["result"].dtype == torch.float32
    ours = {key: value.bfloat16() for key, value in ours.items()}
    assert_agrees(ours, stock, (x, ids, scores, upstream))


@use_experts_implementation(has_bias=True)
class Biased(nn.Module):
    """Only Transformers' batched products run it."""

    def __init__(self, config, gate_half):
        super().__init__()
        self.gate_half, self.inner, self.num_experts = gate_half, INNER, EXPERTS
        for name, weight in layer("Mixtral", "cpu").named_parameters():
            setattr(self, name, weight)
            setattr(self, f"{name}_bias", nn.Parameter(torch.randn_like(weight[..., 0])))

    def _apply_gate(self, x):
        halves = x.split(self.inner, dim=-1)
        gate = halves[self.gate_half]
        return halves[1 - self.gate_half] * gate * gate.sigmoid()


@pytest.mark.parametrize("gate_half", [0, 1])
def test_a_gate_counts_for_what_it_computes(device, gate_half):
    config, call = layer("Mixtral", "cpu").config, routed(device)
    config._experts_implementation = "batched_mm"
    stock = Biased(config, gate_half).to(device)
    ours = converted(stock)
    assert reasons(ours, call) == [OWN_GATE] * gate_half
    assert_agrees(outcome(ours, *call), stock, call)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.act_fn.register_forward_hook(lambda *x: 2 * x[2]), "act_fn has a hook"),
        (lambda m: setattr(m, "act_fn", nn.GELU()), None),
        (
            lambda m: setattr(m, "_apply_gate", lambda x: x[:, :INNER]),
            OWN_GATE,
        ),
    ],
)
def test_a_change_after_convert_takes_effect(device, change, reason):
    stock, call = layer("Mixtral", device), routed(device)
    stock.config._experts_implementation = "batched_mm"
    ours = converted(stock)
    assert reasons(ours, call) == []
    change(stock), change(ours)
    assert reasons(ours, call) == ([reason] if reason else [])
    assert_agrees(outcome(ours, *call), stock, call)


@pytest.mark.parametrize("name", ["limit", "alpha"])
def test_and_so_does_a_new_constant_of_a_clamped_gate(device, name):
    stock, call = build("gpt-oss", device)
    ours = converted(stock)
    assert reasons(ours, call) == []
    setattr(stock, name, 0.25), setattr(ours, name, 0.25)
    assert reasons(ours, call) == [OWN_GATE] * (name == "alpha")
    assert_agrees(outcome(ours, *call), stock, call)


@pytest.mark.parametrize("previous", ["eager", "batched_mm", "torch_ext"])
@torch.no_grad()
def test_a_tensor_subclass_goes_to_the_previous_implementation(previous):
    stock, call = layer("Mixtral", "cpu"), routed("cpu")[:3]
    stock.config._experts_implementation = previous
    ours = converted(stock)

    class Quantised(torch.Tensor):
        pass

    for experts in (stock, ours):
        experts.down_proj = nn.Parameter(experts.down_proj.as_subclass(Quantised))
    assert_same_bits(ours(*call), stock(*call))
    (miss,) = tx.nn.coverage(ours, *call).misses
    assert miss.reason == "got a tensor that our kernels do not take"


def test_a_forward_of_its_own_still_runs():
    class Own(MixtralExperts):
        def forward(self, x, ids, scores):
            return x @ self.down_proj[0]

    ours, call = converted(Own(layer("Mixtral", "cpu").config).double()), routed("cpu")[:3]
    assert [m.reason for m in tx.nn.coverage(ours, *call).misses] == ["has a forward of its own"]


@pytest.mark.parametrize("name", PATHS)
def test_one_compiled_graph_serves_any_number_of_tokens(device, name, fresh_compiler):
    eager = converted(layer(name, device, torch.bfloat16))
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [(37, "default"), (11, "fail_on_recompile")]:
        call = [x.clone() for x in routed(device, torch.bfloat16, tokens)]
        with torch.compiler.set_stance(stance):
            assert_same_bits(outcome(compiled, *call), outcome(eager, *call))


@pytest.mark.parametrize("name", PATHS)
def test_the_same_bits_on_every_run(device, name):
    ours = converted(layer(name, device, torch.bfloat16))
    call = routed(device, torch.bfloat16, tokens=700)
    assert_same_bits(outcome(ours, *call), outcome(ours, *call))


@pytest.mark.parametrize("name", PATHS)
def test_no_synchronisation_and_a_graph_that_follows_the_routes(hopper, name):
    ours, call = converted(layer(name, hopper, torch.bfloat16)), routed(hopper, torch.bfloat16)
    outcome(ours, *call)
    with no_synchronisation():
        outcome(ours, *call)
    with torch.no_grad():
        graph, result = capture(lambda: ours(*call[:3]))
        call[1].copy_(routed(hopper)[1])
        graph.replay()
        assert_same_bits(result, ours(*call[:3]))
