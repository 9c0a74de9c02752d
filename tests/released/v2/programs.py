"""A user's code for version 0.2.0, commit 3c98be3. Each model takes an input of shape [6, 8]."""

import torch
import transformers
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch_geometric import nn as geometric
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.pytorch_utils import Conv1D

import torch_ext as tx
from torch_ext import compat


def indices(x, *values):
    return torch.tensor(values, device=x.device)


def linear():
    return nn.Sequential(tx.nn.Linear(8, 8, split_k=2), tx.nn.convert(nn.Linear(8, 4)))


def conv1d():
    layer = Conv1D(4, 8)
    nn.init.normal_(layer.bias)
    return tx.nn.convert(nn.Sequential(layer))


def subclass():
    layer = NonDynamicallyQuantizableLinear(8, 4)
    layer.note = "an attribute of the user's"
    return tx.nn.convert(nn.Sequential(layer))


def mlp():
    block = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    return tx.nn.convert(nn.Sequential(block, nn.Tanh()))


def fp8_layers():
    """One that convert chose, one that it left, and one that was built so."""
    wide = nn.Linear(2048, 2048, bias=False)
    model = nn.Sequential(wide, nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    tx.nn.convert(model, precision="fp8")
    # Pruned afterwards, which keeps the file small.
    wide.weight, wide.in_features, wide.out_features = nn.Parameter(torch.randn(8, 8)), 8, 8
    return nn.Sequential(model, tx.nn.Linear(8, 8, precision="fp8"))


def bag():
    return tx.nn.convert(nn.Sequential(nn.EmbeddingBag(9, 4, mode="sum", padding_idx=1)))


def call_bag(model, x):
    words, offsets = indices(x, 3, 1, 8, 8, 0, 2), indices(x, 0, 2, 2)
    return model[0](words, offsets, per_sample_weights=x[:, 0])


def graph_linear():
    return tx.nn.convert(nn.Sequential(geometric.Linear(8, 4)))


def graph_layers():
    return tx.nn.convert(nn.Sequential(geometric.SimpleConv("mean"), geometric.MaxAggregation()))


def call_graph_layers(model, x):
    edges = indices(x, [0, 1, 2, 5, 5, 3], [1, 1, 4, 0, 4, 3])
    return model[1](model[0](x, edges), indices(x, 0, 0, 1, 1, 1, 2))


def experts():
    config = transformers.MixtralConfig(
        hidden_size=8,
        intermediate_size=16,
        num_attention_heads=1,
        num_key_value_heads=1,
        num_local_experts=3,
        experts_implementation="eager",
    )
    module = MixtralExperts(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return tx.nn.convert(nn.Sequential(module))


def routes(x):
    return indices(x, [0, 1], [2, 0], [1, 2], [0, 2], [1, 0], [2, 1]), x[:, :2].softmax(1)


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return tx.nn.convert(nn.Sequential(transformers.LlamaForCausalLM(config)), fuse_loss=True)


def call_language_model(model, x):
    return model[0](inputs_embeds=x[None], labels=indices(x, [3, 1, 10, -100, 0, 2])).loss


class WithWeights(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"up": (16, 8), "gate": (16, 8), "down": (8, 16), "bias": (16,)}
        shapes |= {"ups": (3, 32, 8), "downs": (3, 8, 16), "biases": (3, 8)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) / 4))
        self.register_buffer("offsets", torch.tensor([0, 2, 2, 6]))
        self.register_buffer("index", torch.tensor([5, 0, 0, 3, 1, 3]))
        self.register_buffer("ids", routes(self.up)[0])


class Blocks(WithWeights):
    def forward(self, x):
        return (
            tx.mlp(x, self.up, self.down, gate=self.gate, gate_bias=self.bias, residual=x),
            tx.mlp(x, self.up, self.down, up_bias=self.bias, activation="gelu_tanh"),
            tx.moe(x, self.ids, x[:, :2], self.ups, self.downs, down_bias=self.biases),
            tx.linear_cross_entropy(x, self.up, self.index, self.bias, label_smoothing=0.1),
            tx.linear_cross_entropy(x, self.up, self.index, reduction="none", softcap=2.0),
        )


class Groups(WithWeights):
    def forward(self, x):
        weights, offsets = self.downs[..., :8], self.offsets
        return (
            tx.grouped_gemm(x, weights, x, offsets=offsets, bias=self.biases, activation="silu"),
            tx.grouped_gemm(x.T, x, offsets=offsets, alpha=self.bias[0]),
            compat.grouped_mm(x, self.downs, offs=offsets[1:]),
        )


class Gathers(WithWeights):
    def forward(self, x):
        offsets, index = self.offsets, self.index
        return (
            tx.segment_reduce(x, offsets=offsets, index=index, weights=x[:, 0]),
            tx.segment_reduce(self.up, "max", offsets=offsets, index=index, empty_value=0),
            compat.scatter(x, index, 0, dim_size=7, reduce="mean"),
            compat.scatter_softmax(x, index, 0, dim_size=6),
            compat.embedding_bag(index, self.gate, offsets[:-1]),
        )


class Fp8Layers(WithWeights):
    def forward(self, x):
        return (
            tx.linear(x, self.up, self.bias, activation="gelu", precision="fp8"),
            tx.mlp(x, self.up, self.down, gate=self.gate, precision="fp8"),
            tx.moe(x, self.ids, x[:, :2], self.ups, self.downs, precision="fp8"),
        )


class Fp8Operands(WithWeights):
    def forward(self, x):
        a, b = x.to(torch.float8_e4m3fn), self.downs.to(torch.float8_e5m2)
        options = {"a_scale": x[:, :1].abs(), "out_dtype": torch.float32}
        return (
            tx.gemm(a, b[0], b_scale=self.bias[None], **options),
            tx.grouped_gemm(a, b, offsets=self.offsets, **options),
        )


def gradients_of(cls):
    class Gradients(cls):
        @torch.enable_grad()
        def forward(self, x):
            x = x.detach().requires_grad_()
            total = sum(result.sin().sum() for result in super().forward(x))
            found = torch.autograd.grad(total, [x, *self.parameters()], allow_unused=True)
            return tuple(gradient for gradient in found if gradient is not None)

    return Gradients


PICKLED = {
    build.__name__: build
    for build in [
        *(linear, conv1d, subclass, mlp, fp8_layers, bag),
        *(graph_linear, graph_layers, experts, language_model),
    ]
}
CALLS = {
    "bag": call_bag,
    "graph_layers": call_graph_layers,
    "experts": lambda model, x: model[0](x, *routes(x)),
    "language_model": call_language_model,
}
_FORWARD = {"blocks": Blocks, "groups": Groups, "gathers": Gathers, "fp8_blocks": Fp8Layers}
_BACKWARD = {f"{name}_gradients": gradients_of(cls) for name, cls in _FORWARD.items()}
EXPORTED = _FORWARD | _BACKWARD | {"fp8_operands": Fp8Operands}
# Export sees a backward pass, and its operators, only once make_fx has traced it.
TRACED_FIRST = list(_BACKWARD)
