"""A block's rewritten graph, and what ``coverage`` learns from it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.nn import Module

from torch_ext._layers.unmet import warn_once
from torch_ext._match.calls import call_of, spelling
from torch_ext._match.graph import is_tensor
from torch_ext._match.layers import STAYS_APART, keeps_rows, layer_at
from torch_ext._match.rewriting import drop_unused_sizes, fuse_converted
from torch_ext._swap.obstacles import (
    LISTENERS,
    Obstacle,
    layer_obstacle,
    operands_of,
    report,
    unusual_operands,
)
from torch_ext._swap.refusals import modules_around
from torch_ext._swap.structure import SEEN, is_adapter, is_block, is_lora, kind_of, layers_of
from torch_ext._swap.tracer import Capture
from torch_ext._swap.traces import Call

_AS_IT_IS = "none: it runs step by step"


def _why_no_mlp(module: Module, steps: Sequence[str], found: Sequence[Obstacle]) -> Obstacle:
    for name, given in layers_of(module).items():
        layer = given.get_submodule("base_layer") if is_lora(given) else given
        if hasattr(layer, "quant_state"):
            continue
        if (obstacle := layer_obstacle(layer, name)) is not None:
            return obstacle
        if operands_of(layer) is None:
            return unusual_operands(name)
    if found:
        return found[0]
    between = ", ".join(steps) or "nothing"
    return Obstacle(f"computes {between} between its layers", "call tx.mlp if that is an MLP")


def _between_layers(nodes: list[Node]) -> list[str]:
    products = [node for node in nodes if layer_at(node)]
    inside = [node for node in nodes if products and products[0] < node < products[-1]]
    steps = [x for x in inside if is_tensor(x) and x not in products and not keeps_rows(x)]
    return [call_of(node).name or spelling(node) or node.name for node in steps]


class _InScopes(Interpreter):
    """Tells the listeners which module each step belongs to."""

    def __init__(self, trace: "Trace", owner: Module) -> None:
        super().__init__(trace.graph)
        self.trace, self.owner, self.extra_traceback = trace, owner, False

    def run_node(self, node: Node) -> Any:
        with LISTENERS[-1].scope(self.owner.get_submodule(self.trace.path_of([node]))):
            return super().run_node(node)


class Trace(Capture):
    def __init__(self, call: Call, inner: Sequence[Module]) -> None:
        self._paths = {id(each): name for name, each in call.module.named_modules()}
        self._apart = {
            name
            for name, each in call.module.named_modules()
            if is_adapter(each) and not is_lora(each)
        }
        super().__init__(call, inner)
        self.has_results = bool(self.graph.graph.output_node().all_input_nodes)

    def path_of(self, nodes: Iterable[Node]) -> str:
        """Of the innermost module that ran them all."""
        stacks = [*map(modules_around, nodes)]
        shared = [key for key in stacks[0] if all(key in stack for stack in stacks)]
        return next((self._paths[key] for key in reversed(shared) if key in self._paths), "")

    def prepare(self, graph: GraphModule) -> None:
        members = defaultdict(list)
        for node in graph.graph.nodes:
            parts = self.path_of([node]).split(".")
            for path in {".".join(parts[:end]) for end in range(len(parts) + 1)}:
                members[path].append(node)
                if path in self._apart:
                    node.meta[STAYS_APART] = True
        self._steps = {path: _between_layers(nodes) for path, nodes in members.items()}
        self._verdicts = [
            (self.path_of(block.sites), block.kind, reason and Obstacle(reason, _AS_IT_IS))
            for block, reason in fuse_converted(graph, is_eager=not torch.compiler.is_exporting())
        ]
        drop_unused_sizes(graph)

    def _report(self, module: Module) -> None:
        explained = set()
        for path, kind, obstacle in self._verdicts:
            if not obstacle:
                report(module.get_submodule(path), kind, None)
                explained.add((path, kind))
        for path, steps in self._steps.items():
            if is_block(inner := module.get_submodule(path)):
                report(inner, SEEN, None)
                if kind_of(inner) == "MLP" and (path, "MLP") not in explained:
                    found = [x for *key, x in self._verdicts if key == [path, "MLP"] and x]
                    report(inner, "MLP", _why_no_mlp(inner, steps, found))
                    explained.add((path, "MLP"))
        for path, kind, obstacle in self._verdicts:
            if obstacle and (path, kind) not in explained:
                report(module.get_submodule(path), kind, obstacle)

    def has_fused(self, kind: str) -> bool:
        return any(each == kind and not x for _, each, x in self._verdicts)

    def why_unfused(self, kind: str) -> str | None:
        return next((x.reason for _, each, x in self._verdicts if each == kind and x), None)

    def run(self, call: Call) -> Any:
        for message in self.warnings:
            warn_once(call.module, message)
        if not LISTENERS:
            return self._call(*call)
        self._report(call.module)
        return self.around(_InScopes(self, call.module).run)(*call)
