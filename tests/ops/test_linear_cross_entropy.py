"""linear_cross_entropy and its gradients against fp64."""

import itertools

import pytest
import torch

from tests.helpers.block_calls import IGNORED, REDUCTIONS, Loss, logits_limited
from tests.helpers.support import FLOATS, HALVES, guarded
from torch_ext._ops.plan import forced

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"softcap": 3.0},
    {"label_smoothing": 0.2, "softcap": 3.0},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids="+".join)
every_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("bias", [False, True])
@every_option
@every_reduction
def test_every_type_and_option(gemm_device, dtype, bias, options, reduction):
    Loss((2, 35, 40, 203), dtype, gemm_device, bias, reduction=reduction, **options).check()


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": 0},
        {"ignore_index": 5, "label_smoothing": 0.1},
        {"ignore_index": 99},
        {"ignore_index": -1},
        {"label_smoothing": 1.0},
        {"softcap": 0.25},
        {"softcap": 1e4},
        {"bias": torch.float32},
    ],
    ids=str,
)
def test_unusual_options(gemm_device, options):
    Loss((70, 40, 99), torch.bfloat16, gemm_device, **options).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "size",
    [
        (64, 100),
        (1, 1, 1),
        (1, 72, 1003),
        (9, 75, 2),
        (3, 1, 5, 33, 257),
        (256, 64, 512),
        (531, 136, 777),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", OPTIONS[:3], ids="+".join)
def test_sizes(gemm_device, dtype, size, options):
    for reduction in ("mean", "none"):
        Loss(size, dtype, gemm_device, reduction=reduction, **options).check()


@pytest.mark.parametrize(("transposed", "aligned"), [(True, True), (False, False), (True, False)])
@every_reduction
def test_layouts(gemm_device, transposed, aligned, reduction):
    layout = {"transposed": transposed, "aligned": aligned}
    Loss((2, 67, 48, 203), torch.float16, gemm_device, layout=layout, reduction=reduction).check()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@every_reduction
def test_shifted_targets_and_stepped_tensors(gemm_device, index_dtype, reduction):
    call = Loss((3, 20, 48, 203), torch.bfloat16, gemm_device, reduction=reduction)
    for name in call.trained:
        x = call.tensors[name]
        call.tensors[name] = guarded((*x.shape, 2), x.dtype, x.device)[..., 0].copy_(x)
    among_bad = torch.full((3, 41), 10**6, dtype=index_dtype, device=gemm_device)
    call.tensors["target"] = among_bad[:, 1::2].copy_(call.tensors["target"])
    call.upstream = call.upstream.flatten()[0].expand_as(call.upstream)
    call.check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("empty", range(4))
@every_reduction
def test_empty_tensors(gemm_device, dtype, empty, reduction):
    size = [0 if i == empty else side for i, side in enumerate((2, 5, 16, 24))]
    Loss(size, dtype, gemm_device, reduction=reduction).check()


@every_option
@every_reduction
def test_every_target_ignored(gemm_device, options, reduction):
    call = Loss((70, 40, 203), torch.bfloat16, gemm_device, reduction=reduction, **options)
    call.tensors["target"].fill_(IGNORED)
    outcome = call.check()
    assert not any(outcome[name].any() for name in call.trained)


@pytest.mark.parametrize("limit", [None, 20_000])
@pytest.mark.parametrize("options", OPTIONS[:3], ids="+".join)
@every_reduction
def test_every_subset_of_frozen_arguments(gemm_device, limit, options, reduction):
    call = Loss((70, 16, 203), torch.bfloat16, gemm_device, reduction=reduction, **options)
    names = call.trained
    for wanted in itertools.product([False, True], repeat=len(names)):
        call.trained = list(itertools.compress(names, wanted))
        with logits_limited(limit):
            call.check()


@every_reduction
def test_a_frozen_argument_costs_no_product(gemm_device, reduction):
    call = Loss((32, 64, 256), torch.bfloat16, gemm_device, bias=False, reduction=reduction)
    product = 2 * 32 * 64 * 256
    assert call.flops() == 3 * product
    assert call.flops(frozen=["weight"]) == call.flops(frozen=["input"]) == 2 * product


@pytest.mark.parametrize("limit", [None, 200_000])
@pytest.mark.parametrize(
    ("dtype", "reduction", "scale"),
    [
        (torch.float16, "mean", 65536),
        (torch.float16, "sum", 65536 / 1000),
        (torch.float16, "sum", 1 / 1000),
        (torch.bfloat16, "mean", -(2.0**40)),
        (torch.bfloat16, "mean", 2.0**-40),
        (torch.bfloat16, "sum", 0),
    ],
    ids=str,
)
def test_a_scaled_loss(gemm_device, limit, dtype, reduction, scale):
    call = Loss((150, 24, 1003), dtype, gemm_device, reduction=reduction)
    call.upstream.fill_(scale)
    with logits_limited(limit):
        call.check()


@pytest.mark.parametrize("limit", [None, 200_000])
def test_a_loss_scale_saves_small_fp16_gradients(gemm_device, limit):
    call = Loss((150, 24, 1003), torch.float16, gemm_device)
    call.tensors["input"] /= 1024
    call.upstream.fill_(65536)
    with logits_limited(limit):
        call.check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("limit", [1, 5000])
@every_option
@every_reduction
def test_chunks_of_tokens(gemm_device, dtype, limit, options, reduction):
    call = Loss((2, 13, 24, 203), dtype, gemm_device, reduction=reduction, **options)
    with logits_limited(limit):
        call.check()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@every_option
def test_blocks_of_classes(gemm_device, dtype, options):
    """Where the epilogue is a pass, it has an eighth of the bytes for its fp32 sums."""
    call = Loss((150, 24, 2003), dtype, gemm_device, reduction="none", **options)
    call.tensors["input"][5::50] *= 200
    with logits_limited(3 << 20):
        call.check()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@every_reduction
def test_many_chunks_are_as_accurate_as_one(gemm_device, dtype, reduction):
    call = Loss((600, 64, 100), dtype, gemm_device, reduction=reduction)
    exact, whole = call.exact(), call.check()
    with logits_limited(3000):
        chunked = call.check()
    for name in ("input", "weight"):
        errors = [(outcome[name] - exact[name]).norm() for outcome in (chunked, whole)]
        # Sampling moves the error by a few percent; one more rounding would add a fifth.
        assert errors[0] <= 1.1 * errors[1], name


@pytest.mark.parametrize("labelled", [0, 100, 256, 257, 330])
@pytest.mark.parametrize(("hidden", "classes"), [(64, 200), (43, 200), (72, 251)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_few_tokens_past_the_bound(device, hidden, classes, labelled, bias):
    """256 are kept, and on Hopper the others join them in one product."""
    size = 330, hidden, classes
    call = Loss(size, torch.bfloat16, device, bias, ignoring=False, reduction="none")
    call.tensors["target"][torch.randperm(330)[labelled:]] = IGNORED
    with logits_limited(300 * 256 * 2):
        call.check()


@pytest.mark.parametrize("cublas", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_more_than_2_to_the_31_logits(roomy_cuda, cublas, reduction):
    tokens, hidden, classes, kept = 16_500, 64, 131_075, 100
    call = Loss((tokens, hidden, classes), torch.bfloat16, roomy_cuda, reduction=reduction)
    # Ignored tokens would be left out. These have no gradient.
    if reduction == "none":
        call.upstream[:-kept] = 0
    else:
        call.tensors["target"][:-kept] = IGNORED
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with forced(cublas=cublas):
        outcome = call.outcome()
    # Beside the logits: the gradients, their fp32 sums, and the tiles' row statistics.
    assert torch.cuda.max_memory_allocated() - before <= (2 << 30) + (256 << 20)

    assert not outcome["input"][:-kept].any()
    for name in ("input", "target"):
        call.tensors[name] = call.tensors[name][-kept:]
    outcome["input"] = outcome["input"][-kept:]
    if reduction == "none":
        call.upstream, outcome["result"] = call.upstream[-kept:], outcome["result"][-kept:]
    call.assert_right(outcome)
