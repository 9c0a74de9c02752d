"""Sizes as nodes of Dynamo's graph, computed from its symbols, so that no guard is added."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_int
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_ext._match.graph import aten, insert, is_tensor, recorded, same_shape, value


def _is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol


class Sizes:
    """Knows the symbols that are bound before a node."""

    def __init__(self, start: Node) -> None:
        self.graph = start.graph
        # Each one's node, and its dimension if that is a tensor. Export binds them only so.
        self.sources: dict[Any, tuple[Node, int | None]] = {}
        for node in takewhile(lambda node: node is not start, self.graph.nodes):
            if _is_symbol(size := recorded(node)):
                self.sources[size.node.expr] = node, None
            elif node.op == "placeholder" and is_tensor(node) and not size.is_nested:
                for dim, each in enumerate(size.shape):
                    if _is_symbol(each):
                        self.sources.setdefault(each.node.expr, (node, dim))

    def knows(self, shape: Sequence[Any]) -> bool:
        return all(symbol in self.sources for symbol in free_symbols(list(shape)))

    def specialise(self, size: Any) -> None:
        """Makes it a constant, if the inputs decide it. Only this adds guards."""
        for symbol in free_symbols(size):
            node, dim = self.sources.get(symbol, (None, None))
            if node and node.op == "placeholder":
                guard_int(recorded(node) if dim is None else value(node).shape[dim])

    def _proxy(self, symbol: Any) -> Proxy:
        node, dim = self.sources[symbol]
        node = node if dim is None else insert(aten.sym_size.int, node, dim)
        return Proxy(node, GraphAppendingTracer(self.graph))

    def insert(self, size: Any) -> Any:
        """An argument with the value of a size, or of a whole shape."""
        if isinstance(size, torch.Size):
            node = self.graph.call_function(torch.Size, ([self.insert(each) for each in size],))
        elif isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        else:
            symbols = {symbol: self._proxy(symbol) for symbol in free_symbols(size)}
            result: Any = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
            node = result.node
        node.meta.setdefault("example_value", size)
        return node

    def insert_rows_like(self, rows: Node, like: Node) -> Node:
        """Gives ``rows`` the shape of ``like`` in all but the last dimension."""
        shape = torch.Size([*value(like).shape[:-1], value(rows).shape[-1]])
        if same_shape(shape, value(rows).shape):
            return rows
        return insert(torch.reshape, rows, self.insert(shape))
