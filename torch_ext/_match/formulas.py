"""The activations as terms."""

import math
from collections.abc import Callable
from typing import Any

from torch_ext._match.terms import Term, X
from torch_ext._ops.products import ACTIVATIONS, Activation

_ONE, _HALF = Term(1), Term(0.5)


def sigmoid(x: Term) -> Term:
    return (_ONE + (-x).apply("exp")).reciprocal()


def _gelu(x: Term) -> Term:
    return _HALF * x * (_ONE + (x * Term(math.sqrt(0.5))).apply("erf"))


def _gelu_tanh(x: Term) -> Term:
    cubic = Term(math.sqrt(2 / math.pi)) * (x + Term(0.044715) * x * x * x)
    return _HALF * x * (_ONE + cubic.apply("tanh"))


#: Those that PyTorch has as functions of its own.
FORMULAS: dict[Activation, Callable[[Term], Term]] = {
    "relu": lambda x: x.apply("relu"),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
}


class _Symbolic:
    """Stands for the tensor in the formula of any other activation."""

    def __init__(self, term: Term) -> None:
        self.term = term

    def __mul__(self, other: "_Symbolic | float") -> "_Symbolic":
        return _Symbolic(self.term * (other.term if isinstance(other, _Symbolic) else Term(other)))

    __rmul__ = __mul__

    def square(self) -> "_Symbolic":
        return self * self

    def relu(self) -> "_Symbolic":
        return _Symbolic(self.term.apply("relu"))

    def sigmoid(self) -> "_Symbolic":
        return _Symbolic(sigmoid(self.term))


def _term_of(function: Callable[[Any], Any]) -> Term:
    term: Term = function(_Symbolic(X)).term
    return term


KNOWN = {
    name: FORMULAS[name](X) if name in FORMULAS else _term_of(function)
    for name, function in ACTIVATIONS.items()
}
