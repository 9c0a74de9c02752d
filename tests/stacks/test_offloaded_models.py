"""A Llama whose weights accelerate keeps on the CPU or on disk, converted and reverted."""

import copy

import accelerate
import pytest
import torch

import torch_ext as tx
from tests.helpers import models
from tests.helpers.products import count_products
from tests.helpers.support import assert_as_accurate


def device_map(device):
    resident = ["model.embed_tokens", "model.rotary_emb", "model.norm"]
    places = dict.fromkeys(resident, 0 if device == "cuda" else "cpu")
    return places | {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}


def cpu_offload(model, device, folder):
    return accelerate.cpu_offload(model, torch.device(device))


def dispatch_model(model, device, folder):
    return accelerate.dispatch_model(model, device_map(device), offload_dir=folder)


def from_pretrained(model, device, folder):
    model.save_pretrained(folder / "saved")
    return type(model).from_pretrained(
        folder / "saved", device_map=device_map(device), offload_folder=folder / "offloaded"
    )


@pytest.mark.parametrize(
    ("offload", "convert_first"),
    [
        (cpu_offload, True),
        (cpu_offload, False),
        (dispatch_model, True),
        (dispatch_model, False),
        (from_pretrained, False),
    ],
)
@torch.no_grad()
def test_convert_and_revert(device, offload, convert_first, tmp_path):
    stock, tokens = models.build(models.llama, "cpu").eval(), models.tokens(device)
    model = copy.deepcopy(stock)
    if convert_first:
        model = offload(tx.nn.convert(model, fuse_loss=True), device, tmp_path)
    else:
        model = tx.nn.convert(offload(model, device, tmp_path), fuse_loss=True)
    expected = {"logits": stock.to(device)(tokens).logits}
    exact = {"logits": stock.double()(tokens).logits}

    def check(layers_on_our_kernels):
        with count_products() as products:
            actual = {"logits": model(tokens).logits}
        assert products.count + 3 * products.mlps == layers_on_our_kernels
        assert model.lm_head.weight.is_meta
        assert_as_accurate(actual, expected, exact, torch.float32)

    check(models.count_layers(stock))
    with pytest.warns(UserWarning, match="fuse_loss=True is not honoured"):
        head = tx.nn.coverage(model.train(), tokens, labels=tokens).unfused[0]
    assert (head.block, head.reason) == ("loss", "lm_head has a wrapped or replaced forward")
    tx.nn.revert(model)
    check(0)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
