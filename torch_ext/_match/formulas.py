"""The activations as terms, for the backend and for convert. It must not import Inductor."""

import math
from collections.abc import Callable

from torch_ext._match.terms import Term, X
from torch_ext._ops.products import Activation

_ONE, _HALF = Term(1), Term(0.5)


def sigmoid(x: Term) -> Term:
    return (_ONE + (-x).apply("exp")).reciprocal()


def _gelu(x: Term) -> Term:
    return _HALF * x * (_ONE + (x * Term(math.sqrt(0.5))).apply("erf"))


def _gelu_tanh(x: Term) -> Term:
    cubic = Term(math.sqrt(2 / math.pi)) * (x + Term(0.044715) * x * x * x)
    return _HALF * x * (_ONE + cubic.apply("tanh"))


FORMULAS: dict[Activation, Callable[[Term], Term]] = {
    "relu": lambda x: x.apply("relu"),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
}
KNOWN = {name: formula(X) for name, formula in FORMULAS.items()}
