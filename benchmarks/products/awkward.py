"""Ordinary but awkward calls, each against the plain PyTorch way to get the same result.

`awkward` has fixed samples of each kind, and `awkward-sweep` draws others from a seed.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ext as tx
from benchmarks.harness.timing import OURS, Candidate, Case, Families, Inputs, relative_error
from benchmarks.products.gemm import Shape, product_case

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64
NAMES = {BF16: "bf16", torch.float16: "fp16", FP32: "fp32", FP64: "fp64"}
PRODUCTS: list[tuple[Shape, str]] = [
    ((768, 3072, 8192, "tn"), "bf16"),
    ((1024, 1024, 1024, "nt"), "bf16"),
    ((128, 4096, 14336, "nt"), "bf16"),
    ((16, 4096, 8192, "tn"), "bf16"),
    ((8, 4096, 8192, "tn"), "bf16"),
    ((36, 1938, 12210, "nn"), "bf16"),
    ((3834, 10118, 33, "tn"), "bf16"),
    ((8514, 25, 4806, "nt"), "fp32"),
    ((131, 1950, 14, "nn"), "fp32"),
]
# The most values in a drawn case's tensors.
MOST_VALUES = 1 << 26


def normal(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def case(
    name: str,
    make_inputs: Callable[[], Inputs],
    ours: Candidate,
    stock: Candidate,
    *,
    learns: Sequence[int] = (),
) -> Case:
    """With `learns`, the backward pass runs too, for the inputs at those positions."""
    sample = make_inputs()
    result = stock(*sample)
    upstream = torch.randn_like(result, memory_format=torch.contiguous_format) if learns else None

    def passes(forward: Candidate, *inputs: Tensor) -> Sequence[Tensor]:
        leaves = [x.detach().requires_grad_(i in learns) for i, x in enumerate(inputs)]
        result = forward(*leaves)
        if upstream is None:
            return [result]
        wanted = [leaves[i] for i in learns]
        return result.detach(), *torch.autograd.grad(result, wanted, upstream.to(result.dtype))

    def error_of(outcome: Sequence[Tensor], inputs: Inputs) -> float:
        exact = passes(stock, *(x.double() if x.is_floating_point() else x for x in inputs))
        return float(torch.tensor(list(map(relative_error, outcome, exact))).max())

    return Case(
        name=f"{NAMES[sample[0].dtype]} {name}" + (", backward" if learns else ""),
        make_inputs=make_inputs,
        candidates={OURS: partial(passes, ours), "torch": partial(passes, stock)},
        error_of=error_of,
        # A single sum may cancel.
        tolerance=max(torch.finfo(sample[0].dtype).eps, 1e-5) * (1 if result.dim() else 16),
        bytes_moved=sum(x.nbytes for x in (*sample, result)) * (2 if learns else 1),
        measures_memory=True,
    )


def matmul_case(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, views: str = "nn", **options: Any
) -> Case:
    """A view is n for contiguous, t for transposed, or s for a slice of wider rows."""

    def operand(shape: Sequence[int], view: str) -> Tensor:
        if view == "t" and len(shape) > 1:
            return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
        return normal(*shape[:-1], shape[-1] + 3 * (view == "s"), dtype=dtype)[..., : shape[-1]]

    name = " @ ".join(str(list(shape)) for shape in shapes) + f" {views}"
    inputs = lambda: list(map(operand, shapes, views))  # noqa: E731
    return case(name, inputs, tx.matmul, torch.matmul, **options)


def sequence_first_case(batch: int, length: int, inputs: int, outputs: int, **options: Any) -> Case:
    return case(
        f"[{batch}, {length}, {inputs}].transpose(0, 1) @ [{inputs}, {outputs}]",
        lambda: (normal(batch, length, inputs).transpose(0, 1), normal(inputs, outputs)),
        tx.matmul,
        torch.matmul,
        **options,
    )


def gate_case(rows: int, outputs: int, inputs: int) -> Case:
    return case(
        f"gate of {rows} rows, frozen [{outputs}, {inputs}]",
        lambda: (normal(rows, inputs), normal(outputs, inputs), normal()),
        lambda x, weight, gate: tx.linear(x, weight, alpha=gate),
        lambda x, weight, gate: gate * F.linear(x, weight),
        learns=[2],
    )


def inner_segments_case(
    outer: int, length: int, count: int, op: str, dtype: torch.dtype, **options: Any
) -> Case:
    """Equal segments along the last dimension, which PyTorch takes as a view."""
    offsets = torch.arange(count + 1, device="cuda") * length

    def ours(x: Tensor) -> Tensor:
        if op == "softmax":
            return tx.segment_softmax(x, offsets=offsets, dim=1)
        return tx.segment_reduce(x, op, offsets=offsets, dim=1)

    def stock(x: Tensor) -> Tensor:
        result: Tensor = getattr(x.view(outer, count, length), {"max": "amax"}.get(op, op))(2)
        return result.flatten(1)

    name = f"{op} of [{outer}, {count} x {length}]"
    return case(name, lambda: [normal(outer, count * length, dtype=dtype)], ours, stock, **options)


def view_case(shape: Sequence[int], index: tuple[slice, ...], dtype: torch.dtype) -> Case:
    kept = list(torch.empty(shape, device="meta")[index].shape)
    inputs = lambda: [normal(*shape, dtype=dtype).abs_()[index]]  # noqa: E731
    return case(
        f"mean of {kept} in {list(shape)}", inputs, partial(tx.reduce, op="mean"), torch.mean
    )


def clumps_case(rows: int, count: int, width: int) -> Case:
    ids = torch.arange(rows, device="cuda") // 2
    ids[rows // 2 :] += count - rows
    return case(
        f"[{rows}, {width}] in two clumps of {count} segments",
        lambda: [normal(rows, width, dtype=FP32)],
        partial(tx.segment_reduce, segment_ids=ids, num_segments=count),
        lambda x: x.new_zeros(count, width).index_add_(0, ids, x),
    )


def padded_case(batch: int, rows: int, width: int, dtype: torch.dtype) -> Case:
    lengths = torch.randint(1, rows + 1, (batch,), device="cuda")
    starts = torch.arange(batch, device="cuda") * rows

    def masked(x: Tensor) -> Tensor:
        mask = torch.arange(rows, device="cuda") < lengths[:, None]
        return (x * mask[..., None]).sum(1) / lengths[:, None]

    return case(
        f"mean of a padded [{batch}, {rows}, {width}]",
        lambda: [normal(batch, rows, width, dtype=dtype)],
        lambda x: tx.segment_reduce(x.flatten(0, 1), "mean", offsets=starts, ends=starts + lengths),
        masked,
        learns=[0],
    )


def batched_lengths_case(batch: int, rows: int, width: int, count: int, op: str) -> Case:
    cuts = torch.randint(rows + 1, (batch, count - 1), device="cuda").sort().values
    lengths = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=rows).diff()
    options: dict[str, Any] = {"reduce": op, "lengths": lengths, "axis": 1, "initial": 0}
    return case(
        f"{op} of [{batch}, {rows}, {width}] by lengths [{batch}, {count}]",
        lambda: [normal(batch, rows, width, dtype=FP32)],
        partial(tx.compat.segment_reduce, **options),
        partial(torch.segment_reduce, **options, unsafe=True),
        learns=[0],
    )


def partials_case(shape: Sequence[int], dtype: torch.dtype) -> Case:
    inputs = lambda: [normal(*shape, dtype=dtype)]  # noqa: E731
    return case(f"splitk_reduce of {list(shape)}", inputs, tx.splitk_reduce, lambda x: x.sum(0))


def samples() -> Iterator[Case]:
    yield matmul_case([(1 << 23, 3), (3, 3)], FP32)
    yield matmul_case([(1, 4097), (4097, 50257)], BF16, "nt")
    yield matmul_case([(1 << 26,), (1 << 26,)], FP32)
    yield matmul_case([(1 << 20, 4, 4), (1 << 20, 4, 1)], FP32)
    yield matmul_case([(64, 1, 256, 128), (1, 64, 128, 256)], BF16, learns=[0, 1])
    yield matmul_case([(512, 1, 32, 32), (1, 8, 32, 32)], FP64)
    yield gate_case(8, 32768, 4096)
    yield inner_segments_case(1 << 20, 8, 2, "softmax", FP32)
    yield view_case((16384, 8192), (slice(None), slice(4096)), FP32)
    yield clumps_case(1000, 1 << 24, 1)
    yield padded_case(4096, 128, 128, BF16)
    yield batched_lengths_case(256, 1024, 64, 64, "sum")
    yield partials_case((8, 4095, 1001), BF16)
    yield partials_case((1 << 20, 3, 3), FP32)
    for shape, kind in PRODUCTS:
        yield product_case(shape, kind)


class Drawn:
    """Each method draws a case of one kind."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(f"awkward {seed}")

    def sizes(self, *ranges: tuple[int, int]) -> list[int]:
        """Log-uniform, and often a power of two, with a product of 2^16 to MOST_VALUES."""
        while True:
            logs = [self.random.uniform(math.log2(low), math.log2(high)) for low, high in ranges]
            sizes = [2 ** round(x) if self.random.random() < 0.4 else round(2**x) for x in logs]
            if 1 << 16 <= math.prod(sizes) <= MOST_VALUES:
                return sizes

    def dtype(self) -> torch.dtype:
        return self.random.choices(list(NAMES), [4, 1, 4, 1])[0]

    def learns(self, count: int) -> range:
        return range(count if self.random.random() < 0.4 else 0)

    def product(self, *shapes: Sequence[int]) -> Case:
        views = "".join(self.random.choices("nts", [3, 3, 1], k=2))
        return matmul_case(shapes, self.dtype(), views, learns=self.learns(2))

    def thin(self) -> Case:
        sides = [*self.sizes((1, 1 << 16), (16, 1 << 22)), self.random.choice([1, 1, 2, 3, 8, 15])]
        sides[2] = min(sides[2], 4 * MOST_VALUES // max(sides))
        m, n, k = self.random.sample(sides, 3)
        return self.product((m, k), (k, n))

    def vector(self) -> Case:
        rows, k = self.sizes((1, 1 << 16), (16, 1 << 22))
        return self.product(*self.random.choice([[(rows, k), (k,)], [(k,), (k, rows)]]))

    def tiny(self) -> Case:
        batch, m, n, k = self.sizes((256, 1 << 20), (1, 32), (1, 32), (1, 32))
        return self.product((batch, m, k), (batch, k, n))

    def broadcast(self) -> Case:
        outer, inner, m, n, _ = self.sizes((2, 128), (2, 32), (4, 256), (4, 256), (1, 2))
        k = self.random.choice([16, 33, 64, 100, 128])
        whole = (outer, inner)
        batches = [(outer, 1), (1, inner)], [whole, (outer, 1)], [whole, (inner,)], [(), whole]
        of_a, of_b = self.random.choice(batches)
        return self.product((*of_a, m, k), (*of_b, k, n))

    def gate(self) -> Case:
        return gate_case(
            self.random.choice([1, 8, 100, 2048]), *self.sizes((256, 32768), (256, 8192))
        )

    def inner_segments(self) -> Case:
        sizes = self.sizes((64, 1 << 20), (2, 512), (1, 16))
        op = self.random.choice(["sum", "mean", "max", "logsumexp", "softmax"])
        outer, length, count = sizes
        return inner_segments_case(outer, length, count, op, self.dtype(), learns=self.learns(1))

    def view(self) -> Case:
        shape = self.sizes(*[(4, 8192)] * self.random.choice([2, 3]))
        parts = [[slice(None), slice(n // 2), slice(1, None), slice(None, None, 2)] for n in shape]
        return view_case(shape, tuple(map(self.random.choice, parts)), self.dtype())

    def clumps(self) -> Case:
        count, width = self.sizes((4096, 1 << 24), (1, 128))
        return clumps_case(self.random.choice([100, 1000, 4000]), count, width)

    def padded(self) -> Case:
        batch, rows, width = self.sizes((8, 8192), (8, 1024), (1, 1024))
        return padded_case(batch, rows, width, self.dtype())

    def batched_lengths(self) -> Case:
        batch, rows, width = self.sizes((4, 1024), (64, 4096), (1, 256))
        op = self.random.choice(["sum", "mean", "max"])
        return batched_lengths_case(batch, rows, width, self.random.choice([4, 16, 64]), op)

    def partials(self) -> Case:
        return partials_case(self.sizes((2, 1 << 16), (1, 4096), (1, 4096)), self.dtype())

    def sequence_first(self) -> Case:
        batch, length, inputs = self.sizes((2, 512), (8, 4096), (128, 4096))
        outputs = self.random.choice([256, 768, 2048])
        return sequence_first_case(batch, length, inputs, outputs, learns=self.learns(2))


def sweep(seed: int, rounds: int = 5) -> Iterator[Case]:
    drawn = Drawn(seed)
    products = [drawn.thin, drawn.thin, drawn.vector, drawn.tiny, drawn.broadcast, drawn.gate]
    reductions = [drawn.inner_segments, drawn.view, drawn.clumps, drawn.padded]
    for draw in [
        *products,
        *reductions,
        drawn.batched_lengths,
        drawn.partials,
        drawn.sequence_first,
    ]:
        yield from (draw() for _ in range(rounds))


def families(seed: int) -> Families:
    return {"awkward": samples, "awkward-sweep": partial(sweep, seed)}
