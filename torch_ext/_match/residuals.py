"""Moves a sum into the epilogue of the converted layer that gives one of its terms."""

import logging
from typing import Any

from torch.fx import Graph, Node

from torch_ext._library import ops
from torch_ext._match import graph as graphs
from torch_ext._match.calls import call_of, only_reader
from torch_ext._match.draws import reorders_draws
from torch_ext._match.effects import first_writer
from torch_ext._match.graph import is_dense, is_tensor, other_operand, same_shape, value
from torch_ext._match.layers import is_linear_of_ours, layer_at, onwards
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import change_of_state, detach_metadata_readers, hand_over, in_place_of
from torch_ext._ops.devices import can

logger = logging.getLogger("torch_ext")
# Where _norm takes them.
_INPUT, _RESIDUAL, _SKIPS = 0, 3, 7


def _other_term(total: Node, term: Node) -> Node | None:
    """Of a sum, or of a norm that forms one."""
    if total.target is ops._norm.default:
        terms = [total.args[_INPUT], total.args[_RESIDUAL]]
        other = terms[1 - terms.index(term)] if terms.count(term) == 1 else None
    else:
        is_sum = call_of(total).name == "add" and not call_of(total).in_place and is_dense(total)
        other = other_operand(total, term) if is_sum else None
    return other if isinstance(other, Node) and is_tensor(other) else None


def _fold(product: Node) -> None:
    path, result = onwards(product), value(product)
    total = only_reader(path[-1])
    if total is None or (residual := _other_term(total, path[-1])) is None:
        return
    # Under autocast, the gradient of a wider sum would need a pass of its own to be rounded.
    kinds = {(x.dtype, x.device) for x in map(value, (*path, residual))}
    fits = all(same_shape(value(x).shape, result.shape) for x in (*path, residual))
    if len(kinds) > 1 or not (fits and is_dense(residual) and Sizes(product).knows(result.shape)):
        return
    if change_of_state([*path, total]) or first_writer(product, total, product.all_input_nodes):
        return
    if reorders_draws([product], total):
        return
    detach_metadata_readers(path, Sizes(product))
    with in_place_of(product, before=total):
        target: Any = product.target
        input, weight, _, *others = product.args
        folded = product.graph.call_function(target, (input, weight, residual, *others))
    if total.target is ops._norm.default:
        folded.meta["example_value"] = result
        for index, argument in [(_INPUT, folded), (_RESIDUAL, None), (_SKIPS, True)]:
            total.update_arg(index, argument)
    else:
        hand_over(total, folded)
        path.append(total)
    for node in reversed(path):
        node.graph.erase_node(node)
    logger.info("added a residual in the product that gives %s", list(result.shape))


def fold_residuals(graph: Graph) -> None:
    for node in list(graph.nodes):
        layer = layer_at(node) if is_linear_of_ours(node) else None
        is_plain = layer and not layer.stays_apart and graphs.is_on_gpu(node)
        if is_plain and can(value(node).device, "multiply", value(node).dtype):
            _fold(node)
