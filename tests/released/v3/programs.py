"""A user's code for what version 0.3.0 adds. Each model takes an input of shape [6, 8]."""

import peft
import torch
import transformers
from torch import nn

import torch_ext as tx
from torch_ext import compat


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    )


def decoder():
    return tx.nn.convert(nn.Sequential(llama()), fuse_loss=True)


def call_decoder(model, x):
    labels = torch.tensor([[3, 1, 10, -100, 0, 2]], device=x.device)
    return model[0](inputs_embeds=x[None], labels=labels).loss


def adapted():
    block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    return tx.nn.convert(nn.Sequential(peft.inject_adapter_in_model(config, block)))


def sparse_bag():
    return tx.nn.convert(nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True)))


def call_sparse_bag(model, x):
    return model[0](torch.tensor([[3, 1, 8], [8, 0, 2]], device=x.device))


class WithWeights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"up": (16, 8), "gate": (16, 8), "down": (8, 16), "scale": (8,), "bias": (8,)}
        shapes |= {"a": (2, 8), "b": (16, 2), "ups": (3, 32, 8), "downs": (3, 8, 16)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 4))
        self.register_buffer("angles", torch.randn(6, 4))
        self.register_buffer("index", torch.tensor([5, 0, 0, 3, 1, 3]))
        self.register_buffer("ids", torch.tensor([[0, 1], [2, 0], [1, 2]] * 2))


class Rows(WithWeights):
    def forward(self, x):
        return (
            tx.rms_norm(x, self.scale, offset=1.0),
            *tx.layer_norm(x, self.scale, self.bias, residual=x.cos()),
            tx.rotary(x, self.angles.cos(), self.angles.sin(), interleaved=True),
        )


class Blocks(WithWeights):
    def forward(self, x):
        clamp = {"limit": 0.5, "up_offset": 1.0, "activation": "quick_gelu"}
        found = tx.linear_logprobs(x, self.up, self.index, temperature=0.7, statistics=True)
        return (
            tx.linear(x, self.up, activation="relu2", lora=(self.a, self.b, 0.5)),
            tx.mlp(x, self.up, self.down, gate=self.gate, **clamp),
            tx.moe(x, self.ids, x[:, :2], self.ups, self.downs, interleaved=True, **clamp),
            found.logprobs,
            found.entropy,
            compat.scatter_log_softmax(x, self.index, 0, dim_size=6),
        )


class Fp8Blocks(WithWeights):
    def forward(self, x):
        return (tx.mlp(x, self.up, self.down, gate=self.gate, precision="fp8"),)


def gradients_of(cls):
    class Gradients(cls):
        @torch.enable_grad()
        def forward(self, x):
            x = x.detach().requires_grad_()
            total = sum(result.sin().sum() for result in super().forward(x))
            found = torch.autograd.grad(total, [x, *self.parameters()], allow_unused=True)
            return tuple(gradient for gradient in found if gradient is not None)

    return Gradients


PICKLED = {build.__name__: build for build in (decoder, adapted, sparse_bag)}
CALLS = {"decoder": call_decoder, "sparse_bag": call_sparse_bag}
_FORWARD = {"rows": Rows, "blocks": Blocks, "fp8_blocks": Fp8Blocks}
_BACKWARD = {f"{name}_gradients": gradients_of(cls) for name, cls in _FORWARD.items()}
EXPORTED = _FORWARD | _BACKWARD
# Export sees a backward pass, and its operators, only once make_fx has traced it.
TRACED_FIRST = list(_BACKWARD)
