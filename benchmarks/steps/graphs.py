"""A training step of PyTorch Geometric's GraphSAGE and GAT, on the first graph of `gather`.

The edges are unsorted. A name in brackets is a model in another setting, and no peer.
"""

import dataclasses
import gc
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Result, compare
from benchmarks.reductions.gather import SIZES, Size, make_edges
from benchmarks.steps.models import STOCK, first_steps, wall_microseconds

LAYERS, CLASSES, HEADS = 3, 40, 4


class Graph(NamedTuple):
    features: Tensor
    edges: Tensor
    labels: Tensor


def make_graph(size: Size, device: str) -> Graph:
    edges = torch.stack(make_edges(size.rows, size.segments, size.edges, size.degrees, device))
    labels = torch.randint(CLASSES, (size.rows,), device=device)
    return Graph(torch.randn(size.rows, size.width, device=device), edges, labels)


def as_matrix(graph: Graph) -> Graph:
    """A prebuilt CSR adjacency, which PyG multiplies with cuSPARSE."""
    count = len(graph.features)
    sources, targets = graph.edges[:, (graph.edges[1] * count + graph.edges[0]).argsort()]
    offsets = torch.searchsorted(targets, torch.arange(count + 1, device=targets.device))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ones = graph.features.new_ones(len(sources))
        return graph._replace(edges=torch.sparse_csr_tensor(offsets, sources, ones, (count, count)))


def with_loops(graph: Graph) -> Graph:
    """What each GAT layer would otherwise make for itself, with a synchronisation."""
    from torch_geometric.utils import add_remaining_self_loops

    edges, _ = add_remaining_self_loops(graph.edges, num_nodes=len(graph.features))
    return graph._replace(edges=edges)


def make_step(kind: str, graph: Graph, ours: bool, **options: Any) -> Callable[[], Tensor]:
    from torch_geometric import nn

    torch.manual_seed(0)
    width = graph.features.shape[1]
    make = nn.GraphSAGE if kind == "graphsage" else partial(nn.GAT, heads=HEADS)
    model = make(width, width, LAYERS, CLASSES, **options).to(graph.features.device)
    if ours:
        tx.nn.convert(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    def step() -> Tensor:
        loss = F.cross_entropy(model(graph.features, graph.edges), graph.labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def race(kind: str, graph: Graph) -> Result:
    makers = {name: partial(make_step, kind, graph, name == OURS) for name in (STOCK, OURS)}
    if kind == "graphsage":
        makers["(stock, CSR)"] = partial(make_step, kind, as_matrix(graph), False)
    else:
        looped = partial(make_step, kind, with_loops(graph), add_self_loops=False)
        makers["(loops added once)"] = partial(looped, True)
    times: dict[str, float] = {}
    losses, peaks = {}, {}
    for name, make in makers.items():
        # The sorts that ours keeps count towards its memory.
        torch.ops.torch_ext._forget_edges()
        gc.collect()
        step, (*_, losses[name]), peaks[name] = first_steps(make)
        times |= wall_microseconds({name: step}, calls=3, rounds=7)
        del step
    torch.ops.torch_ext._forget_edges()
    if not abs(losses[OURS] / losses[STOCK] - 1) < 1e-4:
        raise AssertionError(f"{kind}: the losses after three steps are {losses}")
    result = compare(kind, {name: times[name] for name in (STOCK, OURS)}, peaks)
    return dataclasses.replace(result, microseconds=times)


def results() -> Iterator[Result]:
    if importlib.util.find_spec("torch_geometric"):
        graph = make_graph(SIZES[0], "cuda")
        yield from (race(kind, graph) for kind in ("graphsage", "gat"))


FAMILIES: dict[str, Callable[[], Iterator[Result]]] = {"graphs": results}
