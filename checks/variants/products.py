"""The dense, light, segmented, grouped and FP8 products."""

import itertools
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from checks.variants.inputs import FLOATS, by_columns, values
from torch_ext._library import ops
from torch_ext._ops.devices import can
from torch_ext._ops.plan import LightPlan, Plan, forced
from torch_ext._ops.products import ACTIVATIONS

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
