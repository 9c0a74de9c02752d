"""A sample of checks/architectures.py, which converts every causal architecture."""

import pytest
import torch

import torch_ext as tx
from checks import architectures

DENSE, MIXTURE = {"MLP", "norm", "rotation", "loss"}, {"experts", "norm", "rotation", "loss"}
SAMPLE = {
    **dict.fromkeys(["cohere", "gemma3_text", "glm4", "granite", "mistral", "olmo2"], DENSE),
    **dict.fromkeys(["mixtral", "qwen3_moe"], MIXTURE),
    "gpt_neox": {"MLP", "rotation", "loss"},
    "bloom": {"loss"},
}


@pytest.mark.parametrize("name", SAMPLE)
def test_the_loss_and_each_gradient(device, name):
    outcome = architectures.check(name, device)
    assert outcome.verdict == "right", outcome.remark
    # PyTorch's own LayerNorm gives way only on a GPU.
    assert (
        SAMPLE[name]
        <= set(outcome.fused)
        <= SAMPLE[name] | ({"norm"} if device == "cuda" else set())
    )


def test_one_wrong_gradient_is_found(monkeypatch):
    def convert(model, **options):
        model.model.layers[1].input_layernorm.weight.register_hook(lambda grad: grad * 1.01)

    monkeypatch.setattr(tx.nn, "convert", convert)
    verdict, remark, _ = architectures.check("llama")
    assert (verdict, remark.split()[0]) == ("wrong", "model.layers.1.input_layernorm.weight")


def test_a_converted_model_that_raises_is_found(monkeypatch):
    monkeypatch.setattr(tx.nn, "convert", lambda model, **_: model.lm_head.to(torch.float64))
    assert architectures.check("llama").verdict == "raises"
