"""nn.coverage: the share of matrix FLOPs on our operators, and why the rest is not."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from tests.helpers.support import tiny_falcon


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.big, self.small, self.own = nn.Linear(8, 32), nn.Linear(8, 4), OwnForward(8, 16)
        self.complex = nn.Linear(8, 2, dtype=torch.cfloat)
        self.conv = nn.Conv1d(5, 5, 3)

    def forward(self, x, *, model):
        self.big(x), self.small(x), self.own(x), self.complex(x.cfloat()), self.conv(x)
        return x[0] @ x[0, 0], model


def test_each_miss_has_its_share_reason_and_cure(device):
    model = tx.nn.convert(Mixed().to(device), lambda name, _: name != "small")
    report = tx.nn.coverage(model, torch.ones(3, 5, 8, device=device), model="a keyword")
    per_column = 2 * 15 * 8
    assert report.flops == per_column * (32 + 4 + 16 + 2) + 80
    assert report.share == pytest.approx(per_column * 32 / report.flops)
    assert [(m.name, m.flops, m.reason, m.cure) for m in report.misses] == [
        ("own", per_column * 16, "has a forward of its own", "tx.override_matmul(), on Hopper"),
        ("small", per_column * 4, "is not converted", "tx.nn.convert(model)"),
        (
            "complex",
            per_column * 2,
            "got a tensor that our kernels do not take",
            "pass plain, dense floating tensors",
        ),
        ("", 80, "calls aten.addmv", "call tx.matmul there"),
    ]
    blocks, heading, columns, first, *_ = str(report).splitlines()
    assert blocks == "Fused: no blocks"
    assert heading.startswith("58.9% of 13,040 matrix FLOPs")
    assert columns.split() == ["module", "class", "share", "reason", "cure"]
    assert first.split()[:3] == ["own", "OwnForward", "29.4%"]


@pytest.mark.parametrize("backends", [[SDPBackend.MATH], None])
def test_attention_kernels_are_left_out(device, backends):
    layer = nn.TransformerEncoderLayer(32, 4, 128, 0, batch_first=True, device=device)
    everything = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(backends or everything):
        report = tx.nn.coverage(tx.nn.convert(layer), torch.ones(2, 9, 32, device=device))
    assert report.share == pytest.approx(2 / 3)
    assert [(m.name, m.reason) for m in report.misses] == [
        ("self_attn", "multiplies outside a linear layer")
    ]


def test_a_fused_path_that_skips_converted_layers_is_seen(device):
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True, device=device).eval()
    with torch.no_grad():
        report = tx.nn.coverage(tx.nn.convert(layer), torch.ones(2, 9, 32, device=device))
    assert report.share == 0
    assert report.flops >= 2 * 18 * 12 * 32 * 32


def test_falcon_agrees_with_the_flop_counter(device):
    model, tokens = tx.nn.convert(tiny_falcon(device)), torch.randint(99, (2, 9), device=device)
    report = tx.nn.coverage(model, tokens)
    with FlopCounterMode(display=False) as counter:
        model(tokens)
    counts = counter.get_flop_counts()["Global"]
    assert report.share * report.flops == pytest.approx(counts[torch.ops.torch_ext._gemm])
    linears = [miss for miss in report.misses if miss.kind == "FalconLinear"]
    assert sum(miss.flops for miss in linears) == counts[torch.ops.aten.mm]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_model(device):
    model = tx.nn.convert(nn.Sequential(nn.Linear(8, 24), OwnForward(24, 24)).to(device))
    model.compile(backend="aot_eager", fullgraph=True)
    report = tx.nn.coverage(model, torch.ones(5, 8, device=device))
    assert (report.flops, report.share) == (2 * 5 * 24 * 32, 0.25)


@pytest.mark.parametrize("family", [models.llama, models.phi3, models.gpt2])
def test_blocks_count_as_their_layers(device, family):
    model, tokens = models.build(family, device), models.tokens(device)
    stock = tx.nn.coverage(model, tokens, labels=tokens)
    with count_products() as products:
        tx.nn.convert(model, fuse_loss=True)(tokens, labels=tokens)
    assert (products.mlps, products.losses) == (2, 1)
    report = tx.nn.coverage(model, tokens, labels=tokens)
    assert (report.flops, report.unfused) == (stock.flops, ())
    # Rotary embeddings multiply their frequencies.
    assert {miss.name for miss in report.misses} <= {"model.rotary_emb"}


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_blocks(device):
    model = models.build(models.causal("Llama", num_hidden_layers=1), device)
    tokens = models.tokens(device)
    eager = tx.nn.coverage(tx.nn.convert(model, fuse_loss=True), tokens, labels=tokens)
    model.compile(backend="aot_eager", fullgraph=True)
    report = tx.nn.coverage(model, tokens, labels=tokens)
    assert report.share * report.flops == pytest.approx(eager.share * eager.flops)
    assert report.unfused == ()
    assert eager.summary == "Fused: 1 of 1 MLPs, 3 of 3 norms, 1 of 1 rotations, 1 of 1 losses"
    assert report.summary == (
        "Fused: 1 of 1 losses; unknown for 6 blocks (compiled, bypassed or not called)"
    )


def test_the_table_of_blocks_that_were_not_fused():
    model, tokens = tx.nn.convert(models.gpt2(), fuse_loss=True), models.tokens("cpu")
    model.transformer.h[1].mlp.c_fc.register_forward_hook(lambda *_: None)
    report = tx.nn.coverage(model, tokens)
    assert [(x.name, x.block) for x in report.fused] == [("transformer.h.0.mlp", "MLP")]
    assert str(report).splitlines() == [
        "Fused: 1 of 2 MLPs, 0 of 1 losses",
        "module               class            not fused  reason               cure",
        "(model)              GPT2LMHeadModel  loss       got no labels        pass labels",
        "transformer.h.1      GPT2Block        layer      mlp.c_fc has a hook  remove the hook",
        "transformer.h.1.mlp  GPT2MLP          MLP        c_fc has a hook      remove the hook",
        f"100.0% of {report.flops:,} matrix FLOPs reach torch_ext",
    ]


def test_no_products_a_failing_model_and_bad_calls():
    assert tx.nn.coverage(nn.ReLU(), torch.ones(3)).share == 1
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        tx.nn.coverage(nn.Linear(4, 4), torch.ones(2, 3))
    assert not nn.modules.module._global_forward_hooks
    with pytest.raises(TypeError, match=r"expected model to be a torch\.nn\.Module, got list"):
        tx.nn.coverage([])
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="no profiler to be running"):
        tx.nn.coverage(nn.ReLU(), torch.ones(3))
