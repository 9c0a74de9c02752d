"""What convert joins around the layers that share an input, and what it must leave."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ext as tx
from tests.helpers import lowering, models
from tests.helpers.models import PRECISIONS
from tests.helpers.support import assert_as_accurate

pytestmark = pytest.mark.usefixtures("rewrites_of_a_gpu")


@pytest.fixture
def joined():
    with lowering.projections() as entries:
        yield lambda: set(entries)


def adapted():
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(models.llama(), peft.LoraConfig(r=4, **options))


ROTATED = "[norm, one launch, rotation]"
NORMALISED = "[norm, one launch, norm of heads, rotation]"
FAMILIES = [
    (models.causal("Qwen2"), ROTATED),
    (models.causal("Qwen3", head_dim=16), NORMALISED),
    (models.causal("Glm4", head_dim=16), ROTATED),
    (models.causal("Cohere"), "[one launch, rotation]"),
    (models.causal("Olmo2"), "[one launch]"),
    (models.phi3, "[norm]"),
    (models.bert, "[one launch]"),
    (adapted, ROTATED),
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("family", "features"), FAMILIES)
def test_in_a_model(device, family, features, precision, joined):
    stored, computed = PRECISIONS[precision]
    stock, tokens = models.build(family, device).to(stored), models.tokens(device)
    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()

    def step(model, autocasts=precision == "autocast"):
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        grads = {name: x for name, x in models.gradients(model).items() if x is not None}
        return {"loss": loss.detach(), **grads}

    assert_as_accurate(step(ours), step(stock), step(exact, False), computed)
    assert features in joined()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_padding_and_the_cache_under_autocast(device, attention, joined):
    stock, tokens = models.build(FAMILIES[1][0], device), models.tokens(device)
    stock.set_attn_implementation(attention)
    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0

    def forward(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not exact):
            output = model(tokens, attention_mask=mask, use_cache=True)
        return [output.logits, *(x for layer in output.past_key_values for x in layer[:2])]

    assert_as_accurate(forward(ours), forward(stock), forward(exact), torch.bfloat16)
    assert joined() == {NORMALISED}


class Attention(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.weight, self.formula = nn.Parameter(torch.randn(8)), formula

    def forward(self, x, cos, sin):
        q, k, v = (layer(x).view(*x.shape[:2], 2, 8) for layer in (self.q, self.k, self.v))
        return self.formula(self, q, k, v, cos, sin)


def turn(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def rms(m, x, eps=1e-6):
    return m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))


def own(m, x):
    return F.rms_norm(x, (8,), m.weight, 1e-6)


def attend(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).contiguous()


def usual(m, q, k, v, cos, sin):
    return attend(turn(rms(m, q), cos, sin), turn(rms(m, k), cos, sin), v)


def writes_to_v(m, q, k, v, cos, sin):
    return usual(m, q, k, v.mul_(2), cos, sin)


def writes_to_a_table(m, q, k, v, cos, sin):
    cos = cos * 1.5
    q = turn(q, cos.detach(), sin).detach()
    return attend(q, turn(k, cos.mul_(2), sin), v)


def drops(m, q, k, v, cos, sin):
    """The joined halves come first, and give the sum their order in memory."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    q, k = (torch.cat([-x[..., 4:], x[..., :4]], -1) * sin[:, 0] + x * cos[:, 0] for x in (q, k))
    return F.dropout(F.scaled_dot_product_attention(q, k, v), 0.3).contiguous()


ALL, CUT, APART = "[one launch, norm of heads, rotation]", "[one launch]", "[]"
NORM_ALONE = "[one launch, norm of heads]"
ATTENTIONS = {
    "usual": (usual, ALL),
    "PyTorch's norm": (lambda m, q, k, v, *_: attend(own(m, q), own(m, k), v), NORM_ALONE),
    "v is the query": (lambda m, q, k, v, *x: usual(m, v, k, q, *x), ALL),
    "only q turns": (lambda m, q, k, v, *x: attend(turn(q, *x), k, v), CUT),
    "v turns too": (lambda m, q, k, v, *x: attend(*(turn(y, *x) for y in (q, k, v))), CUT),
    "other tables": (lambda m, q, k, v, c, s: attend(turn(q, c, s), turn(k, s, c), v), CUT),
    "another eps": (lambda m, q, k, v, *_: attend(rms(m, q), rms(m, k, 0.5), v), CUT),
    "tables that learn": (lambda m, q, k, v, c, s: usual(m, q, k, v, c * m.weight, s), CUT),
    "a view of all rows": (lambda m, q, k, v, *x: usual(m, q, k, v.view(-1).view_as(v), *x), APART),
    "v is returned": (lambda m, q, k, v, *x: (usual(m, q, k, v, *x), v), APART),
    "a dropout after another order": (drops, CUT),
    "writes to v": (writes_to_v, APART),
    "writes to a table": (writes_to_a_table, APART),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_an_attention_of_a_script(device, name, joined):
    formula, features = ATTENTIONS[name]
    stock = Attention(formula).to(device, torch.float64)
    x = torch.randn(3, 5, 16, device=device).double().requires_grad_()
    tables = [torch.randn(5, 1, 8, device=device).double() for _ in range(2)]

    def step(model):
        torch.manual_seed(1)
        results = torch.utils._pytree.tree_leaves(model(x, *tables))
        loss = sum(y.view(-1).sin().sum() for y in results)
        return results, torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True)

    torch.testing.assert_close(step(tx.nn.convert(copy.deepcopy(stock))), step(stock))
    assert joined() == {features}


class Pruning(Attention):
    def forward(self, x, kept):
        return super().forward(x[:, kept], None, None)


def test_a_length_that_depends_on_data(device, joined):
    stock = Pruning(lambda m, q, k, v, *_: rms(m, q) @ rms(m, k).mT @ v).to(device).double()
    x, kept = torch.randn(3, 5, 16, device=device).double(), torch.arange(5, device=device) != 1
    torch.testing.assert_close(tx.nn.convert(copy.deepcopy(stock))(x, kept), stock(x, kept))
    assert joined() == {NORM_ALONE}


def test_the_caller_changes_what_autocast_copied(cuda):
    stock = Heads(lambda m, x: m.a(y := F.layer_norm(x, (8,))) * m.b(y)).to(cuda)
    x = torch.randn(5, 8, device=cuda).bfloat16().requires_grad_()

    def gradient(model, x):
        stream = x.clone()
        with torch.autocast(cuda, torch.bfloat16):
            stream += model(stream)
        return torch.autograd.grad(stream.sum(), x)

    ours, exact = tx.nn.convert(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    wide = x.double()
    wanted = torch.autograd.grad((wide + exact(wide)).sum(), wide)
    assert_as_accurate(gradient(ours, x), gradient(stock, x), wanted, torch.bfloat16)


class Heads(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.formula = nn.Linear(8, 8), nn.Linear(8, 8), formula

    def forward(self, x):
        return self.formula(self, x)


def changes_between(m, x):
    x = x * 2
    first = m.a(x)
    return first * m.b(x.add_(1))


@pytest.mark.parametrize(
    ("formula", "count"),
    [
        (lambda m, x: (m.a(x) * m.b(x),), 1),
        (lambda m, x: (m.a(x).mul_(2) + m.b(x),), 1),
        (lambda m, x: (m.a(x), m.b(x)), 0),
        (lambda m, x: (changes_between(m, x),), 0),
    ],
)
def test_only_layers_whose_results_meet(device, formula, count, joined):
    stock = Heads(formula).to(device, torch.float64).requires_grad_(False)
    ours, x = tx.nn.convert(copy.deepcopy(stock)), torch.randn(5, 8, device=device).double()
    x.requires_grad_()
    results = [[(y, torch.autograd.grad(y.sum(), x)) for y in model(x)] for model in (ours, stock)]
    torch.testing.assert_close(*results)
    assert len(joined()) == count
