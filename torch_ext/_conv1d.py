"""Hugging Face's Conv1D on our kernels. Pickled models name this module."""

from torch import Tensor
from transformers import pytorch_utils

from torch_ext._layers.precision import runs_in_fp8, wants_fp8
from torch_ext._ops.blas import is_supported
from torch_ext._ops.products import gemm, linear


class Conv1D(pytorch_utils.Conv1D):
    """A linear layer with a weight of shape ``[in, out]``. PEFT needs it to stay a Conv1D."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if wants_fp8(self) and runs_in_fp8(self, x, weight):
            return linear(x, weight.T, bias, precision="fp8")
        if not (is_supported(x) and is_supported(weight)):
            # Not super(): another tool's wrapper may call this after the layer was reverted.
            result: Tensor = pytorch_utils.Conv1D.forward(self, x)
            return result
        # Only gemm lets autocast keep the cast weight, and only linear takes the rarer shapes.
        if x.dim() < 2 or (bias is not None and bias.shape != weight.shape[1:]):
            return linear(x, weight.T, bias)
        return gemm(x, weight, bias=bias)

    # Tells a block that no subclass or tool has replaced it.
    _our_forward = forward
