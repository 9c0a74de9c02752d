"""Fast, deterministic GEMM and reduction operators for PyTorch."""

from torch_ext import _integrations, compat, nn  # noqa: F401
from torch_ext._ops.blas import addmm, baddbmm, matmul
from torch_ext._ops.blocks import linear_cross_entropy, linear_logprobs, mlp, moe
from torch_ext._ops.catalogue import MATMUL_OPS
from torch_ext._ops.edges import empty_cache
from torch_ext._ops.override import override_matmul
from torch_ext._ops.plan import gemm_plan
from torch_ext._ops.products import gemm, grouped_gemm, linear, splitk_reduce
from torch_ext._ops.reductions import reduce, segment_expand, segment_reduce, segment_softmax
from torch_ext._ops.rows import layer_norm, rms_norm, rotary

__version__ = "0.3.0"

__all__ = [
    "MATMUL_OPS",
    "addmm",
    "baddbmm",
    "compat",
    "empty_cache",
    "gemm",
    "gemm_plan",
    "grouped_gemm",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_logprobs",
    "matmul",
    "mlp",
    "moe",
    "nn",
    "override_matmul",
    "reduce",
    "rms_norm",
    "rotary",
    "segment_expand",
    "segment_reduce",
    "segment_softmax",
    "splitk_reduce",
]
