"""FP8 operands, and the recipe of precision="fp8" written out in fp64."""

import torch
import torch.nn.functional as F

from tests.helpers.support import ACTIVATIONS, NAN, factors, gated

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BLOCK = 128
# How many rows and values of K share a scale of a, and of b. None is all.
SCALINGS = {
    "tensor": ((None, None), (None, None)),
    "row": ((1, None), (1, None)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
    "fine": ((1, BLOCK), (1, BLOCK)),
    # Most columns of b have the scale of their block's first.
    "shared": ((1, BLOCK), (1, BLOCK)),
    "mixed": ((BLOCK, BLOCK), (1, None)),
}
# How many rows share a scale.
WEIGHT_ROWS = BLOCK
# In the weight's gradient, a row of the transposed input under this share of its block has its own.
FAINT = 2**-11


def small_integers(shape, device, dtype=E4M3, *, transposed=False, aligned=True):
    """With NaN all around. The tensor cores add their products exactly."""
    *batch, rows, cols = shape
    if transposed:
        return small_integers((*batch, cols, rows), device, dtype, aligned=aligned).mT
    start, pitch = (16, (cols + 47) // 16 * 16) if aligned else (1, cols + 4)
    buffer = torch.full((*batch, rows + 2, pitch), NAN, device=device)
    inside = (..., slice(1, -1), slice(start, start + cols))
    buffer[inside] = torch.randint(-3, 4, shape, device=device)
    return buffer.to(dtype)[inside]


def random_scale(x, grain, *, is_b=False, shares=False):
    """With NaN all around, and its values repeated to the operand's shape, in fp64."""
    *batch, rows, k = x.mT.shape if is_b else x.shape
    spans = [span or max(size, 1) for span, size in zip(grain, (rows, k), strict=True)]
    shape = [
        max(-(-size // span), span != BLOCK) for size, span in zip((rows, k), spans, strict=True)
    ]
    buffer = torch.full((*batch, shape[0] + 2, shape[1] + 2), NAN, device=x.device)
    scale = buffer[..., 1:-1, 1:-1].uniform_(-3, 3).exp_()
    if shares:
        firsts = scale[..., torch.arange(shape[0]) // BLOCK * BLOCK, :]
        scale.copy_(firsts.where(torch.rand_like(scale) > 0.002, scale))
    full = scale.repeat_interleave(spans[0], -2).repeat_interleave(spans[1], -1)[..., :rows, :k]
    return (scale.mT, full.mT.double()) if is_b else (scale, full.double())


def scaled(a, b, scaling):
    """The keywords for the scales, and the operands that they stand for."""
    of_a, of_b = SCALINGS[scaling]
    a_scale, x = random_scale(a, of_a)
    b_scale, y = random_scale(b, of_b, is_b=True, shares=scaling == "shared")
    return {"a_scale": a_scale, "b_scale": b_scale}, a.double() * x, b.double() * y


def quantized(x, rows=1, faint=None):
    """The e4m3 values and the scales of blocks of `rows` by 128, both padded to whole blocks."""
    padded = F.pad(x.float().cpu(), (0, -x.shape[1] % BLOCK, 0, -x.shape[0] % rows))
    blocks = padded.view(len(padded) // rows, rows, padded.shape[1] // BLOCK, BLOCK)
    own = blocks.nan_to_num(0, torch.inf, -torch.inf).abs().amax(3, keepdim=True)
    largest = own.amax(1, keepdim=True)
    is_faint = (own > 0) & (own < largest * (faint or 0))
    if faint:
        largest = torch.where(is_faint, own, largest)
    scales = (largest.double() / 448).float().clamp(min=torch.finfo().tiny)
    # The signs tell a product which blocks have faint rows.
    scales = torch.where(is_faint.any(1, keepdim=True), -scales, scales)
    return (blocks * (1 / scales)).to(E4M3), scales


def rounded(x, rows=1, faint=None):
    values, scales = quantized(x, rows, faint)
    whole = (values.double() * scales).flatten(2).flatten(0, 1)
    return whole[: x.shape[0], : x.shape[1]].to(x.device)


class Product(torch.autograd.Function):
    """x @ weight.T, with each of the three products on rounded operands."""

    @staticmethod
    def forward(ctx, x, weight, dtype):
        ctx.save_for_backward(x.to(dtype), weight)
        ctx.dtype = dtype
        return rounded(x.to(dtype)) @ rounded(weight, WEIGHT_ROWS).T

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, grad.to(ctx.dtype)
        of_weight = rounded(grad.T) @ rounded(x.T, BLOCK, FAINT).T
        return rounded(grad) @ rounded(weight.T, WEIGHT_ROWS).T, of_weight, None


def layer(x, weight, bias, dtype):
    """In fp64, with the recipe for tensors of `dtype`, or exactly for None."""
    if dtype is None:
        return F.linear(x, weight, bias)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    product = Product.apply(rows, weight, dtype).view(*x.shape[:-1], len(weight))
    return product if bias is None else product + bias


def stored(x, dtype):
    """Rounds a value, and its gradient, as a tensor in memory does."""
    return x if dtype is None else x.to(dtype).double()


def hidden_values(dtype, inner, x, up, gate, up_bias, gate_bias, activation, **gating):
    """`inner` is the type of the values between the layers."""
    values = stored(layer(x, up, up_bias, dtype), inner)
    if gate is None:
        return ACTIVATIONS[activation](values)
    gates = stored(layer(x, gate, gate_bias, dtype), inner)
    return gated(ACTIVATIONS[activation], gates, values, **gating)


def linear(dtype, input, weight, bias=None, residual=0, alpha=1, beta=1, activation=None):
    total = (
        alpha * layer(input, weight, None, dtype) + beta * residual + (0 if bias is None else bias)
    )
    return ACTIVATIONS[activation](total) if activation else total


def mlp(
    dtype,
    input,
    up,
    down,
    gate=None,
    up_bias=None,
    gate_bias=None,
    down_bias=None,
    residual=0,
    activation="silu",
    **gating,
):
    hidden = hidden_values(dtype, dtype, input, up, gate, up_bias, gate_bias, activation, **gating)
    return layer(stored(hidden, dtype), down, down_bias, dtype) + residual


def moe(
    dtype,
    input,
    expert_ids,
    expert_weights,
    up,
    down,
    up_bias=None,
    down_bias=None,
    activation="silu",
    interleaved=False,
    **gating,
):
    x, ids, weights = (each.flatten(0, -2) for each in (input, expert_ids, expert_weights))
    result, inner = torch.zeros_like(x), torch.bfloat16 if dtype == torch.float16 else dtype
    for expert in range(len(up)):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, values = factors(up[expert], interleaved)
        gate_bias, bias = (None, None) if up_bias is None else factors(up_bias[expert], interleaved)
        score = weights[tokens, slots, None]
        hidden = hidden_values(
            dtype, inner, x[tokens], values, gate, bias, gate_bias, activation, **gating
        )
        rows = layer(stored(hidden * score, inner), down[expert], None, dtype)
        result = result.index_add(
            0, tokens, rows + (0 if down_bias is None else score * down_bias[expert])
        )
    return result.view(input.shape)


FORMULAS = {"linear": linear, "mlp": mlp, "moe": moe}


def arguments(block, device, dtype=torch.bfloat16, tokens=(77,), width=100, inner=200, biased=True):
    def random(*shape, fan_in=1):
        return (torch.randn(shape) / max(fan_in, 1) ** 0.5).to(device, dtype)

    tensors = {"input": random(*tokens, width)}
    if block == "linear":
        tensors |= {"weight": random(inner, width, fan_in=width), "bias": random(inner)}
    elif block == "mlp":
        tensors |= {name: random(inner, width, fan_in=width) for name in ("up", "gate")}
        tensors |= {"down": random(width, inner, fan_in=inner), "down_bias": random(width)}
        tensors |= {name: random(inner) for name in ("up_bias", "gate_bias")}
    else:
        # Expert 2 gets no token, and -1 and 4 are another rank's.
        ids = torch.tensor([-1, 0, 0, 0, 0, 1, 3, 4])[torch.randint(8, (*tokens, 3))]
        tensors |= {"expert_ids": ids.to(device), "expert_weights": random(*tokens, 3)}
        tensors |= {
            "up": random(4, 2 * inner, width, fan_in=width),
            "up_bias": random(4, 2 * inner),
        }
        tensors |= {"down": random(4, width, inner, fan_in=inner), "down_bias": random(4, width)}
    return {name: x for name, x in tensors.items() if biased or "bias" not in name}


def both_passes(function, tensors, upstream=None, frozen=(), **options):
    """The result, and the gradients by name."""
    leaves = {
        name: x.detach().requires_grad_(x.is_floating_point() and name not in frozen)
        for name, x in tensors.items()
    }
    result = function(**leaves, **options)
    if upstream is None:
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        upstream = upstream.bfloat16().half().bfloat16()
    result.backward(upstream.to(result))
    return {"result": result.detach()} | {k: x.grad for k, x in leaves.items() if x.requires_grad}


def in_fp64(tensors):
    return {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}


def error_of(actual, exact, dim=None):
    return (actual.double() - exact).norm(dim=dim) / exact.norm(dim=dim).clamp(min=1e-300)
