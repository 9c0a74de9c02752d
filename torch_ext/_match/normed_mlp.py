"""Joins an MLP in FP8 with the norm before it, which then quantises its own result."""

import logging
import operator

from torch.fx import Graph, Node

from torch_ext._library import ops
from torch_ext._match import graph as graphs
from torch_ext._match.calls import value_readers
from torch_ext._match.effects import first_writer
from torch_ext._match.graph import recorded, value
from torch_ext._match.layers import PRODUCT_DTYPE
from torch_ext._match.sizes import Sizes
from torch_ext._match.steps import change_of_state, detach_metadata_readers, hand_over, in_place_of

logger = logging.getLogger("torch_ext")
# What _normed_mlp calls the arguments of _norm after its input.
_OF_NORM = [
    "norm_weight",
    "norm_bias",
    "addend",
    "eps",
    "offset",
    "centers",
    "skips",
    "copies",
    "dtype",
]


def _join(mlp: Node, norm: Node) -> None:
    """The norm moves to the MLP's place."""
    rows, *seconds = sorted(norm.users, key=lambda each: each.args[1] != 0)
    others = [*mlp.args[1:], *(x for name, x in mlp.kwargs.items() if name != "residual")]
    is_own = value_readers(rows) == [mlp] and mlp.kwargs["residual"] is not rows
    if not is_own or any(each in others for each in norm.users):
        return
    if any(reader < mlp for each in seconds for reader in value_readers(each)):
        return
    if norm.args[-1] != mlp.meta[PRODUCT_DTYPE] or not Sizes(norm).knows(value(rows).shape):
        return
    if change_of_state([norm, mlp]) or first_writer(norm, mlp, norm.all_input_nodes):
        return
    detach_metadata_readers([rows, *seconds], Sizes(norm))
    options = dict(mlp.kwargs) | dict(zip(_OF_NORM, norm.args[1:], strict=True))
    if options["residual"] in seconds:
        options |= {"residual": None, "adds_second": True}
    graph, results = mlp.graph, [mlp, *seconds]
    with in_place_of(mlp):
        joined = graph.call_function(
            ops._normed_mlp.default, (norm.args[0], *mlp.args[1:]), options
        )
        joined.meta["example_value"] = [*map(recorded, results)]
        for index, old in enumerate(results):
            hand_over(old, graph.call_function(operator.getitem, (joined, index)))
    logger.info("joined an MLP in FP8 with [its norm]")
    for node in (mlp, rows, *seconds, norm):
        graph.erase_node(node)


def join_norms_with_mlps(graph: Graph) -> None:
    for mlp in graph.find_nodes(op="call_function", target=ops.mlp.default):
        rows = mlp.args[0]
        if mlp.kwargs.get("precision") and rows.target is operator.getitem and rows.args[1] == 0:
            is_fused = PRODUCT_DTYPE in mlp.meta and graphs.is_on_gpu(rows)
            if is_fused and rows.args[0].target is ops._norm.default:
                _join(mlp, rows.args[0])
