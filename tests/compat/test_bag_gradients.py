"""embedding_bag with a sparse gradient, or one that is scaled by frequency."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.compat.test_bags import BAGS, INPUT, evaluate, stock
from tests.compat.test_runtime import Recorder
from tests.helpers.support import HALVES, NAN, no_synchronisation
from torch_ext import compat

MODES = ["sum", "mean", "weighted"]
OPTIONS = ["sparse", "scale_grad_by_freq"]


class Bags(torch.nn.Module):
    """A converted layer would leave a sparse table on the CPU to PyTorch."""

    def __init__(self, weight, **options):
        super().__init__()
        self.weight, self.options = torch.nn.Parameter(weight.detach().clone()), options

    def forward(self, input):
        return compat.embedding_bag(input, self.weight, **self.options)


def arguments(bags, device):
    *indices, include_last_offset = BAGS[bags]
    input, offsets = (None if x is None else torch.tensor(x, device=device).int() for x in indices)
    weight = torch.randn(8, 5, dtype=torch.float64, device=device)
    return input, weight, offsets, include_last_offset


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bags", BAGS)
@pytest.mark.parametrize("padding_idx", [None, 2, 3])
def test_a_sparse_gradient_names_the_rows_that_torch_names(device, mode, bags, padding_idx):
    input, weight, offsets, has_last = arguments(bags, device)
    options = {"include_last_offset": has_last, "padding_idx": padding_idx, "sparse": True}
    expected = stock(input.long(), weight, offsets, mode, **options)
    if padding_idx is not None:
        weight[padding_idx] = NAN
    actual = evaluate(compat.embedding_bag, input, weight, offsets, mode, **options)
    torch.testing.assert_close(*([y, g.coalesce(), *rest] for y, g, *rest in (actual, expected)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bags", BAGS)
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_each_rows_gradient_is_divided_by_its_frequency(device, mode, bags, padding_idx):
    input, weight, offsets, has_last = arguments(bags, device)
    options = {"include_last_offset": has_last, "padding_idx": padding_idx}
    # On the CPU, PyTorch's own divides by the frequencies of other rows.
    result, gradient, *rest = stock(input, weight, offsets, mode, **options)
    counts = input.flatten().bincount(minlength=8).clamp(min=1)[:, None]
    function = partial(compat.embedding_bag, scale_grad_by_freq=True)
    actual = evaluate(function, input, weight, offsets, mode, **options)
    torch.testing.assert_close(actual, (result, gradient / counts, *rest))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_tables(device, option, dtype):
    weight = torch.ones(2, 3, dtype=dtype, device=device, requires_grad=True)
    input = torch.ones(1, 4096, dtype=torch.long, device=device)
    factors = torch.full(input.shape, 0.5, device=device)
    options = {"mode": "sum", "per_sample_weights": factors, option: True}
    (gradient,) = torch.autograd.grad(compat.embedding_bag(input, weight, **options).sum(), weight)
    assert gradient.dtype == dtype
    assert gradient.float().to_dense()[:, 0].tolist() == [0, 2048 if option == "sparse" else 0.5]


def test_entries_past_the_last_offset_name_no_row(device):
    weight = torch.ones(6, 1, device=device, requires_grad=True)
    input, offsets = (torch.tensor(x, device=device) for x in ([4, 1, 3, 99], [0, 2]))
    compat.embedding_bag(input, weight, offsets, sparse=True, include_last_offset=True).backward()
    gradient = weight.grad.coalesce()
    assert (gradient.indices().tolist(), gradient.values().tolist()) == ([[1, 4]], [[0.5], [0.5]])


@pytest.mark.parametrize(
    "optimiser",
    [torch.optim.SparseAdam, torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.9)],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_optimisers_take_the_same_steps(device, optimiser):
    options = {"sparse": True, "padding_idx": 0, "max_norm": 1.5}
    layer = torch.nn.EmbeddingBag(30, 4, dtype=torch.float64, **options)
    ours = Bags(layer.weight.to(device), **options)
    batches = torch.randint(30, (4, 2, 3, 5)) * torch.randint(2, (4, 2, 3, 5))
    for model, on in [(layer, "cpu"), (ours, device)]:
        steps = optimiser(model.parameters(), lr=0.1)
        for queries, documents in batches.to(on):
            steps.zero_grad()
            (model(queries) * model(documents)).sum().backward()
            steps.step()
    torch.testing.assert_close(ours.weight.cpu(), layer.weight)


def test_nothing_has_the_size_of_the_table_or_synchronises(device):
    weight = torch.randn(5000, 8, device=device, requires_grad=True)
    input = torch.randint(5000, (4, 10), device=device)
    factors = torch.randn(4, 10, device=device, requires_grad=True)
    options = {"mode": "sum", "per_sample_weights": factors, "padding_idx": 0, "sparse": True}
    with Recorder() as recorder, no_synchronisation() if device == "cuda" else torch.enable_grad():
        result = compat.embedding_bag(input, weight, **options)
        forward = len(recorder.calls)
        result.sum().backward()

    def largest(calls):
        results = tree_leaves([result for _, _, result in calls])
        return max(x.numel() for x in results if torch.is_tensor(x) and not x.is_sparse)

    assert (largest(recorder.calls[:forward]), largest(recorder.calls)) == (40, 40 * 8)


def test_both_options_are_refused_only_where_a_gradient_is_needed():
    input, weight = torch.tensor([INPUT]), torch.randn(6, 3)
    function = partial(compat.embedding_bag, input, sparse=True, scale_grad_by_freq=True)
    torch.testing.assert_close(function(weight), F.embedding_bag(input, weight))
    with pytest.raises(ValueError, match=r"expected sparse or scale_grad_by_freq .* got both"):
        function(weight.requires_grad_())


def test_a_scaled_gradient_has_a_derivative():
    def gradients(weight, factors):
        options = {"mode": "sum", "per_sample_weights": factors, "scale_grad_by_freq": True}
        result = compat.embedding_bag(torch.tensor([INPUT]), weight, **options)
        return torch.autograd.grad(result.sum(), weight, create_graph=True)

    weight, factors = (
        torch.randn(s, dtype=torch.float64).requires_grad_() for s in [(6, 2), (1, 12)]
    )
    assert torch.autograd.gradcheck(partial(gradients, weight), factors)


TOOLS = {
    "compile": lambda layer, input: torch.compile(layer, backend="aot_eager", fullgraph=True),
    "inductor": lambda layer, input: torch.compile(layer, fullgraph=True),
    "export": lambda layer, input: torch.export.export(layer, (input,)).module(),
    "trace": lambda layer, input: torch.jit.trace(layer, input[:1]),
}


@pytest.mark.parametrize(
    ("tool", "option"),
    [(tool, option) for tool in TOOLS for option in OPTIONS[: 1 if tool == "inductor" else 2]],
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.usefixtures("fresh_compiler")
def test_the_option_survives(device, tool, option):
    layer = Bags(torch.randn(8, 3, device=device), padding_idx=2, **{option: True})
    input, results = torch.tensor(INPUT, device=device).view(3, 4), []
    for model in (TOOLS[tool](layer, input), layer):
        result = model(input)
        (gradient,) = torch.autograd.grad(result.square().sum(), list(model.parameters()))
        results.append([result, gradient.coalesce() if option == "sparse" else gradient])
    torch.testing.assert_close(*results)
