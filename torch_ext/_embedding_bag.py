"""``torch.nn.EmbeddingBag`` on our kernels. Pickled models name this module."""

import torch
from torch import Tensor

from torch_ext._ops.blas import is_supported
from torch_ext.compat._bags import embedding_bag

# Other subclasses, such as a sharded table, know only PyTorch's own operator.
_TYPES = {"NoneType", "Tensor", "Parameter", "FakeTensor", "FunctionalTensor", "NestedTensor"}


class EmbeddingBag(torch.nn.EmbeddingBag):
    """``torch.nn.EmbeddingBag`` with the same arguments, parameters and state dict."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight = self.weight
        is_served = (
            # Another tool's wrapper may hold on to this method after the layer was reverted.
            isinstance(self, EmbeddingBag)
            and all(
                type(x).__name__ in _TYPES for x in (input, weight, offsets, per_sample_weights)
            )
            and is_supported(weight)
            # There PyTorch's own is deterministic too, and faster.
            and not (self.sparse and weight.is_cpu)
        )
        return (embedding_bag if is_served else torch.nn.functional.embedding_bag)(
            input,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
