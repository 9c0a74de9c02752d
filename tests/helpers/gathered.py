"""Graphs in every form that the gathered reductions take, and their check against fp64."""

import torch

import torch_ext as tx
from tests.helpers.segments import (
    assert_reduced,
    make_values,
    poison_free_memory,
    reference,
    to_offsets,
)
from tests.helpers.support import INF, NAN, assert_rounded
from torch_ext._ops.edges import scatter_reduce

# The last is scatter_reduce's.
WAYS = ["offsets", "ends", "lengths", "segment_ids", "targets"]
GIVEN = ["index", "weights", "both"]


def skewed(count, size):
    """Numbers below `count`, of which a few come very often."""
    return torch.randperm(count)[(torch.rand(size, dtype=torch.float64) ** 4 * count).long()]


def skewed_lengths(count, edges):
    return torch.bincount(skewed(count, edges), minlength=count)


def lay_out(lengths, way):
    """The arguments for the segments, the number of edges, and each segment's edges in turn."""
    ids, total = torch.repeat_interleave(lengths), int(lengths.sum())
    if way == "targets":
        targets = ids[torch.randperm(total)]
        return {way: targets}, total, targets.argsort(stable=True)
    if way == "segment_ids":
        return {way: ids}, total, torch.arange(total)
    if way == "lengths":
        return {way: lengths}, total + 2, torch.arange(total)
    offsets = to_offsets(lengths, first=3)
    if way == "offsets":
        return {way: offsets}, total + 5, torch.arange(total) + 3
    starts = 3 + (torch.rand(len(lengths)) * (total - lengths)).long()
    members = torch.arange(total) + (starts - to_offsets(lengths)[:-1])[ids]
    return {"offsets": starts, "ends": starts + lengths}, total + 5, members


def roundings_of_sums(terms):
    """Over assert_rounded's 16 half ulps. A hub repeats a term, so roundings do not cancel."""
    return 1 + terms / 16


class Graph:
    """Has garbage wherever nothing may be read: at edges in no segment, and in unused rows."""

    def __init__(
        self, lengths, rows, way, device, given="both", index_dtype=torch.int64, step=1, draw=skewed
    ):
        def placed(tensor):
            spread = torch.full((len(tensor), step), -7, dtype=index_dtype, device=device)
            return spread[:, -1].copy_(tensor)

        segments, self.edges, members = lay_out(lengths, way)
        self.segments = {name: placed(tensor) for name, tensor in segments.items()}
        self.way, self.device, self.count = way, device, len(lengths)
        self.has_weights = given in ("weights", "both")
        self.index, self.rows, sources = None, self.edges, members
        if given in ("index", "both"):
            index = torch.tensor([-1, rows, 2**31 - 1])[torch.arange(self.edges) % 3]
            # Row 0 stays unused: it is where a kernel would point an idle lane.
            index[members] = 1 + draw(rows - 1, self.edges)[members]
            self.index, self.rows, sources = placed(index), rows, index[members]
        self.members, self.sources = members.to(device), sources.to(device)
        self.bounds = to_offsets(lengths).to(device)
        self.longest = int(lengths.max()) if self.count else 0

    def inputs(self, op, dtype, shape, heads=False, weight_dtype=None, whole=False):
        """`whole` numbers have exact sums in any order."""
        kind = "max" if whole else op
        x = make_values((self.rows, *shape), kind, dtype, self.device)
        spoil(x, self.sources)
        if not self.has_weights:
            return x, None
        size = (self.edges, shape[0]) if heads else (self.edges,)
        weights = make_values(size, kind, weight_dtype or dtype, self.device)
        spoil(weights, self.members)
        return x, weights

    def reduce(self, x, op, weights=None, **options):
        options |= {"index": self.index, "weights": weights}
        if self.way == "targets":
            return scatter_reduce(x, op, self.segments["targets"], self.count, **options)
        return tx.segment_reduce(x, op, **self.segments, num_segments=self.count, **options)

    def factors(self, x, weights):
        """The row and the weight of each segment's edges in turn, in fp64."""
        rows = x.detach()[self.sources].double()
        if weights is None:
            return rows, rows.new_ones(())
        shape = (len(rows), *weights.shape[1:], *[1] * (x.dim() - weights.dim()))
        return rows, weights.detach()[self.members].double().view(shape)

    def assert_reduced(self, actual, x, op, weights=None, exact_sums=False):
        rows, scales = self.factors(x, weights)
        starts, ends = self.bounds[:-1], self.bounds[1:]
        if self.way == "targets" and op.startswith("arg"):
            places = reference(rows * scales, op, starts, ends).long()
            shifted = torch.where(places < 0, -1, (places.movedim(0, -1) + starts).movedim(-1, 0))
            assert torch.equal(actual, torch.cat([self.members, starts.new_tensor([-1])])[shifted])
        else:
            lengths = (ends - starts).view(-1, *[1] * (x.dim() - 1))
            roundings = 1 if exact_sums or op == "prod" else roundings_of_sums(lengths)
            assert_reduced(actual, rows * scales, op, starts, ends, x.dtype, roundings)

    def assert_gradients(self, actual, x, op, weights, upstream, exact_sums=False):
        """`actual` has the gradient of x, and then that of the weights if there are any."""
        rows, scales = self.factors(x, weights)
        terms = (rows * scales).requires_grad_()
        result = reference(terms, op, self.bounds[:-1], self.bounds[1:])
        (slopes,) = torch.autograd.grad(result, terms, upstream.double())
        roundings = 1
        if op == "prod":
            roundings += self.longest / 4
        elif op == "logsumexp" and terms.numel():
            # The roundings of an exponent are relative errors of its power.
            roundings = roundings_of_sums(self.longest) + float(terms.detach().abs().max())

        def check(gradient, leaf, places, parts):
            def total(each):
                each = each.sum_to_size(scales.shape) if leaf is weights else each
                each = each.view(len(places), *leaf.shape[1:])
                return each.new_zeros(leaf.shape).index_add_(0, places, each)

            assert gradient.dtype == leaf.dtype
            compute = torch.promote_types(x.dtype, torch.float32)
            added = 0 if exact_sums else roundings_of_sums(total((parts != 0).double()))
            magnitude = (roundings + added) * total(parts.abs())
            assert_rounded(gradient, total(parts), magnitude, compute)

        check(actual[0], x, self.sources, slopes * scales)
        if weights is not None:
            check(actual[1], weights, self.members, slopes * rows)

    def check(self, op, dtype, shape, dim=0, gradients=False, **kinds):
        """`shape` is that of a row, and `kinds` go to `inputs`."""
        x, weights = self.inputs(op, dtype, shape, **kinds)
        leaves = [t.requires_grad_(gradients) for t in (x, weights) if t is not None]
        poison_free_memory(self.device)
        result = self.reduce(x.movedim(0, dim), op, weights, dim=dim).movedim(dim, 0)
        is_integer = op.startswith("arg") or (op in ("sum", "prod") and not x.is_floating_point())
        assert result.dtype == (torch.int64 if is_integer else dtype)
        exact_sums = kinds.get("whole") and op == "sum"
        self.assert_reduced(result.detach(), x, op, weights, exact_sums)
        if gradients:
            kind = "max" if kinds.get("whole") else "sum"
            upstream = make_values(result.shape, kind, dtype, self.device)
            poison_free_memory(self.device)
            actual = torch.autograd.grad(result, leaves, upstream)
            self.assert_gradients(actual, x, op, weights, upstream, exact_sums)


def spoil(values, used):
    unused = torch.ones(len(values), dtype=torch.bool, device=values.device)
    unused[used] = False
    values[unused] = NAN if values.is_floating_point() else 1 << 30
    if values.is_floating_point():
        values[1::2][unused[1::2]] = INF


def small_graph(way, device, given="both", **options):
    return Graph(skewed_lengths(200, 1500), 300, way, device, given, **options)
