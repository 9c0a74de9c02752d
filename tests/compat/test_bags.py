"""embedding_bag and its layer, against PyTorch's in fp64."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.helpers.segments import poison_free_memory
from tests.helpers.support import FLOATS, INF, NAN, assert_rounded, guarded
from torch_ext import compat
from torch_ext._embedding_bag import EmbeddingBag

MODES = ["sum", "mean", "max", "weighted"]
INPUT = [3, 1, 1, 4, 2, 2, 2, 0, 5, 2, 3, 1]
BAGS = {
    "offsets": (INPUT, [0, 4, 7], False),
    "empty bags": (INPUT, [0, 0, 4, 4, 7, 12, 12], False),
    "last offset": (INPUT, [0, 4, 7, 12, 12], True),
    "two dimensions": ([INPUT[:4], [2] * 4, INPUT[8:]], None, False),
    "two dimensions, last offset": ([INPUT[:6], INPUT[6:]], None, True),
    "no entries": ([], [0, 0], False),
}


def evaluate(function, input, weight, offsets, mode, factors=None, **options):
    """The result, and the gradients of weight and, if the mode is weighted, of the factors."""
    leaves = [weight.detach().requires_grad_()]
    if mode == "weighted":
        if factors is None:
            factors = pattern(input.shape, weight)
        mode, options["per_sample_weights"] = "sum", factors.detach().requires_grad_()
        leaves.append(options["per_sample_weights"])
    result = function(input, leaves[0], offsets, mode=mode, **options)
    return result, *torch.autograd.grad(result, leaves, pattern(result.shape, result))


def pattern(shape, like):
    """Exact in every type."""
    return (torch.arange(shape.numel(), device=like.device) % 7 - 2.5).view(shape).to(like.dtype)


def stock(input, weight, offsets, mode, **options):
    """On the CPU, whose kernels take every edge case."""
    offsets = None if offsets is None else offsets.cpu()
    results = evaluate(
        F.embedding_bag, input.cpu(), weight.double().cpu(), offsets, mode, **options
    )
    return tuple(x.to(weight.device) for x in results)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bags", BAGS)
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_matches_torch(device, mode, bags, padding_idx, index_dtype):
    *indices, include_last_offset = BAGS[bags]
    input, offsets = (
        None if x is None else torch.tensor(x, dtype=index_dtype, device=device) for x in indices
    )
    # Whole numbers give ties between different rows.
    weight = guarded((6, 5), torch.float64, device).round_()
    options = {"include_last_offset": include_last_offset, "padding_idx": padding_idx}
    expected = stock(input, weight, offsets, mode, **options)
    if padding_idx is not None:
        weight[padding_idx] = weight.new_tensor([NAN, INF, -INF, NAN, 9])
    poison_free_memory(device)
    actual = evaluate(compat.embedding_bag, input, weight, offsets, mode, **options)
    torch.testing.assert_close(actual, expected)
    if mode == "max":
        without_gradient = compat.embedding_bag(input, weight, offsets, mode=mode, **options)
        assert torch.equal(without_gradient, actual[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_floating_types_round_once(device, mode, dtype):
    input, weight = torch.randint(20, (3000,), device=device), guarded((20, 9), dtype, device)
    offsets = torch.tensor([0, 1, 3, 3, 40, 50, 60, 2500], device=device)
    actual = evaluate(compat.embedding_bag, input, weight, offsets, mode, padding_idx=0)
    exact = stock(input, weight, offsets, mode, padding_idx=0)
    # No factor or upstream gradient is larger than 3.5.
    largest = weight.abs().max().double()
    lengths = offsets.diff(append=offsets.new_tensor([3000]))[:, None]
    magnitudes = 3.5 * largest * lengths, 3.5**2 * input.bincount()[:, None], 3.5 * largest * 9
    for got, wanted, magnitude in zip(actual, exact, magnitudes, strict=False):
        assert got.dtype == dtype
        assert_rounded(got, wanted, magnitude, torch.promote_types(dtype, torch.float32))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_entries_past_the_last_offset_are_left_out(device, mode, padding_idx):
    weight = torch.randn(7, 3, dtype=torch.float64, device=device)
    input, offsets = (torch.tensor(x, device=device) for x in ([*INPUT, 6, 2, 6], [0, 4, 12, 12]))
    options = {"include_last_offset": True, "padding_idx": padding_idx}
    expected = stock(input[:12], weight, offsets, mode, **options)
    weight[6] = NAN
    actual = evaluate(compat.embedding_bag, input, weight, offsets, mode, **options)
    torch.testing.assert_close(actual, (*expected[:2], *(F.pad(x, (0, 3)) for x in expected[2:])))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("input_shape", "offsets", "weight_shape", "bags"),
    [
        ((0,), [], (4, 3), 0),
        ((5,), [], (4, 3), 0),
        ((0, 2), None, (4, 3), 0),
        ((2, 0), None, (4, 3), 2),
        ((0,), [0], (0, 3), 1),
        ((2, 2), None, (4, 0), 2),
    ],
)
def test_nothing_to_reduce(device, mode, input_shape, offsets, weight_shape, bags):
    input = torch.zeros(input_shape, dtype=torch.long, device=device)
    offsets = None if offsets is None else input.new_tensor(offsets)
    weight = torch.ones(weight_shape, device=device)
    results = evaluate(compat.embedding_bag, input, weight, offsets, mode)
    assert results[0].shape == (bags, weight_shape[1])
    assert not any(x.any() for x in results)


def test_nan_wins_a_maximum(device):
    weight = torch.tensor([[1.0], [NAN]], device=device)
    input = torch.tensor([[0, 1], [1, 0]], device=device)
    assert compat.embedding_bag(input, weight, mode="max").isnan().all()
    assert evaluate(compat.embedding_bag, input, weight, None, "max")[0].isnan().all()


def test_factors_may_be_fp32_beside_a_16_bit_table(device):
    weight = torch.ones(1, 2, dtype=torch.bfloat16, device=device)
    factors = torch.tensor([[1025.0, -1024]], device=device)
    input = torch.zeros(1, 2, dtype=torch.long, device=device)
    result = compat.embedding_bag(input, weight, mode="sum", per_sample_weights=factors)
    torch.testing.assert_close(result, weight)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_jagged_input(device, mode):
    input, offsets = (torch.tensor(x, device=device) for x in (INPUT, [0, 4, 4, 12]))
    weight, factors = torch.randn(6, 3, device=device), torch.randn(12, device=device)
    factors = factors if mode == "sum" else None
    expected = F.embedding_bag(input, weight, offsets[:-1], mode=mode, per_sample_weights=factors)
    input, factors = (
        None if x is None else torch.nested.nested_tensor_from_jagged(x, offsets)
        for x in (input, factors)
    )
    actual = compat.embedding_bag(input, weight, mode=mode, per_sample_weights=factors)
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_input_must_be_jagged_from_0_and_without_holes():
    input, weight = torch.tensor(INPUT), torch.ones(6, 3)
    jagged = partial(torch.nested.nested_tensor_from_jagged, input)
    with pytest.raises(RuntimeError, match="expected offsets to start at 0"):
        compat.embedding_bag(jagged(torch.tensor([1, 4, 12])), weight, padding_idx=2)
    with pytest.raises(ValueError, match="without holes, got one with lengths"):
        compat.embedding_bag(jagged(torch.tensor([0, 4, 12]), torch.tensor([2, 8])), weight)
    with pytest.raises(ValueError, match=r"jagged and without holes, got torch\.strided"):
        compat.embedding_bag(torch.nested.nested_tensor([input, input[:2]]), weight)


@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.int32), (torch.int64, torch.int8)], ids=str)
def test_narrow_indices(device, dtypes):
    # More entries than either narrow type can count.
    input = torch.tensor(INPUT * 30, dtype=dtypes[0], device=device)
    offsets = torch.tensor([0, 4], dtype=dtypes[1], device=device)
    weight = torch.randn(6, 3, dtype=torch.float64, device=device)
    torch.testing.assert_close(
        evaluate(compat.embedding_bag, input, weight, offsets, "mean"),
        stock(input, weight, offsets, "mean"),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("norm_type", [1, 2.0])
def test_max_norm_changes_the_rows_in_use(device, mode, norm_type):
    input = torch.tensor(INPUT, device=device).view(3, 4)
    ours = torch.randn(8, 5, dtype=torch.float64, device=device)
    theirs, before = ours.clone(), ours.clone()
    options = {"max_norm": 0.5, "norm_type": norm_type}
    torch.testing.assert_close(
        evaluate(compat.embedding_bag, input, ours, None, mode, **options),
        evaluate(F.embedding_bag, input, theirs, None, mode, **options),
    )
    assert torch.equal(ours, theirs)
    assert (ours != before).any(1).tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_second_derivatives(mode):
    input, offsets = torch.tensor(INPUT), torch.tensor([0, 4, 4, 7])

    def function(weight, factors=None):
        options = {"mode": mode, "per_sample_weights": factors, "padding_idx": 2}
        return compat.embedding_bag(input, weight, offsets, **options)

    shapes = [(6, 2), (12,)] if mode == "sum" else [(6, 2)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


T = torch.tensor
REFUSED = [
    ({"sparse": True, "mode": "max"}, ValueError, "expected mode 'sum' or 'mean' with sparse"),
    ({"scale_grad_by_freq": True, "mode": "max"}, ValueError, "with scale_grad_by_freq, got 'max'"),
    ({"mode": "min"}, ValueError, "expected mode to be one of sum, mean, max, got 'min'"),
    ({"weight": torch.ones(3)}, ValueError, "expected weight to be floating with 2 dimensions"),
    ({"weight": T([[1], [2], [3]])}, ValueError, "expected weight to be floating"),
    ({"input": T([[[0]]])}, ValueError, "expected input with 1 or 2 dimensions"),
    ({"input": T([[0]])}, ValueError, "expected offsets to be None"),
    ({"input": T([0.0, 1, 2])}, RuntimeError, "expected input to be integers"),
    ({"input": T([0, 1, 3])}, RuntimeError, "expected (input|index)"),
    ({"input": T([0, 1, -1])}, RuntimeError, "expected (input|index)"),
    ({"offsets": None}, ValueError, "expected offsets with 1 dimension"),
    ({"offsets": T([[0]])}, ValueError, r"expected offsets with 1 .* got shape \[1, 1\]"),
    ({"offsets": T([0]).to("meta")}, RuntimeError, "expected offsets .* on cpu, got .* on meta"),
    ({"offsets": T([1, 2])}, RuntimeError, "expected offsets to start at 0"),
    ({"offsets": T([0, 2, 1])}, RuntimeError, "expected offsets that do not decrease"),
    ({"offsets": T([0, 4])}, RuntimeError, "expected offsets"),
    ({"offsets": T([0])[:0], "include_last_offset": True}, RuntimeError, "expected offsets with"),
    ({"padding_idx": 3}, RuntimeError, "expected padding_idx from -3 to 2, got 3"),
    ({"per_sample_weights": torch.ones(2)}, ValueError, "expected per_sample_weights of input's"),
    ({"per_sample_weights": T([1, 1, 1])}, RuntimeError, "expected per_sample_weights to be"),
    ({"per_sample_weights": torch.ones(3).double()}, RuntimeError, "at most torch.float32"),
    ({"per_sample_weights": torch.ones(3), "mode": "max"}, NotImplementedError, "mode 'sum'"),
]


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"max_norm": 0.5}], ids=str)
@pytest.mark.parametrize(("change", "error", "message"), REFUSED)
def test_a_bad_call_leaves_the_table_alone(options, change, error, message):
    weight = torch.ones(3, 2)
    arguments = {"input": T([0, 1, 2]), "weight": weight, "offsets": T([0, 2]), "mode": "sum"}
    with pytest.raises(error, match=message):
        compat.embedding_bag(**arguments | options | change)
    assert (weight == 1).all()


def swapped(layer):
    layer = copy.deepcopy(layer)
    layer.__class__ = EmbeddingBag
    return layer


def runs_our_operator(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return any(event.name == "torch_ext::_edge_reduce" for event in profile.events())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max", "padding_idx": -4},
        {"mode": "sum", "include_last_offset": True, "max_norm": 1.0, "norm_type": 1.0},
        {"sparse": True},
    ],
    ids=str,
)
def test_the_layer_needs_only_a_change_of_class(device, options):
    layer = torch.nn.EmbeddingBag(6, 3, device=device, **options)
    ours = pickle.loads(pickle.dumps(swapped(layer)))
    inputs = [torch.tensor(x, device=device) for x in (INPUT, [0, 4, 4, 12])]
    if layer.mode == "sum":
        inputs.append(torch.randn(12, device=device))
    results = [(y := m(*inputs), *torch.autograd.grad(y.sum(), m.weight)) for m in (ours, layer)]
    torch.testing.assert_close(*([y, g.coalesce() if g.is_sparse else g] for y, g in results))
    assert vars(ours).keys() == vars(layer).keys()
    assert runs_our_operator(lambda: ours(*inputs)) != (layer.sparse and device == "cpu")


def test_the_layer_leaves_tensor_subclasses_to_torch():
    class Special(torch.Tensor):
        pass

    layer, input = EmbeddingBag(6, 3), torch.tensor([INPUT]).as_subclass(Special)
    assert not runs_our_operator(lambda: layer(input))
    assert torch.equal(layer(input), F.embedding_bag(input, layer.weight))
