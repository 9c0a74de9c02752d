"""Sizes as nodes of Dynamo's graph, computed from its symbols, so that no guard is added."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_ext._match.graph import insert, recorded, same_shape, value


class Sizes:
    """Knows the symbols that are bound before a node."""

    def __init__(self, start: Node) -> None:
        self.graph = start.graph
        tracer = GraphAppendingTracer(self.graph)
        self.symbols = {
            size.node.expr: Proxy(node, tracer)
            for node in takewhile(lambda node: node is not start, self.graph.nodes)
            if isinstance(size := recorded(node), torch.SymInt) and size.node.expr.is_Symbol
        }

    def knows(self, shape: Sequence[Any]) -> bool:
        return all(symbol in self.symbols for symbol in free_symbols(list(shape)))

    def insert(self, size: Any) -> Any:
        """An argument with the value of a size, or of a whole shape."""
        if isinstance(size, torch.Size):
            node = self.graph.call_function(torch.Size, ([self.insert(each) for each in size],))
        elif isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        else:
            result: Any = sympy_interp(PythonReferenceAnalysis, self.symbols, size.node.expr)
            node = result.node
        node.meta.setdefault("example_value", size)
        return node

    def insert_rows_like(self, rows: Node, like: Node) -> Node:
        """Gives ``rows`` the shape of ``like`` in all but the last dimension."""
        shape = torch.Size([*value(like).shape[:-1], value(rows).shape[-1]])
        if same_shape(shape, value(rows).shape):
            return rows
        return insert(torch.reshape, rows, self.insert(shape))
