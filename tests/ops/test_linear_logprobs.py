"""linear_logprobs against fp64, and what ignored tokens cost in it and in the loss."""

from functools import partial

import pytest
import torch

import torch_ext as tx
from tests.helpers.block_calls import (
    IGNORED,
    Logprobs,
    Loss,
    assert_same_bits,
    dirty_memory,
    logits_limited,
)
from tests.helpers.support import FLOATS, HALVES, capture
from torch_ext._ops.plan import Plan, forced

SIZE = (2, 75, 72, 1003)
OPTIONS = [{}, {"temperature": 0.6}, {"temperature": 2.5, "softcap": 1.5}]


def everything(call, statistics=True):
    options = {k: v for k, v in call.options.items() if k != "reduction"}
    with dirty_memory():
        return tx.linear_logprobs(**call.leaves(), **options, statistics=statistics), options


def check_statistics(call):
    found, options = everything(call)
    wide = {k: x.double() if x.is_floating_point() else x for k, x in call.tensors.items()}
    exact = Logprobs.all_of_stock(**wide, **options)
    largest = Logprobs.logits(wide["input"], wide["weight"]).abs().max() + 1
    bound = 16 * torch.finfo(call.compute_dtype).eps * largest / options.get("temperature", 1)
    for actual, wanted in zip(found, exact, strict=True):
        assert actual.dtype == (call.compute_dtype if wanted.is_floating_point() else torch.bool)
        torch.testing.assert_close(actual, wanted, rtol=0, atol=float(bound), check_dtype=False)
    return found


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("bonus", [0, 0.5])
@pytest.mark.parametrize("limit", [None, 150_000])
def test_values_and_gradients(gemm_device, dtype, options, bonus, limit):
    with logits_limited(limit):
        Logprobs(SIZE, dtype, gemm_device, **options, bonus=bonus).check()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("scale", [1, 30])
def test_statistics(gemm_device, dtype, options, scale):
    call = Logprobs(SIZE, dtype, gemm_device, **options)
    x, weight, target = (call.tensors[name] for name in ("input", "weight", "target"))
    x *= scale
    if "softcap" not in options:
        target[0] = Logprobs.logits(
            x[0].double(), weight.double(), call.tensors["bias"].double()
        ).argmax(1)
    else:
        # Capped logits are too close to tell apart.
        target.masked_fill_(target != IGNORED, 5)
        weight[5], call.tensors["bias"][5] = 0, -1
    found = check_statistics(call)
    assert found.is_top1[0].all() == ("softcap" not in options)
    assert [x.requires_grad for x in found] == [True, True, False, False]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_ties_go_to_the_first_and_classes_may_be_masked(gemm_device, dtype):
    call = Logprobs((6, 64, 700), dtype, gemm_device, ignoring=False)
    call.tensors["input"].zero_()
    bias = call.tensors["bias"].fill_(-torch.inf)
    bias[[3, 300, 302, 699]] = torch.tensor([0, 1, 1, 1]).to(bias)
    call.tensors["target"].copy_(torch.tensor([3, 300, 302, 699, 0, 400]))
    found, _ = everything(call)
    assert found.is_top1.tolist() == [False, True, False, False, False, False]
    exact = torch.special.entr(bias.double().softmax(0)).sum().expand(6)
    torch.testing.assert_close(found.entropy, exact.float())
    assert found.logprobs.isneginf().tolist() == [False] * 4 + [True] * 2


def test_without_statistics_there_are_none(device):
    assert everything(Logprobs(SIZE, torch.float32, device), False)[0][1:] == (None,) * 3


def test_only_the_entropy_has_a_gradient(gemm_device):
    call = Logprobs(SIZE, torch.float64, gemm_device)
    leaves = call.leaves()
    entropies = tx.linear_logprobs(**leaves, statistics=True)[1], call.all_of_stock(**leaves)[1]
    wanted = [leaves[name] for name in call.trained]
    torch.testing.assert_close(*(torch.autograd.grad(x, wanted, call.upstream) for x in entropies))


@pytest.mark.parametrize("limit", [None, 1_000_000])
def test_a_policy_and_its_reference_round_alike(hopper, limit):
    """Their chunks differ, since only a head that learns keeps its logits."""
    call = Logprobs((1500, 256, 3000), torch.bfloat16, hopper, temperature=0.9)
    with logits_limited(limit):
        policy = everything(call)[0].logprobs
        for call.trained in (["input"], []):
            assert_same_bits(everything(call, statistics=False)[0].logprobs, policy)


class Head(torch.nn.Module):
    def forward(self, input, weight, target, bias):
        return tx.linear_logprobs(input, weight, target, bias, temperature=0.5, statistics=True)


def test_compiled_and_exported_with_statistics(device, fresh_compiler, tmp_path):
    tensors = {k: x.contiguous() for k, x in Logprobs(SIZE, torch.float32, device).tensors.items()}
    torch.export.save(torch.export.export(Head(), (), tensors), tmp_path / "head.pt2")
    loaded = torch.export.load(tmp_path / "head.pt2").module()
    for module in (loaded, torch.compile(Head(), fullgraph=True, dynamic=True)):
        assert_same_bits(module(**tensors)._asdict(), Head()(**tensors)._asdict())


def ignore_all_but(call, count):
    target = call.tensors["target"].view(-1)
    target[torch.randperm(len(target))[count:]] = IGNORED
    return call.tensors["target"] == IGNORED


KINDS = {
    "mean": Loss,
    "smoothed": partial(Loss, reduction="sum", label_smoothing=0.1),
    "logprobs": partial(Logprobs, statistics=True),
    "entropy": partial(Logprobs, bonus=0.5),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 1, 64, 65, 300, 699])
@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.bfloat16, None), *((dtype, 300_000) for dtype in HALVES)], ids=str
)
def test_an_ignored_row_may_hold_anything(gemm_device, kind, count, dtype, limit):
    call = KINDS[kind]((700, 72, 520), dtype, gemm_device, ignoring=False)
    is_ignored = ignore_all_but(call, count)
    with logits_limited(limit):
        expected = call.check()
        call.tensors["input"][is_ignored] = torch.nan
        if call.upstream.dim():
            call.upstream[is_ignored] = torch.nan
        with dirty_memory():
            torch.testing.assert_close(call.outcome(), expected, rtol=0, atol=0, equal_nan=True)
    assert not expected["input"][is_ignored].any()


PLANS = [
    Plan(64, 128, split_k=3),
    Plan(64, 128, stream_k=True, cluster_cols=2),
    Plan(64, 128, swapped=True, cluster_rows=2),
    Plan(128, 128, pingpong=True, cluster_rows=2, cluster_cols=2),
    Plan(64, 64, split_k=2, sums_in_cluster=True),
    Plan(64, 256, swapped=True, split_k=4),
]


@pytest.mark.parametrize("plan", PLANS, ids=str)
@pytest.mark.parametrize("count", [0, 70, 530])
@pytest.mark.parametrize(("classes", "limit"), [(1100, None), (1100, 700_000), (20_000, None)])
def test_every_kind_of_plan_leaves_rows_out(hopper, plan, count, classes, limit):
    call = Loss((900, 328, classes), torch.bfloat16, hopper, ignoring=False, reduction="sum")
    ignore_all_but(call, count)
    with logits_limited(limit):
        call.check_under(plan)


@pytest.mark.parametrize("kind", ["mean", "logprobs"])
def test_a_replayed_graph_follows_the_count(hopper, kind):
    call = KINDS[kind]((2000, 128, 3000), torch.bfloat16, hopper, ignoring=False)
    classes = call.tensors["target"].clone()
    with logits_limited(5_000_000):
        ignore_all_but(call, 100)
        graph, outcome = capture(call.outcome)
        for count in (2000, 3, 1100):
            call.tensors["target"].copy_(classes)
            ignore_all_but(call, count)
            graph.replay()
            call.assert_right(outcome)


@pytest.mark.parametrize("count", [0, 700, 768, 769, 1280, 1281, 2048])
@pytest.mark.parametrize("aligned", [True, False])
def test_a_long_product_has_a_plan_for_each_count(hopper, count, aligned):
    layout = {"aligned": aligned}
    call = Loss((2048, 1024, 33000), torch.bfloat16, hopper, False, layout=layout, ignoring=False)
    ignore_all_but(call, count)
    call.check()


def test_the_logits_of_ignored_tokens_are_never_written(hopper):
    call = Logprobs((2048, 128, 4096), torch.bfloat16, hopper, ignoring=False)
    ignore_all_but(call, 500)
    options = 1.0, None, IGNORED, False, 2048, [True, True, False]
    with dirty_memory():
        forward = torch.ops.torch_ext._linear_logprobs_forward
        kept = forward(*map(call.tensors.get, ["input", "weight", "target", "bias"]), *options)[3]
    rows = kept[: 2048 * 4096].view(2048, -1)
    assert rows[:500].isfinite().all()
    assert rows[1024:].isnan().all()


def test_many_tokens_keep_their_order(device):
    call = Logprobs((20_000, 8, 5), torch.float32, device)
    ignore_all_but(call, 15_000)
    call.check()


@pytest.mark.parametrize("cublas", [False, True])
@pytest.mark.parametrize(("hidden", "classes"), [(1024, 151936), (4096, 32000)])
def test_a_frozen_head_takes_under_512_mib(cuda, cublas, hidden, classes):
    x = torch.randn(8192, hidden, device=cuda, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(classes, hidden, device=cuda, dtype=torch.bfloat16).div_(50)
    target = torch.randint(classes, (8192,), device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with forced(cublas=cublas):
        tx.linear_logprobs(x, weight, target, statistics=True).logprobs.sum().backward()
    assert torch.cuda.max_memory_allocated() - before - x.grad.nbytes < 512 << 20


@pytest.mark.parametrize("temperature", [0, -1, torch.inf, torch.nan, 1e-60])
def test_a_bad_temperature(device, temperature):
    call = Logprobs((3, 4, 5), torch.float32, device, temperature=temperature)
    with pytest.raises(RuntimeError, match="linear_logprobs: expected a positive, finite temp"):
        call.outcome()
