"""nn.EmbeddingBag under convert and revert."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_ext as tx
from tests.helpers.graphs import Operators, check, operators


class OwnInit(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(9, 4, mode="max", padding_idx=2)


class OwnForward(nn.EmbeddingBag):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize("make", [lambda: nn.EmbeddingBag(9, 4), OwnInit])
def test_a_converted_bag_runs_on_our_kernels_and_survives_copies(device, make):
    stock = make()
    args = torch.randperm(9, device=device), torch.tensor([0, 3, 3, 7], device=device)
    bag = check(stock, *args)
    for twin in (bag, copy.deepcopy(bag), pickle.loads(pickle.dumps(bag))):
        assert type(twin) is type(bag)
        assert "_embedding_bag" not in operators(twin, *args).names
    assert type(tx.nn.revert(bag)) is type(stock)
    assert "_embedding_bag" in operators(bag, *args).names


def test_the_filter_is_not_asked_and_blocks_decides():
    model = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 2))
    weight = model[0].weight
    assert type(tx.nn.convert(model, blocks=False)[0]) is nn.EmbeddingBag
    tx.nn.convert(model, lambda name, layer: layer.in_features > 9)
    assert type(model[0]) is not nn.EmbeddingBag and model[0].weight is weight


def test_a_bag_with_a_forward_of_its_own_is_left_alone():
    assert type(tx.nn.convert(OwnForward(9, 4))) is OwnForward


@pytest.mark.parametrize("option", ["sparse", "scale_grad_by_freq"])
def test_the_options_of_the_gradient_are_kept(device, option):
    bag = tx.nn.convert(nn.EmbeddingBag(3, 1, mode="sum", device=device, **{option: True}))
    with Operators() as seen:
        bag(torch.tensor([[2, 0, 2]], device=device)).backward()
    assert type(bag) is not nn.EmbeddingBag
    assert ("_edge_reduce" in seen.names) != (bag.sparse and device == "cpu")
    assert bag.weight.grad.is_sparse == bag.sparse
    assert bag.weight.grad.to_dense().tolist() == [[1], [0], [2 if bag.sparse else 1]]
