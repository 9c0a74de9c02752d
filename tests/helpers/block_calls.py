"""Calls of mlp, linear_cross_entropy and linear_logprobs, and their comparison with fp64.

Independent roundings add up as the root of their sum of squares, so that is what bounds an element.
A worst-case bound would be wider than a 16-bit result itself.
"""

import contextlib
import math

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_ext as tx
from tests.helpers.support import ACTIVATIONS, gated, guarded, poisoned
from torch_ext._ops.plan import forced

BIASES = ("up_bias", "gate_bias", "down_bias")
REDUCTIONS = ["mean", "sum", "none"]
IGNORED = -100


@contextlib.contextmanager
def dirty_memory():
    """In this mode PyTorch fills what `empty` returns with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def logits_limited(size):
    """Bounds the logits' bytes, unless `size` is None."""
    limit = torch.ops.torch_ext._limit_logits
    former = None if size is None else limit(size)
    try:
        yield
    finally:
        if former is not None:
            limit(former)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Call:
    """Arguments and an upstream gradient. A subclass gives `ours`, `stock` and `bounds`."""

    def __init__(self, tensors, options, upstream):
        self.tensors, self.options, self.upstream = tensors, options, upstream
        self.dtype = tensors["input"].dtype
        self.compute_dtype = torch.promote_types(self.dtype, torch.float32)
        self.trained = [name for name, x in tensors.items() if x.is_floating_point()]

    @property
    def name(self):
        """Of the operator."""
        return getattr(self, "function", self.ours).__name__

    def leaves(self, change=lambda x: x):
        """Fresh leaves. A tensor that was given twice stays one tensor."""
        fresh = {id(x): change(x) if x.is_floating_point() else x for x in self.tensors.values()}
        fresh = {key: x.detach() for key, x in fresh.items()}
        for name in self.trained:
            fresh[id(self.tensors[name])].requires_grad_()
        return {name: fresh[id(x)] for name, x in self.tensors.items()}

    def outcome(self, function=None, change=lambda x: x):
        """The result, and the gradients by name."""
        leaves = self.leaves(change)
        result = (function or self.ours)(**leaves, **self.options)
        wanted = [leaves[name] for name in self.trained]
        upstream = change(self.upstream).to(result.dtype)
        grads = torch.autograd.grad(result, wanted, upstream) if wanted else []
        return {"result": result.detach()} | dict(zip(self.trained, grads, strict=True))

    def exact(self):
        return self.outcome(self.stock, torch.Tensor.double)

    def flops(self, frozen=()):
        leaves = {name: x.detach() if name in frozen else x for name, x in self.leaves().items()}
        with FlopCounterMode(display=False) as counter:
            self.ours(**leaves, **self.options).backward(self.upstream)
        return counter.get_total_flops()

    def positional(self, function=None):
        """A function of the trained tensors alone, and leaves for it."""
        leaves = self.leaves()

        def call(*values):
            given = leaves | dict(zip(self.trained, values, strict=True))
            return (function or self.ours)(**given, **self.options)

        return call, tuple(leaves[name] for name in self.trained)

    def assert_right(self, outcome):
        exact = self.exact()
        bounds = self.bounds(exact)
        for name, actual in outcome.items():
            wanted, result = exact[name], torch.finfo(actual.dtype)
            assert actual.shape == wanted.shape, name
            bound = bounds[name] + result.eps * (wanted.abs() + result.tiny)
            special = (actual == wanted) | (actual.isnan() & wanted.isnan())
            wrong = ~torch.where(wanted.isfinite(), (actual - wanted).abs() <= bound, special)
            assert not wrong.any(), (
                f"{name}: {wrong.sum()} of {wrong.numel()} wrong, first at "
                f"{wrong.nonzero()[0].tolist()}: {actual[wrong][0]} for {wanted[wrong][0]}, "
                f"within {bound[wrong][0]}"
            )

    def check(self):
        with dirty_memory():
            outcome = self.outcome()
        assert outcome["result"].dtype == self.upstream.dtype
        self.assert_right(outcome)
        return outcome

    def check_under(self, plan):
        with forced(plan), dirty_memory():
            outcome = self.outcome()
        try:
            self.assert_right(outcome)
        except AssertionError as error:
            raise AssertionError(f"{plan}, {self.options}: {error}") from None


class Mlp(Call):
    ours = staticmethod(tx.mlp)

    def __init__(
        self, size, dtype, device, given=("gate",), activation="silu", addend_dtype=None, **layout
    ):
        """`size` is (*tokens, hidden, inner, outputs), and `given` names optional tensors."""
        *tokens, hidden, inner, outputs = size
        weights = {"up": (inner, hidden), "gate": (inner, hidden), "down": (outputs, inner)}
        addends = {"up_bias": (inner,), "gate_bias": (inner,), "down_bias": (outputs,)}
        addends["residual"] = (*tokens, outputs)
        tensors = {"input": guarded((*tokens, hidden), dtype, device, **layout)}
        for name in ("up", "down", *given):
            if name in weights:
                weight = guarded(weights[name], dtype, device, **layout)
                tensors[name] = weight.div_(math.sqrt(weight.shape[1]))
            else:
                tensors[name] = guarded(addends[name], addend_dtype or dtype, device, **layout)
        if activation == "relu":
            # Exact pre-activations, since the derivative jumps at 0.
            for x in tensors.values():
                x.mul_(128).round_().div_(128)
        result_dtype = torch.promote_types(dtype, tensors.get("residual", tensors["up"]).dtype)
        upstream = guarded((*tokens, outputs), result_dtype, device, **layout)
        super().__init__(tensors, {"activation": activation}, upstream)

    def clamped(self, **options):
        """The derivative jumps at the limit, so it lies where no rounding carries a value over."""
        # Exact sums, for the same reason.
        for name in self.tensors.keys() & {"input", "up", "gate", "up_bias", "gate_bias"}:
            self.tensors[name].mul_(128).round_().div_(128)
        self.options |= {"limit": 0.75 + torch.finfo(self.dtype).eps / 4} | options
        return self

    @staticmethod
    def stock(input, up, down, gate=None, *, activation, limit=None, up_offset=0, **addends):
        activate = ACTIVATIONS.get(activation, activation)
        hidden = F.linear(input, up, addends.get("up_bias"))
        if gate is None:
            hidden = activate(hidden)
        else:
            gates = F.linear(input, gate, addends.get("gate_bias"))
            hidden = gated(activate, gates, hidden, limit, up_offset)
        return F.linear(hidden, down, addends.get("down_bias")) + addends.get("residual", 0)

    def bounds(self, exact):
        def multilinear(activation, limit=None, up_offset=0, **arguments):
            # A square doubles the relative error of its argument.
            of_square = (lambda x: 4 * x.square()) if activation == "relu2" else (lambda x: x)
            return self.stock(**arguments, activation=of_square, up_offset=up_offset**2)

        # On squares, the formula without its activation sums the squares of each element's terms.
        squares = self.outcome(multilinear, lambda x: x.double().square())
        *tokens, outputs = self.upstream.shape
        longest_sum = max(math.prod(tokens), outputs, *self.tensors["up"].shape)
        stored, compute = torch.finfo(self.dtype), torch.finfo(self.compute_dtype)
        # A term meets at most eight roundings, of half an eps each.
        relative = 4 * (stored.eps + compute.eps * math.sqrt(longest_sum))
        return {
            name: relative * (exact[name].abs() + squares[name].sqrt()) + stored.tiny
            for name in exact
        }


class Loss(Call):
    ours = staticmethod(tx.linear_cross_entropy)

    def __init__(self, size, dtype, device, bias=True, *, layout=(), ignoring=True, **options):
        """`size` is (*tokens, hidden, vocabulary), and `bias` may be a dtype."""
        *tokens, hidden, classes = size
        layout = dict(layout)
        weight = guarded((classes, hidden), dtype, device, **layout).mul_(
            2 / math.sqrt(hidden or 1)
        )
        tensors = {"input": guarded((*tokens, hidden), dtype, device, **layout), "weight": weight}
        if bias:
            tensors["bias"] = guarded((classes,), dtype if bias is True else bias, device, **layout)
        target = torch.randint(classes or 1, (math.prod(tokens),), device=device)
        target[::7], target[1::7] = classes - 1, 0
        ignored = slice(3, None, 5) if classes else slice(None)
        if ignoring:
            target[ignored] = options.get("ignore_index", IGNORED)
        tensors["target"] = target.view(tokens)
        shape = tokens if options.get("reduction") == "none" else ()
        upstream = poisoned(shape, torch.promote_types(dtype, torch.float32), device, **layout)
        super().__init__(
            tensors, options, upstream.uniform_(-2, 2) if shape else upstream.fill_(0.7)
        )

    @staticmethod
    def logits(input, weight, bias=None, softcap=None, temperature=1):
        logits = F.linear(input, weight, bias).reshape(math.prod(input.shape[:-1]), len(weight))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return (softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature

    @classmethod
    def stock(cls, input, weight, target, bias=None, softcap=None, **options):
        logits = cls.logits(input, weight, bias, softcap)
        loss = F.cross_entropy(logits, target.flatten().long(), **options)
        return loss.view(target.shape) if loss.dim() else loss

    def bounds(self, exact):
        stored, compute = torch.finfo(self.dtype), torch.finfo(self.compute_dtype)
        given = {name: x.double() for name, x in self.tensors.items() if name != "target"}
        target, weight = self.tensors["target"].reshape(-1, 1), given["weight"]
        counted = target != self.options.get("ignore_index", IGNORED)
        share = counted.double()
        if self.options.get("reduction", "mean") == "mean":
            share /= counted.sum().clamp(min=1)

        # What fp32 leaves uncertain of a row's logits, and so of its loss and its probabilities.
        temperature = self.options.get("temperature", 1)
        sizes = self.logits(**{name: x.abs().nan_to_num(0, 0) for name, x in given.items()})
        sizes /= temperature
        uncertain = 8 * compute.eps * (F.pad(sizes, (0, 1)).amax(1, keepdim=True) + 1)
        of_loss = uncertain * share
        of_loss = of_loss.view_as(self.upstream) if self.upstream.dim() else of_loss.sum()

        logits = self.logits(**given, softcap=self.options.get("softcap"), temperature=temperature)
        probability = logits.softmax(1)
        one_hot = (target == torch.arange(len(weight), device=target.device)).double()
        smoothing = self.options.get("label_smoothing", 0) * (one_hot + 1 / (len(weight) or 1))
        terms = (probability - one_hot).abs() + smoothing + stored.tiny
        if bonus := self.options.get("bonus"):
            entropy = torch.special.entr(probability)
            terms += bonus * (entropy + probability * (entropy.sum(1, keepdim=True) + 1))
        factor = self.upstream.double().abs().reshape(-1, 1) * share / temperature
        of_logits = factor * ((stored.eps + uncertain) * terms + compute.eps * one_hot)
        # The square of a bound for fp64 may underflow.
        squares = (of_logits + stored.eps * stored.tiny).square() + torch.finfo(torch.double).tiny
        rows = given["input"].reshape(len(target), weight.shape[1])
        return {
            "result": of_loss + 8 * compute.eps * exact["result"].abs(),
            "input": 4 * (squares @ weight.square()).sqrt().view_as(given["input"]),
            "weight": 4 * (squares.T @ rows.square()).sqrt(),
            "bias": 4 * squares.sum(0).sqrt(),
        }


class Logprobs(Loss):
    """Its result is the log-probabilities, plus `bonus` times the entropy."""

    function = staticmethod(tx.linear_logprobs)

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, reduction="none")

    @staticmethod
    def ours(reduction, bonus=0, **arguments):
        found = tx.linear_logprobs(**{"statistics": bool(bonus)} | arguments)
        return found.logprobs + bonus * found.entropy if bonus else found.logprobs

    @classmethod
    def all_of_stock(cls, target, ignore_index=IGNORED, **arguments):
        logits, classes = cls.logits(**arguments), target.flatten().long()
        logprobs = logits.log_softmax(1)
        own = F.nll_loss(logprobs, classes, reduction="none", ignore_index=ignore_index)
        entropy = (logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(1)
        results = -own, -entropy, logits.argmax(1) == classes, logits.detach().mean(1)
        return [x.masked_fill(classes == ignore_index, 0).view(target.shape) for x in results]

    @classmethod
    def stock(cls, reduction, bonus=0, statistics=False, **arguments):
        logprobs, entropy, *_ = cls.all_of_stock(**arguments)
        return logprobs + bonus * entropy if bonus else logprobs
