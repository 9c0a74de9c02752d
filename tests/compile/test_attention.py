"""Causal masks that the backend drops, and the masks that it must keep."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_ext as tx
from tests.helpers.lowering import check_fused, check_left, compare, masks, rewritten
from tests.helpers.support import assert_as_accurate

pytestmark = pytest.mark.usefixtures("fresh_compiler")

N = 16
attend = F.scaled_dot_product_attention
check_dropped = partial(check_fused, log=masks)


def check_kept(function, inputs, reason, **options):
    """Without gradients, which attention does not compute to the same bits twice on a GPU."""
    check_left(function, [x.detach() for x in inputs], reason, log=masks, **options)


def operands(device, groups=4, keys=N, dtype=torch.float16):
    shapes = [(2, 4, N, 16), *[(2, groups, keys, 16)] * 2]
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def triangle(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()


def distances(q):
    positions = torch.arange(N, device=q.device)
    return positions[:, None] - positions


def filled(q, number=-torch.inf):
    mask = q.new_zeros(N, N)
    mask.masked_fill_(~triangle(q), number)
    return mask


def with_a_sink(q):
    mask = triangle(q)
    mask.view(-1)[1] = True
    return mask


def with_a_sink_in_columns(q):
    mask = torch.ones_like(q[0, 0].T, dtype=torch.bool)
    mask.copy_(triangle(q))
    mask.T.reshape(-1)[N] = True
    return mask


def with_one_other_head(q):
    mask = triangle(q).repeat(2, 4, 1, 1)
    mask[1, 3, -1, 0] = False
    return mask


def with_scores(q):
    mask = filled(q)
    mask[-1].add_(q[0, 0, 0])
    return mask


CAUSAL = {
    "tril": triangle,
    "tril of floats": lambda q: torch.ones(N, N, device=q.device).tril_() == 1,
    "aranges": lambda q: (distances(q) >= 0).expand(2, 1, N, N),
    "wide window": lambda q: (distances(q) >= 0) & (distances(q) < N),
    "triu": lambda q: torch.full((N, N), -torch.inf, dtype=q.dtype, device=q.device).triu(1),
    "in place": filled,
    "like": lambda q: torch.ones_like(q[0, 0], dtype=torch.bool).tril(),
}
OTHERS = {
    "window": (lambda q: (distances(q) >= 0) & (distances(q) < N - 1), "not the causal one"),
    "shifted": (lambda q: distances(q) >= -1, "not the causal one"),
    "upper": (lambda q: triangle(q).T.contiguous(), "not the causal one"),
    "ones to add": (lambda q: triangle(q).to(q.dtype), "not the causal one"),
    "finite": (lambda q: filled(q, -1e4), "not the causal one"),
    "written through a view": (with_a_sink, "not the causal one"),
    "written through a reshape": (with_a_sink_in_columns, "not the causal one"),
    "one other head": (with_one_other_head, "not the causal one"),
    "broadcast": (lambda q: triangle(q)[-1:], "not square"),
    "padding": (lambda q: triangle(q) & (q[0, 0, 0] < 9), "depends on l_q_"),
    "written from an input": (with_scores, "depends on l_q_"),
    "random": (lambda q: triangle(q) & (torch.rand(N, device=q.device) < 2), "aten.rand"),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_spellings(device, name):
    check_dropped(lambda q, k, v: attend(q, k, v, CAUSAL[name](q)), operands(device), ["[]"])


@pytest.mark.parametrize("name", OTHERS)
def test_other_masks(device, name):
    mask, reason = OTHERS[name]
    check_kept(lambda q, k, v: attend(q, k, v, mask(q)), operands(device), reason)


def test_a_cache_keeps_its_mask(device):
    def function(q, k, v):
        return attend(q, k, v, q.new_ones(N, 2 * N, dtype=torch.bool).tril(N))

    check_kept(function, operands(device, keys=2 * N), "not square")


def test_a_dynamic_length_keeps_its_mask_and_a_dynamic_batch_need_not(device):
    def function(q, k, v):
        return attend(query=q, key=k, value=v, attn_mask=triangle(q), scale=0.5)

    check_kept(function, operands(device), "dynamic size", dynamic=True)
    compiled = rewritten(function, "aot_eager")
    for batch, expected in [(2, ["[]"]), (3, ["[]"]), (5, [])]:
        inputs = [x[:1].repeat(batch, 1, 1, 1) for x in operands(device)]
        check_dropped(function, inputs, expected, compiled)


def test_a_mask_counts_as_each_call_finds_it(device):
    def function(q, k, v):
        mask = triangle(q)
        first = attend(q, k, v, mask)
        mask |= distances(q) == -1
        return first + attend(q, k, v, mask)

    check_dropped(function, operands(device), ["[]", "it is not the causal one"])


@pytest.mark.parametrize(
    ("mask", "expected"), [(triangle, "[]"), (with_a_sink, "it is not the causal one")]
)
def test_a_mask_from_outside_a_checkpoint(device, mask, expected):
    def function(q, k, v):
        return checkpoint(lambda *args: attend(*args), q, k, v, mask(q), use_reentrant=False)

    check_dropped(function, operands(device), [expected], rewritten(function, "aot_eager"))


@pytest.mark.parametrize("option", ["emulate_precision_casts", "fallback_random"])
def test_options_that_ask_for_eagers_bits(device, option):
    with torch._inductor.config.patch({option: True}):
        check_kept(lambda q, k, v: attend(q, k, v, triangle(q), 0.5), operands(device), option)


def expanded(x):
    return x[:, :, None].expand(2, -1, 4 // x.shape[1], N, 16).reshape(2, 4, N, 16)


def changed_after(x):
    repeated = expanded(x)
    x.mul_(2)
    return repeated


@pytest.mark.parametrize(
    ("repeat", "groups", "is_folded"),
    [
        (expanded, 2, True),
        (expanded, 1, True),
        (lambda x: x.repeat_interleave(2, dim=1), 2, True),
        (lambda x: x[:, None].expand(2, 2, 2, N, 16).reshape(2, 4, N, 16), 2, False),
        (lambda x: x.repeat(1, 2, 1, 1), 2, False),
        (changed_after, 2, False),
    ],
)
def test_repeated_heads(device, repeat, groups, is_folded):
    def function(q, k, v):
        return attend(q, repeat(k), repeat(v), triangle(q))

    has_kernel = device == "cpu" or torch.cuda.get_device_capability() >= (8, 0)
    expected = "[enable_gqa]" if is_folded and has_kernel else "[]"
    check_dropped(function, operands(device, groups), [expected])


def test_heads_stay_repeated_for_kernels_that_need_it(device):
    def function(q, k, v):
        return attend(q, expanded(k), expanded(v), triangle(q))

    def choosing(q, k, v):
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return function(q, k, v)

    check_dropped(choosing, operands(device, 2), ["[]"])
    expected = "[enable_gqa]" if device == "cpu" else "[]"
    check_dropped(function, operands(device, 2, dtype=torch.float32), [expected])


def test_the_result_keeps_its_layout(device):
    def function(q, k, v):
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        # No fused kernel takes a mask of three dimensions on the CPU.
        return attend(q, k, v, triangle(q)[None])

    inputs = operands(device)
    with masks() as logged:
        assert rewritten(function)(*inputs).stride() == function(*inputs).stride()
    assert logged == ["[]"]


def test_through_inductor(cuda):
    def function(q, k, v):
        return attend(q, expanded(k), expanded(v), triangle(q))

    with masks() as logged:
        compare(function, operands(cuda, 2), tolerance=4 * torch.finfo(torch.float16).eps)
    assert logged in (["[enable_gqa]"], ["[]"])


def language_model(device, family="llama", **options):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def logged_by_a_step(model, stock, **options):
    """The loss and the gradients under autocast are as near to fp64 as eager's."""
    tokens = torch.randint(50, (2, N), device=model.device)

    def step(function, model):
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = function(tokens, labels=tokens, **options).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    with masks() as logged:
        ours = step(rewritten(model, fullgraph=False), model)
    exact = copy.deepcopy(stock).double()
    assert_as_accurate(ours, step(stock, stock), step(exact, exact), torch.bfloat16)
    return logged


@pytest.mark.parametrize("converts", [False, True])
def test_llama(device, converts):
    stock = language_model(device)
    model = tx.nn.convert(copy.deepcopy(stock), fuse_loss=True) if converts else stock
    assert logged_by_a_step(model, stock) == ["[enable_gqa]"]


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_padded_and_packed_batches_keep_their_masks(device, name):
    model, positions = language_model(device), torch.arange(N, device=device).repeat(2, 1)
    given = (positions < N - 3).long() if name == "attention_mask" else positions % 9
    (reason,) = logged_by_a_step(model, model, **{name: given})
    assert "depends on" in reason and name in reason


def test_a_sliding_window_keeps_its_mask(device):
    model = language_model(device, "mistral", sliding_window=N - 1)
    assert logged_by_a_step(model, model) == ["it is not the causal one"]
