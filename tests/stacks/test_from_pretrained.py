"""Models as from_pretrained gives them: in the saved type, with its default implementations."""

import copy

import pytest
import torch

import torch_ext as tx
from tests.helpers import mixtures, models
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate

tied_llama = models.causal("Llama", tie_word_embeddings=True)
# The MLPs, the sets of experts that run as moe, and the losses that are fused.
FAMILIES = {
    models.llama: (2, 0, 1),
    models.gemma2: (2, 0, 1),
    models.gpt2: (2, 0, 1),
    models.phi3: (2, 0, 1),
    mixtures.qwen3: (0, 2, 1),
    mixtures.gpt_oss: (0, 2, 1),
    mixtures.mish: (0, 0, 1),
    models.bert: (2, 0, 0),
}


def load_twice(family, dtype, device, folder):
    """Neither is a copy, which would lose what loading has bound to the model."""
    initial = models.build(family, "cpu").to(dtype)
    pair = [models.reloaded(initial, folder / name).to(device) for name in ("ours", "stock")]
    for experts in (experts for model in pair for experts in mixtures.experts_of(model)):
        experts.register_forward_pre_hook(mixtures.fixed_routes)
    return pair


def in_fp64(model):
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")  # The others have no fp64.
    return exact


@pytest.mark.filterwarnings("ignore:torch_ext. fuse_loss=True is not honoured for Bert")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step(device, family, tmp_path):
    ours, stock = load_twice(family, torch.bfloat16, device, tmp_path)
    tokens = models.tokens(device)
    tx.nn.convert(ours, fuse_loss=True)
    assert ours.dtype == torch.bfloat16 and ours(tokens, labels=tokens).logits is not None
    exact = models.loss_and_gradients(in_fp64(stock).train(), tokens)
    with count_products() as products:
        actual = models.loss_and_gradients(ours.train(), tokens)
    assert (products.mlps, products.mixtures, products.losses) == FAMILIES[family]
    expected = models.loss_and_gradients(stock.train(), tokens)
    assert_as_accurate(actual, expected, exact, torch.bfloat16)
    misses = tx.nn.coverage(ours, tokens, labels=tokens).misses
    assert not [miss for miss in misses if miss.kind.endswith(("Linear", "Conv1D", "Experts"))]


@pytest.mark.parametrize("family", [tied_llama, mixtures.qwen3])
def test_generate_save_and_revert(device, family, tmp_path):
    ours, stock = load_twice(family, torch.float32, device, tmp_path)
    default, classes = ours.get_experts_implementation(), list(map(type, ours.modules()))
    tx.nn.convert(ours, fuse_loss=True)
    again = models.reloaded(ours, tmp_path / "again").to(device)
    torch.testing.assert_close(again.state_dict(), stock.state_dict(), rtol=0, atol=0)
    stock.set_experts_implementation("eager")
    products = models.assert_generates_alike(ours, stock, beams=1)
    assert products.mlps + products.mixtures == 2 * 4
    assert list(map(type, tx.nn.revert(ours).modules())) == classes
    assert ours.get_experts_implementation() == default
