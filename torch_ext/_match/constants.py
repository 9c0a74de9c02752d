"""Computes, while compiling, a tensor of Dynamo's graph that depends on no input."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ext._match.calls import constant, spelling, template_of
from torch_ext._match.effects import is_plain, may_alias, subgraph_of, tensors_of, written_by
from torch_ext._match.graph import is_tensor, recorded, value


class NotConstantError(Exception):
    """Its message is the reason."""


class _OnlyRepeatable(TorchDispatchMode):
    """Stops before a random number is drawn, or memory is left as it was found."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise NotConstantError(f"it comes from {op}")
        return op(*args, **kwargs or {})


class Constants:
    """Looks out of a checkpoint, whose subgraph has only one caller, into the graph around it."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self.callers: dict[Graph, Node] = {}
        self.arguments: dict[Node, Any] = {}
        for graph in graphs:
            for node in graph.nodes:
                if node.target is tag_activation_checkpoint and (module := subgraph_of(node)):
                    self.callers[module.graph] = node
                    parameters = module.graph.find_nodes(op="placeholder")
                    self.arguments |= zip(parameters, node.args[1:], strict=True)

    def _earlier(self, node: Node) -> Iterator[Node]:
        """The latest comes first."""
        yield from (each for each in reversed(node.graph.nodes) if each < node)
        if caller := self.callers.get(node.graph):
            yield from self._earlier(caller)

    def _sources(self, node: Node) -> list[Node]:
        if constant(node) is not None:
            return []
        if node in self.arguments:
            return [self.arguments[node]]
        tensors = tensors_of([node])
        if not (spelling(node) and all(map(is_plain, tensors))):
            is_size = isinstance(recorded(node), torch.SymInt)
            raise NotConstantError(f"it depends on {'the dynamic size ' * is_size}{node}")
        if free_symbols(tensors):
            raise NotConstantError(f"it depends on the dynamic size of {node}")
        return [each for each in node.all_input_nodes if each is not template_of(node)]

    def steps(self, tensor: Node, reader: Node) -> tuple[Node, ...]:
        """In order, all that makes the tensor or writes to it before the reader sees it."""
        needed, steps = {tensor}, []
        for node in self._earlier(reader):
            if node in needed or may_alias(written_by(node), needed):
                needed.update(self._sources(node))
                steps.append(node)
        return tuple(reversed(steps))

    def _run(self, node: Node, results: dict[Node, Any]) -> Any:
        if (number := constant(node)) is not None:
            return number
        if node in self.arguments:
            return results[self.arguments[node]]
        if (template := template_of(node)) and template not in results:
            # The strides decide whether a later reshape gives a view, which can be written through.
            like, made = value(template), value(node)
            takes_shape = spelling(node).endswith(("_like", "_as"))
            layout = (made.shape, made.stride()) if takes_shape else ((), ())
            stand_in = torch.empty_strided(*layout, dtype=like.dtype, device=like.device)
            results = results | {template: stand_in}
        args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
        target: Any = node.target
        function = getattr(torch.Tensor, target) if node.op == "call_method" else target
        with _OnlyRepeatable():
            result = function(*args, **kwargs)
        if is_tensor(node) and result.dtype != value(node).dtype:
            raise NotConstantError(f"it depends on autocast at {node}")
        return result

    def compute(self, tensor: Node, steps: Iterable[Node]) -> torch.Tensor:
        results: dict[Node, Any] = {}
        with unset_fake_temporarily(), torch.no_grad():
            for node in steps:
                results[node] = self._run(node, results)
        result: torch.Tensor = results[tensor]
        return result
