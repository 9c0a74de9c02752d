"""The segment families. Lengths `n` are uniform in 0..2n; `power` is Pareto with exponent 1.1,
capped at a sixteenth of the rows; `giant` is one segment of half the rows among lengths 0..16."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Candidate, Case, Families, Inputs, relative_error
from benchmarks.reductions import cub_peer

DISTRIBUTIONS = ["4", "32", "1024", "power", "giant"]
WIDTHS = [1, 16, 128]


def make_offsets(distribution: str, rows: int, device: str) -> Tensor:
    if distribution == "power":
        lengths = torch.rand(rows // 4, device=device).pow(-1 / 1.1).clamp(max=rows // 16).long()
    elif distribution == "giant":
        lengths = torch.randint(0, 17, (rows // 8,), device=device)
        lengths[rows // 32] = rows // 2
    else:
        mean = int(distribution)
        lengths = torch.randint(0, 2 * mean + 1, (2 * rows // mean,), device=device)
    ends = lengths.cumsum(0)
    return torch.cat([ends.new_zeros(1), ends[ends < rows], ends.new_full((1,), rows)])


class Workload:
    def __init__(
        self,
        width: int,
        distribution: str,
        dtype: torch.dtype = torch.float32,
        values: int = 2**26,
        device: str = "cuda",
    ) -> None:
        self.name = f"width {width}, {distribution}"
        self.x = torch.randn(values // width, width, dtype=dtype, device=device) + 1
        self.offsets = make_offsets(distribution, len(self.x), device)
        self.count = len(self.offsets) - 1
        self.result_elements = self.count * width
        # The results of these segments are checked: some from all over, and the longest.
        checked = [*range(self.count - 1, 0, -self.count // 24), int(self.offsets.diff().argmax())]
        bounds = {s: slice(*self.offsets[s : s + 2].tolist()) for s in checked}
        self.checked = {s: rows for s, rows in bounds.items() if rows.stop > rows.start}

    def ids(self) -> Tensor:
        rows = torch.arange(len(self.x), device=self.x.device)
        return torch.searchsorted(self.offsets, rows, right=True) - 1

    def case(
        self,
        candidates: dict[str, Candidate],
        exact: Callable[[int, slice], Tensor],
        by_row: bool,
        bytes_moved: int,
    ) -> Case:
        def error_of(result: Tensor, _: Inputs) -> float:
            actual = [result[rows if by_row else s].flatten() for s, rows in self.checked.items()]
            wanted = [exact(s, rows).double().flatten() for s, rows in self.checked.items()]
            return relative_error(torch.cat(actual), torch.cat(wanted))

        tolerance = max(torch.finfo(self.x.dtype).eps / 2, 1e-5)
        # One set of inputs: a call's own traffic is enough to flush L2.
        return Case(
            self.name,
            tuple,
            candidates,
            error_of,
            tolerance,
            bytes_moved + self.offsets.nbytes,
            on_cpu=self.x.is_cpu,
        )


def exact_reduction(rows: Tensor, op: str) -> Tensor:
    result: Tensor = getattr(torch, "amax" if op == "max" else op)(rows, 0)
    return result


def sum_peers(load: Workload) -> dict[str, Candidate]:
    x, offsets = load.x, load.offsets
    peers: dict[str, Candidate] = {
        "torch": lambda: torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True)
    }
    if x.shape[1] == 1:
        # PyTorch has another kernel for one dimension.
        peers["torch_1d"] = lambda: torch.segment_reduce(
            x[:, 0], "sum", offsets=offsets, unsafe=True
        )
    if x.is_cpu:
        return peers
    ids = load.ids()
    peers["index_add"] = lambda: x.new_zeros(load.count, x.shape[1]).index_add_(0, ids, x)
    columns = torch.arange(len(x), dtype=torch.int32, device=x.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ones = torch.sparse_csr_tensor(offsets.int(), columns, x.new_ones(len(x)))
    peers["cusparse"] = lambda: ones @ x.squeeze(1)
    if x.shape[1] == 1:
        peers["cub"] = lambda: cub_peer.segment_sum(x, offsets)
    if importlib.util.find_spec("torch_scatter"):
        segment_csr = importlib.import_module("torch_scatter").segment_csr
        peers["torch_scatter"] = lambda: segment_csr(x.squeeze(1), offsets)
    return peers


def forward_case(load: Workload, op: str = "sum", with_peers: bool = False) -> Case:
    ours: dict[str, Candidate] = {OURS: lambda: tx.segment_reduce(load.x, op, offsets=load.offsets)}
    result_bytes = load.result_elements * (8 if op == "argmax" else load.x.itemsize)
    return load.case(
        ours | (sum_peers(load) if with_peers else {}),
        lambda _, rows: exact_reduction(load.x[rows].double(), op),
        by_row=False,
        bytes_moved=load.x.nbytes + result_bytes,
    )


def exact_gradient(function: Callable[[Tensor], Tensor], rows: Tensor, upstream: Tensor) -> Tensor:
    wide = rows.detach().double().requires_grad_()
    return torch.autograd.grad(function(wide), wide, upstream.double())[0]


def backward_case(load: Workload, op: str) -> Case:
    x = load.x.requires_grad_()
    result = tx.segment_reduce(x, op, offsets=load.offsets)
    upstream = torch.randn_like(result)
    return load.case(
        {OURS: lambda: torch.autograd.grad(result, x, upstream, retain_graph=True)[0]},
        lambda s, rows: exact_gradient(partial(exact_reduction, op=op), x[rows], upstream[s]),
        by_row=True,
        bytes_moved=x.nbytes * (1 if op == "sum" else 2) + upstream.nbytes,
    )


def softmax_case(load: Workload) -> Case:
    """Forward plus backward."""
    x, upstream = load.x.requires_grad_(), torch.randn_like(load.x)
    forms = {OURS: partial(tx.segment_softmax, offsets=load.offsets)}
    if importlib.util.find_spec("torch_geometric"):
        softmax = importlib.import_module("torch_geometric.utils").softmax
        forms["pyg_index"] = partial(softmax, index=load.ids(), num_nodes=load.count)
        forms["pyg_ptr"] = partial(softmax, ptr=load.offsets)

    def both_passes(forward: Candidate) -> Tensor:
        return torch.autograd.grad(forward(x), x, upstream)[0]

    case = load.case(
        {name: partial(both_passes, forward) for name, forward in forms.items()},
        lambda _, rows: exact_gradient(partial(torch.softmax, dim=0), x[rows], upstream[rows]),
        by_row=True,
        bytes_moved=5 * x.nbytes + load.offsets.nbytes,
    )
    case.uncapturable = {"pyg_ptr"}
    return case


def family(
    make_case: Callable[[Workload], Case],
    widths: Sequence[int] = WIDTHS,
    workload: Callable[[int, str], Workload] = Workload,
) -> Callable[[], Iterator[Case]]:
    return lambda: (make_case(workload(w, name)) for w in widths for name in DISTRIBUTIONS)


FAMILIES: Families = {
    "segment": family(partial(forward_case, with_peers=True)),
    "segment-bf16": family(forward_case, workload=partial(Workload, dtype=torch.bfloat16)),
    "segment-max": family(partial(forward_case, op="max")),
    "segment-argmax": family(partial(forward_case, op="argmax")),
    "segment-odd-widths": family(forward_case, [3, 17, 33, 127]),
    "segment-sum-backward": family(partial(backward_case, op="sum")),
    "segment-max-backward": family(partial(backward_case, op="max")),
    "softmax": family(softmax_case, [1, 8], partial(Workload, values=2**23)),
    "cpu-segment": family(
        partial(forward_case, with_peers=True),
        workload=partial(Workload, values=2**22, device="cpu"),
    ),
}
