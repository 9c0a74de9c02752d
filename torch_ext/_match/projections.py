"""Joins converted layers that share their input, as q, k and v do, with the norm before them and
the work on their heads.
"""

import logging
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ext._layers.precision import SCALE_BLOCK
from torch_ext._library import ops
from torch_ext._match import graph as graphs
from torch_ext._match.calls import call_of, constant, value_readers
from torch_ext._match.draws import reorders_draws
from torch_ext._match.effects import first_writer, is_plain, tensors_of
from torch_ext._match.graph import insert, insert_permuted, recorded, steps_from, value
from torch_ext._match.heads import Branch, branches_from
from torch_ext._match.layers import STAYS_APART, adapter_arguments, is_linear_of_ours, layer_at
from torch_ext._match.layouts import hand_on_narrowed
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import (
    NEEDS_GRADIENT,
    change_of_state,
    detach_metadata_readers,
    hand_over,
    in_place_of,
)

logger = logging.getLogger("torch_ext")
_MOST = 3
_AS_ATTENTION = (0, 1, 2, 3)


@dataclass(frozen=True)
class Projections:
    #: q and k come first, if their heads are changed.
    branches: list[Branch]
    #: The results are views of one tensor.
    joins: bool
    #: The call of the norm before the layers.
    norm: Node | None

    @property
    def results(self) -> list[Node]:
        """After the layers', the norm's second result."""
        seconds = [x for x in self.norm.users if x.args[1] == 1] if self.norm else []
        return [*(each.end for each in self.branches), *seconds]

    @property
    def nodes(self) -> set[Node]:
        of_norm = [self.norm, *self.norm.users] if self.norm else []
        return {*of_norm, *(node for each in self.branches for node in each.nodes)}

    @property
    def place(self) -> Node:
        """The operator runs before this node."""
        readers = [reader for each in self.results for reader in value_readers(each)]
        return min([*readers, max(self.nodes).next])

    def _operands(self, name: str) -> list[Node | None]:
        found = [call_of(each.product).arguments[name] for each in self.branches]
        return found + [None] * (_MOST - len(found))

    def options(self) -> dict[str, Any]:
        layers = [layer_at(each.product) for each in self.branches]
        if layers[0] and layers[0].precision:
            return {"precision": layers[0].precision}
        return adapter_arguments([layer.adapter if layer else None for layer in layers])

    def is_safe(self) -> bool:
        """Autocast stands alike for all steps, since the tracer refuses a switch of it."""
        nodes, place = self.nodes, self.place
        first, last = min(nodes), max(*nodes, place)
        inputs = {each for node in nodes for each in node.all_input_nodes} - nodes
        operands = [each for each in inputs if graphs.is_tensor(each)]
        sizes = Sizes(first)
        return (
            all(each < place for each in operands)
            and all(map(is_plain, tensors_of(operands)))
            and all(sizes.knows(tensor.shape) for tensor in tensors_of(nodes))
            and not change_of_state([*nodes, place.prev])
            and not reorders_draws([each.product for each in self.branches], place)
            and not first_writer(first, last, operands)
        )

    def _insert_heads(self) -> list[Any]:
        """The operator's arguments for them."""
        q, k = self.branches[0], self.branches[:2][-1]
        tables: list[Any]
        *tables, interleaved, order = q.rotation or (None, None, False, _AS_ATTENTION)
        if order != _AS_ATTENTION:
            whole = (insert(operator.getitem, x, (None,) * (4 - value(x).dim())) for x in tables)
            tables = [insert_permuted(each, order, back=True) for each in whole]
        eps, offset = q.norm or (0.0, 0.0)
        return [q.norm_weight, k.norm_weight, *tables, q.head_size, eps, offset, interleaved]

    def replace(self) -> None:
        nodes, results, graph = self.nodes, self.results, self.place.graph
        detach_metadata_readers(nodes, Sizes(min(nodes)))
        input: Any
        input, of_norm = call_of(self.branches[0].product).input, []
        if self.norm:
            input, weight, bias, _, *options, _ = self.norm.args
            of_norm = [weight, bias, *options]
        layers = (input, *self._operands("weight"), *self._operands("bias"))
        with in_place_of(self.branches[0].product, before=self.place):
            arguments = (*layers, *self._insert_heads(), self.joins, *of_norm)
            joined = graph.call_function(ops._projections.default, arguments, self.options())
            joined.meta["example_value"] = [*map(recorded, results)]
            for index, old in enumerate(results):
                new = graph.call_function(operator.getitem, (joined, index))
                branch = self.branches[index] if index < len(self.branches) else None
                if branch and branch.head_size and branch.order != _AS_ATTENTION:
                    new = graph.call_function(torch.permute, (new, branch.order))
                hand_over(old, new)
                if branch and value(old).dtype != value(branch.product).dtype:
                    hand_on_narrowed(new, value(old).dtype)
        joined.meta[NEEDS_GRADIENT] = any(value(each).requires_grad for each in results)
        for node in sorted(nodes, reverse=True):
            graph.erase_node(node)


def _norm_before(products: list[Node]) -> Node | None:
    """Its call, if it serves only them. The operator keeps its input, and not its result."""
    result = call_of(products[0]).input
    norm = result.all_input_nodes[0] if result.target is operator.getitem else None
    if norm is None or norm.target is not ops._norm.default or result.args[1] != 0:
        return None
    is_kept = value(result).requires_grad or not any(value(x).requires_grad for x in products)
    is_own = norm.args[3] is None and set(value_readers(result)) == set(products)
    return norm if is_kept and is_own else None


def _with_heads(all_branches: list[list[Branch]]) -> Iterator[list[Branch]]:
    """With all work on the heads, then only cut into them, and then as they are."""
    longest = sorted((each[-1] for each in all_branches), key=lambda each: not each.changes)
    q, k = longest[0], longest[:2][-1]
    is_alike = q is not k and q.changes and (q.norm, q.rotation) == (k.norm, k.rotation)
    learns = q.rotation and any(value(table).requires_grad for table in q.rotation[:2])
    if is_alike and not learns and not any(each.changes for each in longest[2:]):
        yield longest
    yield [[x for x in each if not x.changes][-1] for each in all_branches]
    yield [each[0] for each in all_branches]


def _candidates(products: list[Node]) -> Iterator[Projections]:
    """The most fused comes first."""
    norms = dict.fromkeys([_norm_before(products), None])
    all_branches = [list(branches_from(product)) for product in products]
    is_fixed = all(constant(value(each).shape[-1]) for each in products)
    may_join = is_fixed and len(products) > 1 and not any(STAYS_APART in x.meta for x in products)
    for branches in _with_heads(all_branches) if may_join else ():
        is_cut_alike = len({each.head_size for each in branches}) == 1
        if is_cut_alike and all(each.may_be_view() for each in branches):
            yield from (Projections(branches, True, norm) for norm in norms)
    if is_fixed and value(call_of(products[0]).input).requires_grad:
        alone = [each[0] for each in all_branches]
        yield from (Projections(alone, False, x) for x in norms if x or len(products) > 1)


def _results_meet(products: list[Node]) -> bool:
    """They become one autograd node, which heads with separate backward passes could not share."""
    return bool(set.intersection(*map(steps_from, products)) - {products[0].graph.output_node()})


def _join(products: list[Node]) -> None:
    if _results_meet(products) and (
        found := next(filter(Projections.is_safe, _candidates(products)), None)
    ):
        q = found.branches[0]
        features = {
            "norm": found.norm,
            "one launch": found.joins,
            "norm of heads": q.norm,
            "rotation": q.rotation,
            "fp8": "precision" in found.options(),
        }
        named = ", ".join(name for name, present in features.items() if present)
        logger.info("joined %d projections with [%s]", len(products), named)
        found.replace()


def join_projections(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in graph.nodes:
        layer = layer_at(node) if is_linear_of_ours(node) else None
        if layer and value(layer.input).dim() > 1 and graphs.is_on_gpu(layer.input):
            # In FP8, a block of scales must not span two layers.
            is_alone = layer.precision and (constant(value(node).shape[-1]) or 1) % SCALE_BLOCK
            kind = value(layer.matrix).dtype, layer.dtype, layer.precision
            groups[layer.input, kind, node if is_alone else None].append(node)
    for group in groups.values():
        for start in range(0, len(group), _MOST):
            _join(group[start : start + _MOST])
