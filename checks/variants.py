"""Launches every CUDA kernel of the library, on small ragged inputs, for compute-sanitizer.

The tests check the results. With --coverage, fails unless each kernel in the binary was launched.
"""

import itertools
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from torch_ext._library import ops
from torch_ext._ops.devices import can
from torch_ext._ops.edges import scatter_reduce, take_rows
from torch_ext._ops.plan import LightPlan, Plan, forced
from torch_ext._ops.products import ACTIVATIONS

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
KINDS = [(torch.bfloat16, "half"), (torch.float16, "half")]
KINDS += [(torch.float32, "tf32"), (torch.float32, "fp32")]
# Together they take each branch of the Hopper kernel: (layout, N, plan's options).
GEMM_SETTINGS: list[tuple[str, int, dict[str, Any]]] = [
    ("nt", 296, {}),
    ("tn", 296, {"pingpong": True, "cluster_rows": 2}),
    ("nn", 291, {"cluster_rows": 2, "cluster_cols": 2}),
    ("tt", 296, {"swapped": True, "split_k": 2}),
    ("nt", 291, {"stream_k": True, "cluster_cols": 2}),
]


def values(*shape: int, dtype: torch.dtype) -> Tensor:
    return (torch.randn(shape) * 2).to(dtype).cuda()


def by_columns(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return values(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


def products() -> None:
    activations = itertools.cycle([*ACTIVATIONS, None, None])
    for dtype, math in KINDS:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if math == "tf32" else "ieee"
        for layout, n, options in GEMM_SETTINGS:
            m, k = 264, 328
            a = values(m, k, dtype=dtype) if layout[0] == "n" else values(k, m, dtype=dtype).T
            b = values(k, n, dtype=dtype) if layout[1] == "n" else values(n, k, dtype=dtype).T
            wide = torch.float32 if layout[0] == "t" else dtype
            addends = values(m, n, dtype=wide), values(n, dtype=wide), values(dtype=wide), None
            for rows, cols in ops._gemm_consumer_shapes(math):
                compact = math == "half" and rows * cols <= 64 * 64 and layout == "tn"
                activation = next(activations)
                op = ops._gemm_with_pre_activation if activation else ops._gemm
                with forced(Plan(rows, cols, compact=compact, **options)):
                    op(a, b, *addends, 1, 2, wide, None, activation)
        x, y = values(150, 1000, dtype=dtype), values(1000, 200, dtype=dtype)
        for plan in [
            Plan(64, 128, cluster_cols=2, split_k=2),
            Plan(64, 64, pingpong=True, swapped=True, split_k=4),
            Plan(64, 32, cluster_cols=2, split_k=4),
        ]:
            with forced(plan._replace(sums_in_cluster=True)):
                tx.gemm(x, y, y[:150], bias=y[0])
        for plan in [Plan(64, 144), Plan(128, 144, pingpong=True), Plan(64, 48, split_k=2)]:
            with forced(plan._replace(swapped=True) if math == "half" else None):
                tx.gemm(x, y, bias=y[0])
        x, y = values(267, 331, dtype=dtype), values(331, 331, dtype=dtype)
        for cols in ops._shifted_widths(math):
            with forced(Plan(64, cols, cluster_cols=2, shifts=True)):
                tx.gemm(x, y.T)
            with forced(Plan(64, cols, split_k=2, shifts=True)):
                tx.gemm(x.T, y[:267])
    # More tiles than SMs, so that the staging buffers and the pipeline are reused.
    for dtype in (torch.bfloat16, torch.float32):
        x = values(300, 16, 16, dtype=dtype)
        with forced(Plan(64, 32, pingpong=True)):
            tx.gemm(x, x, x)
    # With few SMs, workers draw claims, pass them through the cluster, and lap the ring of tiles.
    torch._C._set_sm_carveout_experimental(
        torch.cuda.get_device_properties().multi_processor_count - 4
    )
    for dtype, cluster_cols in [(torch.bfloat16, 1), (torch.bfloat16, 2), (torch.float32, 2)]:
        x = values(50, 64, 40, dtype=dtype)
        with forced(Plan(64, 32, pingpong=True, cluster_cols=cluster_cols)):
            tx.gemm(x, x.mT)
    torch._C._set_sm_carveout_experimental(None)
    with forced(hopper=True):
        for dtype in FLOATS:
            tx.gemm(values(9, 14, dtype=dtype)[:, ::2], values(7, 9, dtype=dtype))


def light_products() -> None:
    def operand(shape: tuple[int, int], is_by_columns: bool, dtype: torch.dtype) -> Tensor:
        if is_by_columns:
            return operand(shape[::-1], False, dtype).mT
        # memcheck counts 16 bytes for a cp.async that copies fewer, so the last vector is whole.
        count = 2 * shape[0] * shape[1]
        return values(count + -count % (16 // dtype.itemsize), dtype=dtype)[:count].view(2, *shape)

    torch.backends.cuda.matmul.fp32_precision = "ieee"
    has_direct = can(torch.device("cuda", 0), "multiply")
    # (row warps, column warps, lanes along K, slices): alone, in a cluster, and with partials.
    sharings = [(2, 2, 1, 1), (1, 1, 4, 3), (2, 1, 2, 10)]
    layouts = itertools.cycle(itertools.product([False, True], repeat=2))
    for dtype in FLOATS:
        widths = [8, 16, 32, 48, 64][: has_direct * (5 if dtype.itemsize == 2 else 3)]
        plans = [LightPlan(False, 32, cols, *each) for cols in widths for each in sharings]
        for tile, lanes in itertools.product([(1, 1), (1, 4), (4, 4)], [(1, 1), (64, 2)]):
            plans.append(LightPlan(True, *tile, 1, 1, *lanes))
        for plan, (m, n, k) in zip(plans, itertools.cycle([(77, 35, 651), (40, 72, 328)])):
            a, b = map(operand, [(m, k), (k, n)], next(layouts), [dtype] * 2)
            with forced(plan):
                tx.gemm(a, b, values(m, n, dtype=dtype), bias=values(n, dtype=dtype))


def segmented_products() -> None:
    # The lengths of the segments of N, and of K.
    shapes = [((136, 72, 8), (72,)), ((136,), (200, 8))]
    for dtype, (widths, depths), cluster_rows in itertools.product(FLOATS[:2], shapes, (1, 2)):
        inputs = [values(150, k, dtype=dtype) for k in depths]
        weights = [values(n, k, dtype=dtype) for k in depths for n in widths]
        with forced(Plan(64, 128, cluster_rows=cluster_rows)):
            ops._segmented_gemm(inputs, weights, None)
            ops._segmented_gemm(inputs, [x.T.contiguous().T for x in weights], None)


def grouped_products() -> None:
    # Rows in no group at both ends, an empty group, and groups of less and more than a tile.
    offsets = torch.tensor([2, 3, 3, 70, 270, 273]).cuda()
    groups, rows, k = len(offsets) - 1, 280, 72
    activations = itertools.cycle([*ACTIVATIONS, None])
    # (layout, N, plan's options).
    settings: list[tuple[str, int, dict[str, Any]]] = [
        ("nt", 136, {}),
        ("tn", 136, {"pingpong": True, "cluster_rows": 2}),
        ("nn", 75, {"cluster_cols": 2}),
    ]
    for (dtype, math), (layout, n, options) in itertools.product(KINDS, settings):
        torch.backends.cuda.matmul.fp32_precision = "tf32" if math == "tf32" else "ieee"
        wide = torch.float32 if layout[0] == "t" else dtype
        bias, alpha = values(groups, n, dtype=wide), values(dtype=wide)
        bounds = offsets.int() if layout[0] == "t" else offsets
        for shapes in [((rows, k), (groups, k, n), (rows, n)), ((k, rows), (rows, n), (k, n))]:
            a, b = (
                values(*shape, dtype=dtype) if order == "n" else by_columns(shape, dtype)
                for shape, order in zip(shapes, layout, strict=False)
            )
            c = values(*shapes[2], dtype=wide)
            for consumer in ops._gemm_consumer_shapes(math):
                activation = next(activations)
                op = ops._grouped_gemm_with_pre_activation if activation else ops._grouped_gemm
                with forced(Plan(*consumer, **options)):
                    op(a, b, c, bias, alpha, None, 1, 2, wide, activation, bounds)


def blocks() -> None:
    activations = itertools.cycle(ACTIVATIONS)

    def both_passes(function: Callable[..., Tensor], dtype: torch.dtype, *shapes: Any) -> None:
        leaves = [(values(*shape, dtype=dtype) / 8).requires_grad_() for shape in shapes]
        function(*leaves).sum().backward()

    def mlps(dtype: torch.dtype) -> None:
        activation: Any = next(activations)
        shapes = [(150, 72), (203, 72), (40, 203), (203,), (203, 72)]

        def mlp(x: Tensor, up: Tensor, down: Tensor, bias: Tensor, gate: Any = None) -> Tensor:
            return tx.mlp(x, up, down, gate=gate, up_bias=bias, activation=activation)

        both_passes(mlp, dtype, *shapes)
        both_passes(mlp, dtype, *shapes[:-1])

    target = torch.randint(-1, 291, (150,)).cuda()
    few = target.where(target % 4 == 0, -1)

    def losses(dtype: torch.dtype, **options: Any) -> None:
        def loss(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return tx.linear_cross_entropy(x, weight, target, bias, ignore_index=-1, **options)

        def logprobs(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            shared: Any = {
                "softcap": options.get("softcap"),
                "ignore_index": -1,
                "statistics": True,
            }
            return tx.linear_logprobs(x, weight, few, bias, temperature=0.7, **shared).logprobs

        for function in (loss, logprobs):
            both_passes(function, dtype, (150, 72), (291, 72), (291,))

    for dtype, (rows, cols) in itertools.product(FLOATS[:2], ops._block_consumer_shapes()):
        with forced(Plan(rows, cols, pingpong=True, cluster_cols=2)):
            mlps(dtype)
            losses(dtype, softcap=30.0)
        with forced(Plan(rows, cols)):
            losses(dtype, label_smoothing=0.1)
    for dtype in FLOATS:
        # No fused kernel has this tile.
        with forced(Plan(64, 64)):
            mlps(dtype)
        with forced(cublas=True):
            losses(dtype, softcap=30.0)


def mixtures_of_experts() -> None:
    activations = itertools.cycle(ACTIVATIONS)

    def run(
        dtype: torch.dtype, ids: Tensor, experts: int, inner: int, biased: bool, **options: Any
    ) -> None:
        shapes = [(len(ids), 72), ids.shape, (experts, 2 * inner, 72), (experts, 72, inner)]
        shapes += [(experts, 2 * inner), (experts, 72)] if biased else []
        x, weights, up, down, *biases = (
            (values(*shape, dtype=dtype) / 8).requires_grad_() for shape in shapes
        )
        options |= dict(zip(("up_bias", "down_bias"), biases, strict=False))
        options["activation"] = next(activations)
        moe = partial(tx.moe, x, ids, weights, up, down, **options)
        moe().sum().backward()
        with torch.no_grad():
            moe()

    # Slots of another rank, empty groups, and groups of less and more than a tile.
    ids = torch.tensor([-1, 1, 1, 1, 1, 1, 3, 5])[torch.randint(8, (150, 3))].cuda()
    for dtype, consumer in itertools.product(FLOATS[:2], [(64, 256), (64, 128), (128, 128)]):
        with forced(Plan(*consumer, pingpong=True, cluster_cols=2)):
            run(dtype, ids, 5, 192, biased=True)
        with forced(Plan(*consumer)):
            run(dtype, ids.int(), 5, 64, biased=False)
    # One token, and a sort by several blocks.
    for tokens, index_dtype in itertools.product((1, 2500), (torch.int32, torch.int64)):
        many = torch.randint(-1, 301, (tokens, 8), dtype=index_dtype).cuda()
        run(torch.bfloat16, many, 300, 64, biased=False)
    for dtype in FLOATS:
        run(dtype, ids, 5, 75, biased=True)
        run(dtype, ids, 5, 64, biased=False, limit=0.5, up_offset=1.0, interleaved=True)
    with forced(cublas=True):
        run(torch.bfloat16, ids, 5, 64, biased=False)


def fp8_products() -> None:
    kinds = itertools.cycle(itertools.product([torch.float8_e4m3fn, torch.float8_e5m2], repeat=2))
    results = itertools.cycle(FLOATS[:3])
    # The rows of a and of b, and the k blocks, that have scales of their own.
    grains = itertools.cycle([(264, 3, 3), (264, 0, 1), (3, 0, 3)])
    offsets = torch.tensor([2, 3, 3, 70, 250, 253]).cuda()
    for (layout, n, options), consumer in itertools.product(
        GEMM_SETTINGS, ops._gemm_consumer_shapes("fp8")
    ):
        (of_a, of_b), dtype, (rows, cols, k_blocks) = next(kinds), next(results), next(grains)
        a = values(264, 328, dtype=of_a) if layout[0] == "n" else by_columns((264, 328), of_a)
        b = values(5, 328, n, dtype=of_b) if layout[1] == "n" else by_columns((5, 328, n), of_b)
        b_scale = values(5, k_blocks, cols or n, dtype=torch.float32)
        keywords: dict[str, Any] = {
            "a_scale": values(rows, k_blocks, dtype=torch.float32),
            "out_dtype": dtype,
        }
        bias = values(5, n, dtype=dtype)
        with forced(Plan(*consumer, **options | {"swapped": False})):
            tx.gemm(a, b[0], bias[0], bias=bias[0], b_scale=b_scale[0], **keywords)
            tx.grouped_gemm(a, b, offsets=offsets, bias=bias, b_scale=b_scale, **keywords)
            tx.grouped_gemm(a, b[0], offsets=offsets, b_scale=b_scale[0], **keywords)


def fp8_blocks() -> None:
    ids = torch.randint(-1, 4, (150, 2)).cuda()
    for dtype, activation, width in zip(FLOATS[:3], ACTIVATIONS, (72, 75, 72), strict=False):
        shapes = [(150, width), (150, 2), (3, 272, width), (3, width, 136), (3, 272)]
        x, weights, up, down, bias = (
            (values(*s, dtype=dtype) / 8).requires_grad_() for s in shapes
        )
        options: dict[str, Any] = {"activation": activation, "precision": "fp8"}
        tx.moe(x, ids, weights, up, down, up_bias=bias, **options).sum().backward()
        for gate in up[1, :136], None:
            tx.mlp(
                x, up[0, :136], down[0], gate=gate, up_bias=bias[0, :136], **options
            ).sum().backward()
        tx.linear(x, down[0].T, **options).sum().backward()


def tamed(x: Tensor, op: str) -> Tensor:
    """Keeps a long product finite."""
    return x.sign() if op == "prod" else x


def dense_reductions() -> None:
    for dtype, (rows, cols) in itertools.product(FLOATS, [(700, 40), (5, 131)]):
        x = values(rows, cols, dtype=dtype)
        ops._epilogue_backward(x, x, "gelu", x, None, 2, dtype, dtype, dtype, dtype)
        tx.splitk_reduce(x, x[0], alpha=2)
        tx.splitk_reduce(x, out_dtype=torch.float64)
    for shape in itertools.product((3, 9), (50, 52), (131,)):
        x = values(*shape, dtype=torch.float32)
        tx.splitk_reduce(x, x[0])
        tx.splitk_reduce(x[..., 1:])
    tx.splitk_reduce(values(9000, 3, dtype=torch.float32))


def row_kernels() -> None:
    # Several teams in a warp, several warps in a team, odd rows, and more than a team holds.
    for dtype, shape in itertools.product(FLOATS, [(70, 24), (900, 1032), (9, 77), (3, 8200)]):
        x, weight = values(*shape, dtype=dtype), values(shape[1], dtype=dtype)
        leaves = [each.requires_grad_() for each in (x, weight, weight.clone().detach())]
        outputs = tx.layer_norm(*leaves, residual=values(*shape, dtype=dtype))
        torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
        tx.rms_norm(x, weight).sum().backward()
        table = values(shape[0], 16, dtype=dtype)
        for interleaved in (False, True):
            tx.rotary(x, table, table, interleaved=interleaved).sum().backward()


def heads() -> None:
    # Whole chunks, wide tables, and an odd size. The first has several turns for a block.
    cases = [(x, x, 64, 64, 3000) for x in FLOATS[:2]] + [(x, x, 80, 32, 9) for x in FLOATS]
    for dtype, wide, size, rotated, rows in [*cases, (FLOATS[0], FLOATS[2], 21, 10, 9)]:
        shapes = [(2, rows, 24), *((count * size, 24) for count in (3, 1, 1)), (size,), (size,)]
        x, *weights = (values(*shape, dtype=dtype).requires_grad_() for shape in shapes)
        tables = [values(rows, rotated, dtype=wide)] * 2
        for norms in (weights[3:], [None, None]):
            layers = (x, *weights[:3], None, None, None)
            results = ops._projections(*layers, *norms, *tables, size, 1e-6, joins=True)
            torch.autograd.backward(results, list(map(torch.ones_like, results)))


def adapters() -> None:
    # More steps of K under each epilogue, beside paired weights too, and the path that adds a term.
    shapes = [
        (300, 136),
        (256, 136),
        (256, 136),
        (136, 256),
        (9, 136),
        (256, 9),
        (70, 256),
        (136, 70),
    ]
    x, up, gate, down, *factors = (
        values(*shape, dtype=torch.bfloat16).requires_grad_() for shape in shapes
    )
    names = ["lora_a1", "lora_b1", "lora_a2", "lora_b2"]
    for plan in (Plan(64, 128, pingpong=True, cluster_rows=2), Plan(64, 128, split_k=2)):
        with forced(plan):
            ops._lora_mlp(
                x, up, down, gate=gate, **dict(zip(names, factors, strict=True))
            ).sum().backward()
            tx.linear(x, up, activation="gelu", lora=(factors[0], factors[1], 2.0)).sum().backward()
    # The thin gradients' kernels, with a ragged last band and slice.
    for dtype, rank in itertools.product((torch.bfloat16, torch.half, torch.double), (9, 20)):
        sizes = (300, 24), (584, 24), (rank, 24), (584, rank)
        x, weight, a, b = (values(*size, dtype=dtype).requires_grad_() for size in sizes)
        tx.linear(x, weight, lora=(a, b, 2.0)).square().sum().backward()
    # Terms of experts.
    of_experts = (70, 72), (70, 2), (3, 128, 72), (3, 72, 64), (3, 8, 72), (3, 128, 8)
    x, scores, up, down, a, b = (values(*size, dtype=torch.bfloat16) for size in of_experts)
    ids = torch.randint(-1, 3, (70, 2), device="cuda")
    adapter = {"lora_a0": a.requires_grad_(), "lora_b0": b}
    ops._lora_moe(x.requires_grad_(), ids, scores, up, down, **adapter).sum().backward()


def operators_for(dtype: torch.dtype) -> list[Any]:
    names = ["sum", "min", "max", "prod", "argmin", "argmax"]
    return [*names, "mean", "logsumexp"] if dtype.is_floating_point else names


def short_strands(dtype: torch.dtype) -> None:
    x, y = values(600, 45, 3, dtype=dtype), values(600, 3, 3, dtype=dtype)
    offsets = torch.tensor([1, 4, 4, 43]).cuda()
    for op in operators_for(dtype):
        tx.segment_reduce(tamed(x, op), op, offsets=offsets, dim=1)
    tx.segment_expand(y, offsets=offsets, size=45, dim=1)
    if dtype.is_floating_point:
        ops._segment_gradient(x, x, "softmax", offsets, None, 1, None)
        for op in ("max", "prod", "logsumexp"):
            ops._segment_gradient(y, tamed(x, op), op, offsets, None, 1, None)


def segmented_reductions() -> None:
    lengths = torch.tensor([0, 3, 1500, 0, 0, 40, 1, 9])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).cuda()
    ids, rows = torch.repeat_interleave(lengths).cuda(), int(lengths.sum())
    # Long runs of empty segments.
    tx.segment_softmax(values(rows, dtype=torch.float32), segment_ids=ids * 700, num_segments=5600)
    for unsafe in (False, True):
        data, each = values(3, rows, dtype=torch.float32), lengths.expand(3, -1).cuda()
        tx.compat.segment_reduce(data, "sum", lengths=each, axis=1, unsafe=unsafe)
    extremes = ["min", "max", "prod", "logsumexp"]
    for dtype in [*FLOATS, torch.int32, torch.int64]:
        floating, names = dtype.is_floating_point, operators_for(dtype)
        for x in (values(1001, dtype=dtype), values(8_500_000 // dtype.itemsize, dtype=dtype)):
            for op in names:
                tx.reduce(tamed(x, op), op)
        for cols, op in itertools.product((16, 13), names):
            tx.reduce(tamed(values(700, 24, dtype=dtype), op)[:, :cols], op)
        short_strands(dtype)
        for width, op in zip(itertools.cycle((1, 5, 40)), names):
            x = tamed(values(rows, width, dtype=dtype), op)
            tx.segment_reduce(x, op, segment_ids=ids * 700, num_segments=9000)
        # The scan has a kernel for each power of two.
        for width, op in itertools.product((2, 7, 13, 33), ("sum", "max")):
            tx.segment_reduce(values(rows, width, dtype=dtype), op, offsets=offsets)
            # Segments with ends of their own take the walk instead.
            x = values(rows, width, dtype=dtype)
            tx.segment_reduce(x, op, offsets=offsets[:-1] // 2, ends=offsets[1:])
        for width in (1, 3, 8):
            x, y = values(rows, width, dtype=dtype), values(len(lengths), width, dtype=dtype)
            for op in names:
                tx.segment_reduce(tamed(x, op), op, offsets=offsets)
            tx.segment_reduce(x, segment_ids=ids.int() if width == 3 else ids, num_segments=9)
            tx.segment_expand(y, offsets=offsets, size=rows)
            if floating:
                tx.segment_softmax(x, offsets=offsets)
                ops._segment_gradient(x, x, "softmax", offsets, None, 0, None)
                for starts, ends in [(offsets, None), (offsets[:-1] // 2, offsets[1:])]:
                    ops._segment_expand(y, starts, ends, rows, 0, True, None)
                    for op in extremes:
                        ops._segment_gradient(y, tamed(x, op), op, starts, ends, 0, None)


def gathered_reductions() -> None:
    # A hub on either side, and edges in no segment at both ends.
    lengths = torch.tensor([0, 3, 1500, 0, 0, 40, 1, 9])
    offsets = (torch.nn.functional.pad(lengths.cumsum(0), (1, 0)) + 2).cuda()
    rows, edges = 70, int(lengths.sum()) + 3
    index, targets = ((torch.rand(edges) ** 4 * n).long().cuda() for n in (rows, len(lengths)))
    ways: list[Callable[..., Tensor]] = [
        partial(tx.segment_reduce, offsets=offsets, index=index),
        partial(scatter_reduce, targets=targets, count=len(lengths), index=index),
        partial(tx.segment_reduce, offsets=offsets[:-1] // 2, ends=offsets[1:], index=index),
        partial(scatter_reduce, targets=targets.int(), count=300, index=index.int()),
        partial(tx.segment_reduce, offsets=offsets.int(), index=index.int()),
    ]
    in_turn = itertools.cycle(ways)

    def both_passes(function: Callable[..., Tensor], **inputs: Tensor) -> None:
        leaves = {k: x.detach().requires_grad_(x.is_floating_point()) for k, x in inputs.items()}
        if (result := function(**leaves)).requires_grad:
            result.backward(torch.ones_like(result))

    # Heads of 3 values are read by elements, and heads of 8 by vectors.
    for dtype, width in itertools.product([*FLOATS, torch.int32, torch.int64], (3, 8)):
        x, weights = values(rows, 2, width, dtype=dtype), values(edges, 2, dtype=dtype)
        for op in operators_for(dtype):
            both_passes(partial(next(in_turn), op=op), x=tamed(x, op))
            # The way of giving segments chooses the kernels of a sum's gradients.
            for way in ways[:3] if op == "sum" else [next(in_turn)]:
                both_passes(partial(way, op=op), x=tamed(x, op), weights=tamed(weights, op))
        both_passes(partial(take_rows, index=index), x=x[:, 0])
        # Few edges, which gather from short strands or from wide rows, and have sliced gradients.
        few = partial(scatter_reduce, targets=index[:9] % 4, count=5, index=index[9:18] % 6, dim=1)
        for op, shape in itertools.product(("sum", "max"), [(33, 6, 1), (2, 6, 257 * width)]):
            both_passes(partial(few, op=op), x=values(*shape, dtype=dtype), weights=weights[:9, 0])
        ungathered = partial(tx.segment_reduce, offsets=offsets)
        both_passes(ungathered, x=values(edges, width, dtype=dtype), weights=weights[:, 0])
    # A sort of three passes by several blocks is made, found to be right, and made again.
    x, many = values(70_000, dtype=torch.float32), torch.randint(70_000, (2, 40_003)).cuda()
    scatter = partial(scatter_reduce, op="sum", targets=many[1], count=len(x), index=many[0])
    for shift in range(3):
        both_passes(scatter, x=x)
        many.copy_(many.roll(shift))


def launch_all() -> None:
    products()
    light_products()
    segmented_products()
    grouped_products()
    fp8_products()
    # initcheck does not see TMA's stores, which later kernels of a block read. This mode fills new
    # tensors and products with NaN, and leaves it the other scratch memory to check.
    torch.use_deterministic_algorithms(True, warn_only=True)
    blocks()
    mixtures_of_experts()
    # Elsewhere they have no kernel of their own, and one other rounding moves a value by 6%.
    if can(torch.device("cuda", 0), "multiply"):
        fp8_blocks()
    heads()
    adapters()
    torch.use_deterministic_algorithms(False)
    row_kernels()
    dense_reductions()
    segmented_reductions()
    gathered_reductions()
    torch.cuda.synchronize()


def kernels_in_the_binary() -> set[str]:
    library = next(Path(tx.__path__[0]).glob("_C*.so"))
    listing = subprocess.check_output(["cuobjdump", "--list-text", library], text=True)
    symbols = "\n".join(re.findall(r"(_Z\w+)\.sm_", listing))
    return set(subprocess.check_output(["c++filt"], input=symbols, text=True).splitlines())


def check_coverage(is_wanted: Callable[[str], bool] = bool) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch_all()
    # The probe is only asked for its attributes.
    kernels = {k for k in kernels_in_the_binary() if is_wanted(k) and "probe_kernel" not in k}
    missed = kernels - {event.name for event in profile.events()}
    print(*sorted(missed), f"launched {len(kernels - missed)} of {len(kernels)} kernels", sep="\n")
    sys.exit(1 if missed or not kernels else 0)


if __name__ == "__main__":
    check_coverage() if "--coverage" in sys.argv else launch_all()
