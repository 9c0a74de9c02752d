"""A stand-in for a head's logits, which become real only if something needs them.

It follows what models do on the way to their loss: scales, a softcap, a cast to fp32 and a
flattening. ``F.cross_entropy`` then runs fused. Anything else gets the tensor that it would have.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._ops.blocks import input_takes_scale, linear_cross_entropy
from torch_ext._ops.devices import product_dtype
from torch_ext._swap.obstacles import are_operands, has_hooks, operands_of

_cross_entropy = F.cross_entropy
_FAR_SCALE = "a scale that the hidden states cannot take"


class _Form(NamedTuple):
    """The logits are ``z * factor / divisor``, or ``softcap * tanh`` of that."""

    shape: tuple[int, ...]
    # Apart, so that a softcap's division and multiplication cancel exactly.
    factor: float = 1.0
    divisor: float = 1.0
    softcap: float | None = None
    is_float: bool = False


class _Loss(NamedTuple):
    """A loss that lacks only the head's weight and bias, and takes them from ``F.linear``.

    So an FSDP unit can be called on it: the unit gathers its weight, and finds ``hidden`` as in any
    tuple of inputs.
    """

    hidden: Tensor
    target: Tensor
    scale: float
    options: dict[str, Any]

    def can_scale(self) -> bool:
        return input_takes_scale(self.scale, product_dtype(self.hidden))

    def given(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        if self.scale != 1:
            hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
        return linear_cross_entropy(hidden, weight, self.target, bias, **self.options).float()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        loss, weight, bias = args
        if not (are_operands(weight, bias) and loss.can_scale()):
            return F.linear(loss.hidden, weight, bias)
        # Complex, or the unit would round it and its gradient to the type meant for logits.
        result: Tensor = loss.given(weight, bias).to(torch.complex64)
        return result


class HeadCall:
    """One call of a head that has not run yet, and the stand-ins that came of it."""

    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.hidden = head, hidden
        self.device_type = "cuda" if hidden.is_cuda else "cpu"
        self.modes = self._modes_now()
        self.is_fused = False
        #: What first needed real logits.
        self.needed_by: str | None = None
        #: For each stand-in but the first: the index of its source, and how it came of that.
        self.steps: list[tuple[int, Callable[[Tensor], Tensor]]] = []
        self.tensors: list[Tensor] = []

    def _modes_now(self) -> tuple[bool, bool, torch.dtype]:
        autocasts = torch.is_autocast_enabled(self.device_type)
        return torch.is_grad_enabled(), autocasts, torch.get_autocast_dtype(self.device_type)

    @contextlib.contextmanager
    def _modes_of_the_call(self) -> Iterator[None]:
        if self._modes_now() == self.modes:
            yield
            return
        has_grad, autocasts, dtype = self.modes
        with torch.set_grad_enabled(has_grad), torch.autocast(self.device_type, dtype, autocasts):
            yield

    def logits(self) -> "DeferredLogits":
        return DeferredLogits(self, 0, _Form((*self.hidden.shape[:-1], self.width())))

    def width(self) -> int:
        return self.head.weight.shape[0 if isinstance(self.head, torch.nn.Linear) else 1]  # type: ignore[no-any-return]

    def run(self, needed_by: str, logits: Tensor | None = None) -> None:
        """Computes every stand-in's tensor at once, since the next step may be one in place."""
        if self.needed_by is None:
            self.needed_by = needed_by
            with self._modes_of_the_call():
                self.tensors.append(self.head(self.hidden) if logits is None else logits)
                for source, step in self.steps:
                    self.tensors.append(step(self.tensors[source]))

    def fuse(self, target: Tensor, scale: float, options: dict[str, Any]) -> Tensor | None:
        loss = _Loss(self.hidden, target, scale, options)
        with self._modes_of_the_call():
            if not loss.can_scale():
                self.run(_FAR_SCALE)
                return None
            if has_hooks(self.head):
                result = torch.compiler.disable(self._through_fsdp)(loss)
            else:
                operands = operands_of(self.head)
                result = None if operands is None else loss.given(*operands)
        self.is_fused = result is not None
        return result  # type: ignore[no-any-return]

    def _through_fsdp(self, loss: _Loss) -> Tensor | None:
        result: Tensor = self.head(loss)
        if result.is_complex():
            return result.real.clone()
        self.run("a weight or bias of a special type or shape", result)
        return None


def made_real(value: Any, needed_by: str) -> Any:
    """``value`` with tensors for its stand-ins."""
    if isinstance(value, DeferredLogits):
        value.call.run(needed_by)
        return value.call.tensors[value.index]
    if type(value) in (tuple, list):
        return type(value)([made_real(each, needed_by) for each in value])
    if type(value) is dict:
        return {key: made_real(each, needed_by) for key, each in value.items()}
    return value


def _on_real_logits(name: str) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        logits, *others = made_real(args, name)
        return getattr(logits, f"__{name}__")(*others)

    return method


def _is_scale(number: Any) -> bool:
    return isinstance(number, (int, float)) and 0 < number < math.inf


class DeferredLogits:
    def __init__(self, call: HeadCall, index: int, form: _Form) -> None:
        self.call, self.index, self.form = call, index, form

    def _then(self, name: str, step: Callable[[Tensor], Tensor], form: _Form | None) -> Any:
        """A stand-in for ``step(self)``, or the tensor if that has no form."""
        if form is None or self.call.needed_by is not None:
            return step(made_real(self, name))
        self.call.steps.append((self.index, step))
        return DeferredLogits(self.call, len(self.call.steps), form)

    def _scaled(self, factor: Any, divisor: Any) -> _Form | None:
        shape, old_factor, old_divisor, softcap, is_float = self.form
        if not (_is_scale(factor) and _is_scale(divisor)):
            return None
        if softcap is None:
            return _Form(shape, old_factor * factor, old_divisor * divisor, None, is_float)
        return _Form(shape, old_factor, old_divisor, softcap * factor / divisor, is_float)

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", lambda x: x * made_real(other, "mul"), self._scaled(other, 1))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", lambda x: x / made_real(other, "div"), self._scaled(1, other))

    def tanh(self) -> Any:
        shape, factor, divisor, softcap, is_float = self.form
        form = _Form(shape, factor, divisor, 1.0, is_float) if softcap is None else None
        return self._then("tanh", torch.tanh, form)

    def float(self) -> Any:
        return self._then("float", lambda x: x.float(), _Form(*self.form[:-1], True))

    def contiguous(self) -> Any:
        return self._then("contiguous", lambda x: x.contiguous(), self.form)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if len(given) == 1 and given[0] is torch.float32:
            return self.float()
        return made_real(self, "to").to(*args, **kwargs)

    def view(self, *shape: Any) -> Any:
        *rows, width = self.form.shape
        is_flattening = len(shape) == 2 and shape[0] == -1 and shape[1] == width
        form = _Form((math.prod(rows), width), *self.form[1:]) if is_flattening else None
        return self._then("view", lambda x: x.view(*shape), form)

    @property
    def device(self) -> torch.device:
        return self.call.hidden.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.form.shape)

    def _fused_loss(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: Any = 0.0,
    ) -> Tensor | None:
        """It has the parameters of ``F.cross_entropy``."""
        shape, factor, divisor, softcap, is_float = self.form
        if self.call.needed_by is not None or not is_float or len(shape) != 2:
            return None
        if weight is not None or size_average is not None or reduce is not None:
            return None
        is_dense = type(target).__name__ in ("Tensor", "FakeTensor", "FunctionalTensor")
        if not (is_dense and target.dtype == torch.int64 and target.shape == shape[:1]):
            return None
        options = {
            "reduction": reduction,
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
            "softcap": softcap,
        }
        return self.call.fuse(target, factor * (softcap or 1) / divisor, options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredLogits):
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is _cross_entropy:
                loss = args[0]._fused_loss(*args[1:], **kwargs)
                if loss is not None:
                    return loss
        name = function.__name__
        return function(*made_real(args, name), **made_real(kwargs, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(made_real(self, name), name)


# Python looks for operators on the class, and not through __getattr__.
_OPERATORS = (
    "add radd iadd sub rsub isub rtruediv floordiv mod pow rpow matmul rmatmul neg abs "
    "lt le gt ge eq ne getitem setitem len iter"
)
for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(_name))
