"""Finds planted communities with a PyTorch Geometric model, stock and converted.

A node's own features are too noisy to name its community, but most of its neighbours share it.
"""

import argparse
import copy
import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

import torch_ext as tx

COMMUNITIES, FEATURES, DEGREE = 8, 32, 16


class Graph(NamedTuple):
    features: Tensor  # [nodes, FEATURES]
    edge_index: Tensor  # [2, edges], in no order
    labels: Tensor  # [nodes]
    known: Tensor  # The nodes to train on, and the others.
    unknown: Tensor


def planted_graph(nodes: int, device: str) -> Graph:
    """Half of the edges stay within a community. A few nodes are hubs."""
    size, pairs = nodes // COMMUNITIES, nodes * DEGREE // 2
    labels = torch.arange(size * COMMUNITIES) % COMMUNITIES
    first = torch.randint(len(labels), (pairs,))
    community = labels[first].where(torch.rand(pairs) < 0.5, torch.randint(COMMUNITIES, (pairs,)))
    second = (torch.rand(pairs) ** 2 * size).long() * COMMUNITIES + community
    edges = torch.stack([first, second])
    centres = 0.2 * torch.randn(COMMUNITIES, FEATURES)
    features = centres[labels] + torch.randn(len(labels), FEATURES)
    known, unknown = torch.randperm(len(labels)).chunk(2)
    parts = features, torch.cat([edges, edges.flip(0)], dim=1), labels, known, unknown
    return Graph(*(part.to(device) for part in parts))


class Classifier(nn.Module):
    def __init__(self, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.first = GCNConv(FEATURES, width)
        self.second = GATConv(width, width // heads, heads)
        self.third = SAGEConv(width, COMMUNITIES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        x = F.elu(self.first(x, edge_index))
        x = F.elu(self.second(x, edge_index))
        return self.third(x, edge_index)


def train(name: str, model: nn.Module, graph: Graph, steps: int) -> str:
    """Prints the accuracy on the unknown nodes, and returns a digest of the weights' bits."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        logits = model(graph.features, graph.edge_index)
        F.cross_entropy(logits[graph.known], graph.labels[graph.known]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        is_right = model(graph.features, graph.edge_index).argmax(1) == graph.labels
        bits = nn.utils.parameters_to_vector(model.parameters()).view(torch.uint8)
    digest = hashlib.sha256(bytes(bits.tolist())).hexdigest()[:16]
    print(f"{name:10} accuracy {is_right[graph.unknown].float().mean():.4f}  weights {digest}")
    return digest


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    graph, stock = planted_graph(args.nodes, args.device), Classifier().to(args.device)
    models = {"stock": stock, "converted": tx.nn.convert(copy.deepcopy(stock))}
    for name, model in models.items():
        first, second = (train(name, copy.deepcopy(model), graph, args.steps) for _ in range(2))
        print(f"{name:10} gives {'the same' if first == second else 'other'} bits on a second run")


if __name__ == "__main__":
    main()
