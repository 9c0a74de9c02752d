"""Hugging Face's Conv1D on our kernels. Pickled models name this module."""

from torch import Tensor
from transformers import pytorch_utils

from torch_ext._blas import is_supported
from torch_ext._products import gemm


class Conv1D(pytorch_utils.Conv1D):
    """A linear layer with a weight of shape ``[in, out]``. PEFT needs it to stay a Conv1D."""

    def forward(self, x: Tensor) -> Tensor:
        if not (is_supported(x) and is_supported(self.weight)) or x.dim() < 2:
            result: Tensor = super().forward(x)
            return result
        return gemm(x, self.weight, bias=self.bias)
