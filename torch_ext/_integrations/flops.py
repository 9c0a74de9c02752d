"""Lets FlopCounterMode count our products."""

from torch.utils.flop_counter import register_flop_formula

from torch_ext._library import ops
from torch_ext._products import product_flops

register_flop_formula([ops._gemm, ops._gemm_out, ops._gemm_with_pre_activation])(
    lambda a, b, *_, **__: product_flops(a, b)
)
