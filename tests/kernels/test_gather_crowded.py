"""A sort takes the SMs that are free. One that waited for all could deadlock beside NCCL."""

import pytest
import torch

import torch_ext as tx
from torch_ext import compat


def scatter(device):
    x = torch.randint(4, (2_000_000, 4), device=device).float()
    index = torch.randint(70_000, (len(x),), device=device)
    expected = x.new_zeros(70_000, 4).index_add_(0, index, x)
    return lambda: compat.scatter(x, index, 0, dim_size=70_000), expected


def experts(device):
    shapes = [(150_000, 8), (150_000, 8), (16, 128, 8), (16, 8, 64)]
    x, scores, up, down = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    ids = torch.randint(16, scores.shape, device=device)
    return lambda: tx.moe(x, ids, scores, up, down), tx.moe(x, ids, scores, up, down)


@pytest.mark.parametrize("make", [scatter, experts])
def test_a_large_sort_ends_while_another_stream_runs(hopper, make):
    call, expected = make(hopper)
    # Loading a kernel, or allocating memory, would wait for every stream.
    torch.cuda._sleep(1)
    for _ in range(2):
        tx.empty_cache()
        results = [call(), call()]
        del results
    tx.empty_cache()
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(8_000_000_000)
    # The first sorts, and the second may find that sort.
    results = [call(), call()]
    torch.cuda.current_stream().synchronize()
    assert not side.query()
    assert all(torch.equal(result, expected) for result in results)
