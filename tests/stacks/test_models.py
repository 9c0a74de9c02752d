"""Converted Hugging Face and timm models beside the stock ones, both judged against fp64."""

import copy

import pytest
import torch
import transformers

import torch_ext as tx
from tests.helpers import models
from tests.helpers.models import PRECISIONS
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate


def enable_checkpointing(model, reentrant, monkeypatch):
    if not isinstance(model, transformers.PreTrainedModel):
        monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
        model.set_grad_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})


# cuDNN would round the patches to tf32, which hides every smaller error.
@torch.backends.cudnn.flags(enabled=False)
def training_step(model, images, tokens, autocast):
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        if not isinstance(model, transformers.PreTrainedModel):
            logits = model(images.to(model.head.weight.dtype))
            loss = torch.nn.functional.cross_entropy(logits, tokens[:, 0])
        else:
            output = model(tokens, labels=tokens)
            logits, loss = output.logits, output.loss
    loss.backward()
    return {"logits": logits, "loss": loss, **models.gradients(model)}


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("family", "mlps"),
    [(models.llama, 2), (models.qwen_moe, 2), (models.bert, 2), (models.t5, 4), (models.vit, 2)],
)
def test_outputs_and_every_gradient(device, family, mlps, precision, checkpointing, monkeypatch):
    stored, computed = PRECISIONS[precision]
    stock = models.build(family, device).to(stored)
    exact, ours = copy.deepcopy(stock).double(), tx.nn.convert(copy.deepcopy(stock))
    if checkpointing:
        for model in (stock, ours):
            enable_checkpointing(model, checkpointing == "reentrant", monkeypatch)
    batch = torch.randn(4, 3, 16, 16, device=device).to(stored), models.tokens(device)
    with count_products() as products:
        actual = training_step(ours, *batch, precision == "autocast")
    assert products.mlps == (2 * mlps if checkpointing else mlps)
    # A product and its two gradients for each layer, and more if some are recomputed.
    once = 3 * models.count_layers_outside_mlps(stock, mlps)
    if checkpointing:
        assert products.count > once - products.joined
    else:
        # The backward pass of an MLP may call the same operator, twice for each of three layers.
        assert once - 2 * products.joined <= products.count <= once + 6 * mlps
    expected = training_step(stock, *batch, precision == "autocast")
    assert_as_accurate(actual, expected, training_step(exact, *batch, False), computed)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("family", [models.llama, models.qwen_moe, models.t5])
def test_generate(device, family, beams):
    stock = models.build(family, device).eval()
    products = models.assert_generates_alike(tx.nn.convert(copy.deepcopy(stock)), stock, beams)
    assert products.count > models.count_layers(stock)
