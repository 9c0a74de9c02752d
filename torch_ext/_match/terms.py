"""A normal form for pointwise expressions in one variable.

Products commute and associate, sums commute, and common factors leave a sum. Nothing cancels, since
``x - x`` and ``x / x`` are no constants in floating point.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

# The name of a function, then each argument as its factors and its coefficient.
Factor = tuple[Any, ...]
_VARIABLE: Factor = ("x",)


@dataclass(frozen=True)
class Term:
    """``coefficient`` times the product of ``factors``, which are sorted."""

    coefficient: float
    factors: tuple[Factor, ...] = ()
    # The largest multiple of x on the way here, outside any function. Above 1 it can overflow.
    peak: float = 0

    def __mul__(self, other: "Term") -> "Term":
        coefficient = self.coefficient * other.coefficient
        factors = tuple(sorted(self.factors + other.factors))
        peak = max(self.peak, other.peak, abs(coefficient) if _VARIABLE in factors else 0)
        return Term(coefficient, factors, peak)

    def __add__(self, other: "Term") -> "Term":
        common = Counter(self.factors) & Counter(other.factors)
        # Taken out so that 1 + erf, 1 + tanh and 1 / (1 + exp) are at most their coefficient.
        bounded = [term for term in (self, other) if all(f[0] != "exp" for f in term.factors)]
        scale = sum(abs(term.coefficient) for term in bounded) or 1
        addends = sorted(
            (tuple((Counter(term.factors) - common).elements()), term.coefficient / scale)
            for term in (self, other)
        )
        outside = Term(scale, tuple(common.elements()), max(self.peak, other.peak))
        return outside * Term(1, (("sum", *addends),))

    def __neg__(self) -> "Term":
        return self * Term(-1)

    def apply(self, function: str) -> "Term":
        return Term(1, ((function, (self.factors, self.coefficient)),))

    def reciprocal(self) -> "Term":
        factors = Term(1, self.factors).apply("reciprocal").factors if self.factors else ()
        return Term(1 / self.coefficient, factors)

    def is_moderate(self) -> bool:
        """Whether it is short, and its constant too near 1 to overflow or flush what matters."""
        return len(self.factors) <= 3 and 1 / 64 <= abs(self.coefficient) <= 64

    def matches(self, known: "Term", tolerance: float) -> bool:
        return self.peak <= known.peak and _agree(
            (self.factors, self.coefficient), (known.factors, known.coefficient), tolerance
        )


X = Term(1, (_VARIABLE,), peak=1)


def _agree(found: Any, known: Any, tolerance: float) -> bool:
    if isinstance(found, tuple) and isinstance(known, tuple):
        return len(found) == len(known) and all(
            _agree(*pair, tolerance) for pair in zip(found, known, strict=True)
        )
    # Halves and ones must be exact: far below 0, only then is 1 + erf(x) zero.
    if isinstance(found, float) and isinstance(known, float) and not (2 * known).is_integer():
        return math.isclose(found, known, rel_tol=tolerance)
    return bool(found == known)
