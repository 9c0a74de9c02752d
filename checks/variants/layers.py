"""The fused blocks, the row kernels and adapters."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ext as tx
from checks.variants.inputs import FLOATS, values
from torch_ext._library import ops
from torch_ext._ops.plan import Plan, forced
from torch_ext._ops.products import ACTIVATIONS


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
            # No epilogue has this tile, so the step is a pass.
            with forced(Plan(64, 64)):
                result = tx.mlp(
                    x, up[0, :136], down[0], gate=gate, up_bias=bias[0, :136], **options
                )
            result.sum().backward()
        tx.linear(x, down[0].T, **options).sum().backward()
    # Norms that quantise, with a faint column, and the first layer's epilogue.
    types = itertools.product(FLOATS[:2], [None, torch.float32], [True, False])
    for (dtype, of_input, is_gated), activation in zip(types, itertools.cycle(ACTIVATIONS)):
        x, weight = values(150, 136, dtype=of_input or dtype), values(136, dtype=dtype)
        weight[3] = 1e-4
        up, gate, down = (values(*s, dtype=dtype) / 8 for s in [(384, 136)] * 2 + [(136, 384)])
        options = {"activation": activation, "precision": "fp8", "dtype": dtype}
        options |= {"gate": gate if is_gated else None, "up_bias": up[:, 0].clone()}
        with forced(Plan(64, 256, cluster_rows=2)):
            result = ops._normed_mlp(x, up.requires_grad_(), down, norm_weight=weight, **options)
            result[0].sum().backward()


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
