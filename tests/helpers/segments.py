"""Segment layouts, and an fp64 reference for the reductions."""

import torch

from tests.helpers.support import FLOATS, INF, NAN, assert_rounded

OPS = ["sum", "mean", "prod", "min", "max", "argmin", "argmax", "logsumexp"]
DIFFERENTIABLE_OPS = [op for op in OPS if not op.startswith("arg")]
INTEGER_OPS = [op for op in OPS if op not in ("mean", "logsumexp")]
INTEGERS = [torch.int32, torch.int64]
TYPED_OPS = [(op, dtype) for op in OPS for dtype in FLOATS]
TYPED_OPS += [(op, dtype) for op in INTEGER_OPS for dtype in INTEGERS]
DISTRIBUTIONS = ["short", "medium", "long", "power", "giant", "mostly empty"]


def make_lengths(distribution, rows):
    """Lengths that add up to about `rows`."""
    if distribution == "power":
        return torch.rand(rows // 10).pow(-1 / 1.1).clamp(max=rows / 8).long()
    if distribution == "giant":
        lengths = torch.randint(0, 17, (rows // 16,))
        lengths[len(lengths) // 3] = rows // 2
        return lengths
    if distribution == "mostly empty":
        return (torch.rand(rows) < 0.02) * torch.randint(0, 101, (rows,))
    mean = {"short": 4, "medium": 32, "long": 700}[distribution]
    return torch.randint(0, 2 * mean + 1, (rows // mean + 2,))


def to_offsets(lengths, first=0):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) + first


def make_values(shape, op, dtype, device):
    """Contiguous and aligned, between NaNs. Products stay near 1, and extremes are often tied."""
    values = torch.randn(shape, dtype=torch.float64, device=device)
    if op == "prod":
        values = values.sign() * (1 + values / 256 if dtype.is_floating_point else 1)
    elif op not in ("sum", "mean", "logsumexp") or not dtype.is_floating_point:
        values = (4 * values).round()
    fill = NAN if dtype.is_floating_point else 1 << 30
    buffer = torch.full((values.numel() + 32,), fill, dtype=dtype, device=device)
    return buffer[16:-16].view(shape).copy_(values)


def poison_free_memory(device):
    """Leaves NaN in the memory that the next results and workspaces will be given."""
    if device == "cuda":
        blocks = [torch.full((n,), -1, dtype=torch.int8, device=device) for n in (1 << 20, 1 << 25)]
        del blocks


def reference(x, op, starts, ends):
    """Reduces rows [starts[s], ends[s]) of dimension 0, differentiably, and in fp64."""
    lengths = (ends - starts).long()
    segment = torch.repeat_interleave(lengths)
    position = torch.arange(len(segment), device=x.device) - to_offsets(lengths)[segment]
    rows = x.double()[starts[segment] + position]

    def column(vector):
        return vector.view(-1, *[1] * (x.dim() - 1))

    def scatter(values, how, identity):
        result = values.new_full((len(lengths), *x.shape[1:]), identity)
        return result.scatter_reduce(0, column(segment).expand_as(values), values, how)

    def add_up(values):
        # The leading bits add up without error. A plain sum of fp64 would be worse than ours.
        leading = values.detach().float().double().nan_to_num(0, 0, 0)
        return scatter(leading, "sum", 0) + scatter(values - leading, "sum", 0)

    if op in ("sum", "mean"):
        return add_up(rows) / (column(lengths) if op == "mean" else 1)
    if op == "prod":
        return scatter(rows, "prod", 1)
    extreme = scatter(rows, "amin", INF) if op.endswith("min") else scatter(rows, "amax", -INF)
    if op in ("min", "max"):
        return extreme
    if op == "logsumexp":
        shift = extreme.detach()
        return add_up((rows - shift[segment]).exp()).log() + shift
    first = scatter(torch.where(rows == extreme[segment], column(position), len(x)), "amin", len(x))
    return torch.where(column(lengths) == 0, -1, first)


def assert_reduced(actual, x, op, starts, ends, dtype=None, roundings=1):
    """`dtype` is the type that was reduced, where `x` is a wider copy."""
    exact = reference(x, op, starts, ends)
    if not actual.is_floating_point():
        limits = torch.iinfo(actual.dtype)
        exact = exact.double()
        expected = torch.where(exact == INF, limits.max, exact.nan_to_num(0, 0, 0).long())
        assert torch.equal(actual.long(), torch.where(exact == -INF, limits.min, expected))
        return
    special = ~exact.isfinite()
    torch.testing.assert_close(actual[special].double(), exact[special], equal_nan=True)
    if op in ("sum", "mean"):
        magnitude = reference(x.abs(), op, starts, ends)
    elif op == "prod":
        # Each factor adds a rounding.
        magnitude = exact.abs() * reference(torch.ones_like(x), "sum", starts, ends) / 8
    else:
        magnitude = exact.abs() + 1 if op == "logsumexp" else torch.zeros_like(exact)
    magnitude = magnitude * roundings
    compute = torch.promote_types(dtype or x.dtype, torch.float32)
    assert_rounded(actual[~special], exact[~special], magnitude[~special], compute)


def assert_near(actual, exact, roundings=1):
    """For values that pass through exp or a division before their one rounding."""
    compute = torch.promote_types(actual.dtype, torch.float32)
    assert_rounded(actual, exact, roundings * (exact.abs() + exact.abs().mean()), compute)
