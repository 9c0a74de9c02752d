"""Replaces ATen's grouped products with ours."""

import logging
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from torch_ext._library import ops
from torch_ext._match.graph import aten, insert, same_shape, value
from torch_ext._ops.devices import can

logger = logging.getLogger("torch_ext")


def _transposed(node: Node) -> Node:
    *batch, rows, cols = range(value(node).dim())
    return insert(aten.permute.default, node, [*batch, cols, rows])


def _product(a: Node, b: Node, ends: Node | None, dtype: torch.dtype) -> Node:
    epilogue = (None, None, None, None, 1.0, 1.0, dtype)
    if ends is None:
        return insert(ops._gemm.default, a, b, *epilogue, None, None)
    if value(a).dim() == 3:
        by_columns = _transposed(_product(_transposed(b), _transposed(a), ends, dtype))
        return insert(aten.clone.default, by_columns, memory_format=torch.contiguous_format)
    offsets = insert(aten.constant_pad_nd.default, ends, [1, 0], 0)
    return insert(ops._grouped_gemm.default, a, b, *epilogue, None, offsets)


def lower_grouped_products(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        given: Any = dict(zip(["a", "b", "offs", "bias"], node.args, strict=False)) | node.kwargs
        a, b = value(given["a"]), value(given["b"])
        is_plain = given.get("bias") is None and same_shape(a.shape[-1:], b.shape[-2:-1])
        # Off Hopper ours synchronises, where PyTorch's may not.
        if not is_plain or not can(a.device, "multiply", a.dtype):
            logger.info("left %s of %s to Inductor", node.target, a.dtype)
            continue
        with V.fake_mode, graph.inserting_before(node):
            ours = _product(given["a"], given["b"], given.get("offs"), value(node).dtype)
        ours.meta = node.meta | ours.meta
        node.replace_all_uses_with(ours)
        graph.erase_node(node)
        logger.info("lowered %s %s @ %s with []", node.target, list(a.shape), list(b.shape))
