"""Joins converted layers that share their input, as q, k and v do."""

import logging
import operator
from collections import defaultdict

from torch.fx import Graph, Node

from torch_ext._library import ops
from torch_ext._match import graph as graphs
from torch_ext._match.calls import call_of
from torch_ext._match.effects import first_writer
from torch_ext._match.graph import insert, steps_from, value
from torch_ext._match.layers import layer_at
from torch_ext._match.steps import change_of_state, hand_over, in_place_of

logger = logging.getLogger("torch_ext")
_MOST = 3


def _operands(products: list[Node], name: str) -> list[Node | None]:
    found = [call_of(product).arguments[name] for product in products]
    return found + [None] * (_MOST - len(found))


def _can_join(products: list[Node]) -> bool:
    """They become one autograd node, which heads with separate backward passes could not share."""
    first, *_, last = products
    operands = [each for product in products for each in product.all_input_nodes]
    meet = set.intersection(*map(steps_from, products)) - {first.graph.output_node()}
    is_disturbed = change_of_state(products) or first_writer(first, last, operands)
    return bool(meet) and not is_disturbed and all(each < first for each in operands)


def _join(products: list[Node]) -> None:
    input, weights = call_of(products[0]).input, _operands(products, "weight")
    with in_place_of(products[0]):
        joined = insert(ops._projections.default, input, *weights, *_operands(products, "bias"))
        results = [insert(operator.getitem, joined, index) for index in range(len(products))]
    for product, result in zip(products, results, strict=True):
        hand_over(product, result)
        product.graph.erase_node(product)
    logger.info("joined %d projections of %s", len(products), list(value(input).shape))


def join_projections(graph: Graph) -> None:
    groups = defaultdict(list)
    for node in graph.nodes:
        if call_of(node).name == "_linear" and (layer := layer_at(node)):
            x = value(layer.input)
            if x.requires_grad and x.dim() > 1 and graphs.is_on_gpu(layer.input):
                groups[layer.input, value(layer.matrix).dtype, layer.dtype].append(node)
    for group in groups.values():
        for products in (group[start : start + _MOST] for start in range(0, len(group), _MOST)):
            if len(products) > 1 and _can_join(products):
                _join(products)
