"""The table that ``convert``, ``revert`` and ``coverage`` walk."""

import torch

from torch_ext._embedding_bag import EmbeddingBag
from torch_ext._swap.converter import Converter
from torch_ext._swap.converters.blocks import TracedConverter
from torch_ext._swap.converters.experts import ExpertAdapterConverter, ExpertsConverter
from torch_ext._swap.converters.fp8 import Fp8Converter
from torch_ext._swap.converters.layers import LayerConverter, LinearConverter
from torch_ext._swap.converters.loss import LossConverter

#: In the order in which they apply: blocks are made of converted layers, and FP8 goes by both.
#: ``_graph_layers`` adds its own once the program has imported PyTorch Geometric.
CONVERTERS: list[Converter] = [
    LinearConverter(),
    LayerConverter(torch.nn.EmbeddingBag, EmbeddingBag),
    ExpertsConverter(),
    ExpertAdapterConverter(),
    TracedConverter(),
    Fp8Converter(),
    LossConverter(),
]
