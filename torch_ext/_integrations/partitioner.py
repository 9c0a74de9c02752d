"""Tells the partitioner that our products are as expensive to recompute as ATen's.

It has no interface for that, so its list is wrapped.
"""

from typing import Any

from torch._functorch import partitioners

from torch_ext._ops.catalogue import MATMUL_OPS

_default_op_list = partitioners.get_default_op_list


def _op_list() -> Any:
    kinds = _default_op_list()
    kinds.compute_intensive_ops.update(op.overloadpacket for op in MATMUL_OPS)
    return kinds


partitioners.get_default_op_list = _op_list
