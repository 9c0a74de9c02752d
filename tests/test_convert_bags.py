"""nn.EmbeddingBag under convert and revert."""

import copy
import pickle

import pytest
import torch
from graphs import check, operators
from torch import nn

import torch_ext as tx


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


def test_bags_that_are_left_alone():
    options = [{"sparse": True}, {"scale_grad_by_freq": True}]
    model = nn.ModuleList([OwnForward(9, 4), *(nn.EmbeddingBag(9, 4, **each) for each in options)])
    classes = list(map(type, model))
    assert list(map(type, tx.nn.convert(model))) == classes
