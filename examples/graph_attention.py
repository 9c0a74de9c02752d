"""Graph attention and pooling over a ragged batch.

Each node of a random graph has one of two colours. The model learns whether a graph's edges mostly
join nodes of the same colour, which no node can tell without its neighbours.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_ext as tx


class Batch(NamedTuple):
    colours: Tensor  # [nodes]
    neighbours: Tensor  # [edges], grouped by the node that they belong to
    edge_offsets: Tensor  # [nodes + 1]
    graph_sizes: Tensor  # [graphs]
    labels: Tensor  # [graphs]


def random_batch(graphs: int, device: str) -> Batch:
    """Graphs of 8 to 200 nodes whose degrees follow a power law."""
    pairs = torch.randint(4, 101, (graphs,))
    labels = torch.randint(0, 2, (graphs,))
    nodes = 2 * int(pairs.sum())
    colours = torch.arange(nodes) % 2
    degrees = torch.rand(nodes).pow(-1 / 1.2).clamp(max=300).long()

    def for_each_edge(of_graph: Tensor) -> Tensor:
        return tx.segment_expand(tx.segment_expand(of_graph, lengths=2 * pairs), lengths=degrees)

    edges = int(degrees.sum())
    pair = (
        for_each_edge(pairs.cumsum(0) - pairs) + (torch.rand(edges) * for_each_edge(pairs)).long()
    )
    differs = torch.rand(edges) < 0.3 + 0.4 * for_each_edge(labels)
    neighbours = 2 * pair + (tx.segment_expand(colours, lengths=degrees) ^ differs)
    edge_offsets = F.pad(degrees.cumsum(0), (1, 0))
    return Batch(*(t.to(device) for t in (colours, neighbours, edge_offsets, 2 * pairs, labels)))


class GraphAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = tx.nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        # Passing `size` keeps the step free of synchronisation.
        queries = tx.segment_expand(q, offsets=batch.edge_offsets, size=len(batch.neighbours))
        scores = (queries * k[batch.neighbours]).sum(-1) * q.shape[-1] ** -0.5
        weights = tx.segment_softmax(scores, offsets=batch.edge_offsets)
        # The neighbours' values are read, weighted and summed in one kernel.
        mixed = tx.segment_reduce(
            v, offsets=batch.edge_offsets, index=batch.neighbours, weights=weights
        )
        return mixed.flatten(1)


class Classifier(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2, width)
        self.attention = GraphAttention(width, heads=4)
        self.mix = nn.Sequential(tx.nn.Linear(width, width), nn.ReLU())
        self.head = tx.nn.Linear(width, 2)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embedding(batch.colours)
        x = self.mix(x + self.attention(x, batch))
        logits: Tensor = self.head(tx.segment_reduce(x, "mean", lengths=batch.graph_sizes))
        return logits


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    model = Classifier().to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    # Every batch is new, so the accuracy is on unseen graphs.
    for step in range(1, args.steps + 1):
        batch = random_batch(64, args.device)
        logits = model(batch)
        loss = F.cross_entropy(logits, batch.labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 or step == args.steps:
            accuracy = (logits.argmax(1) == batch.labels).float().mean()
            print(f"step {step:4}  loss {loss.item():.3f}  accuracy {accuracy.item():.2f}")


if __name__ == "__main__":
    main()
