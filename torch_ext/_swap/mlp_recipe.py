"""Recognises an MLP, or the gate of experts, by what its code computes on symbols."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn import Module

from torch_ext._match.formulas import FORMULAS, KNOWN, sigmoid
from torch_ext._match.terms import Term, X
from torch_ext._ops.products import Activation
from torch_ext._swap.obstacles import Obstacle, call_obstacle
from torch_ext._swap.watch import Read, Unknown, Watcher, read_again


class Projection(NamedTuple):
    """A layer's product with the block's input, or the half of it with the index ``half``."""

    layer: int
    half: int | None = None
    #: Of a half, if the code gave it as a number.
    width: int | None = None
    #: The halves are every second column.
    is_interleaved: bool = False
    #: What it was clamped to before anything else.
    bounds: tuple[float | None, float | None] = (None, None)


class Recipe(NamedTuple):
    """What a module computes for as long as its ``reads`` hold. Modules are indices of reads."""

    reads: tuple[Read, ...]
    layers: tuple[int, ...]
    #: The other modules that it calls, each with the ``forward`` that was followed.
    others: tuple[tuple[int, Any], ...]
    gate: Projection | None
    up: Projection
    down: int
    activation: Activation
    drops_inside: bool
    #: The probabilities of the dropouts after the last layer.
    dropouts: tuple[float, ...]
    limit: float | None = None
    up_offset: float = 0.0


class GateRecipe(NamedTuple):
    """A gate that is ``moe``'s. The rest is as above."""

    reads: tuple[Read, ...]
    others: tuple[tuple[int, Any], ...]
    activation: Activation
    width: int | None
    limit: float | None = None
    up_offset: float = 0.0
    is_interleaved: bool = False


_ONE = Term(1)
# Constants written with seven digits pass.
_TOLERANCE = 4 * torch.finfo(torch.float32).eps


class _Symbol:
    """A tensor of which nothing can be asked."""

    def _refuse(self, *args: Any) -> Any:
        raise Unknown

    # Not AttributeError, which hasattr would take for an answer.
    __getattr__ = __setattr__ = __bool__ = __eq__ = __ne__ = _refuse


class _Hidden(_Symbol):
    """A product of pointwise terms, each in one projection."""

    terms: dict[Projection, Term]

    def __init__(self, terms: dict[Projection, Term]) -> None:
        if not all(term.is_moderate() for term in terms.values()):
            raise Unknown
        vars(self).update(terms=terms)

    def _map(self, function: Callable[[Term], Term]) -> "_Hidden":
        ((projection, term),) = self.terms.items()
        return _Hidden({projection: function(term)})

    def _become(self, other: "_Hidden") -> "_Hidden":
        vars(self).update(vars(other))
        return self

    def mul(self, other: "_Hidden | float") -> "_Hidden":
        factors = other.terms if type(other) is _Hidden else {next(iter(self.terms)): _term(other)}
        products = {key: self.terms.get(key, _ONE) * term for key, term in factors.items()}
        return _Hidden(self.terms | products)

    def add(self, other: "_Hidden | float") -> "_Hidden":
        if type(other) is not _Hidden:
            return self._map(lambda term: term + _term(other))
        (addend,) = other.terms.values()
        if other.terms.keys() != self.terms.keys():
            raise Unknown
        return self._map(lambda term: term + addend)

    def div(self, other: "_Hidden | float") -> "_Hidden":
        return self * (other._map(Term.reciprocal) if isinstance(other, _Hidden) else 1 / other)

    def pow(self, exponent: float) -> "_Hidden":
        return {2.0: lambda: self * self, 3.0: lambda: self * self * self}[exponent]()

    def square(self) -> "_Hidden":
        return self * self

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Hidden":
        ((projection, term),) = self.terms.items()
        if term != X or projection.bounds != (None, None):
            raise Unknown
        low, high = (None if x is None else _term(x).coefficient for x in (min, max))
        return _Hidden({projection._replace(bounds=(low, high)): X})

    def neg(self) -> "_Hidden":
        return self * -1

    def exp(self) -> "_Hidden":
        return self._map(lambda term: term.apply("exp"))

    def erf(self) -> "_Hidden":
        return self._map(lambda term: term.apply("erf"))

    def tanh(self) -> "_Hidden":
        return self._map(lambda term: term.apply("tanh"))

    def sigmoid(self) -> "_Hidden":
        return self._map(sigmoid)

    def relu(self, inplace: bool = False) -> "_Hidden":
        result = self._map(lambda term: term.apply("relu"))
        return self._become(result) if inplace else result

    def silu(self, inplace: bool = False) -> "_Hidden":
        result = self * self.sigmoid()
        return self._become(result) if inplace else result

    def gelu(self, approximate: str = "none") -> "_Hidden":
        return self._map({"none": FORMULAS["gelu"], "tanh": FORMULAS["gelu_tanh"]}[approximate])

    def chunk(self, chunks: int, dim: int = 0, width: int | None = None) -> tuple["_Hidden", ...]:
        ((projection, term),) = self.terms.items()
        if (chunks, dim, projection, term) != (2, -1, Projection(projection.layer), X):
            raise Unknown
        # The halves are views, so a change to one in place would show in the whole.
        vars(self).clear()
        return tuple(_Hidden({Projection(projection.layer, half, width): X}) for half in (0, 1))

    def split(self, size: int | list[int], dim: int = 0) -> tuple["_Hidden", ...]:
        first, second = (size, size) if isinstance(size, int) else size
        if first != second:
            raise Unknown
        return self.chunk(2, dim, first)

    def __getitem__(self, index: Any) -> "_Hidden":
        """Each of the two views can be taken once, and nothing else of the whole."""
        if "terms" in vars(self):
            ((projection, _),) = self.terms.items()
            self.chunk(2, -1)
            vars(self).update(
                left={i: Projection(projection.layer, i, is_interleaved=True) for i in (0, 1)}
            )
        rows, cols = index
        if rows is not Ellipsis or (cols.stop, cols.step) != (None, 2):
            raise Unknown
        return _Hidden({vars(self)["left"].pop(cols.start or 0): X})

    def __imul__(self, other: "_Hidden | float") -> "_Hidden":  # type: ignore[misc]
        return self._become(self * other)

    __mul__ = __rmul__ = mul
    __add__ = __radd__ = add
    __truediv__, __pow__, __neg__ = div, pow, neg
    __iadd__ = __itruediv__ = __ipow__ = _Symbol._refuse


def _term(number: Any) -> Term:
    if type(number) not in (int, float):
        raise Unknown
    return Term(number)


_ARITHMETIC = ("mul", "add", "div", "pow", "neg", "square", "clamp")
_POINTWISE = (*_ARITHMETIC, "exp", "erf", "tanh", "sigmoid", "relu")
_FUNCTIONS = {getattr(torch, name): getattr(_Hidden, name) for name in _POINTWISE}
_FUNCTIONS |= {torch.chunk: _Hidden.chunk, torch.split: _Hidden.split}
_FUNCTIONS |= {F.relu: _Hidden.relu, F.silu: _Hidden.silu, F.gelu: _Hidden.gelu}


def _activation_of(term: Term) -> Activation | None:
    # Only the formula counts, not whether its spelling would overflow sooner.
    term = Term(term.coefficient, term.factors)
    return next((k for k, known in KNOWN.items() if term.matches(known, _TOLERANCE)), None)


class _Roles(NamedTuple):
    gate: Projection | None
    up: Projection
    activation: Activation
    limit: float | None = None
    up_offset: float = 0.0


def _as_line(term: Term) -> tuple[float, float] | None:
    """The a and b of ``a * (x + b)``."""
    match term.factors:
        case X.factors:
            return term.coefficient, 0.0
        case (("sum", ((), constant), (X.factors, slope)),):
            return term.coefficient * slope, constant / slope
    return None


def _roles(terms: dict[Projection, Term]) -> _Roles:
    if len(terms) == 1:
        ((up, term),) = terms.items()
        if (activation := _activation_of(term)) and up.bounds == (None, None):
            return _Roles(None, up, activation)
        raise Unknown
    first, second = terms
    for gate, up in [(first, second), (second, first)]:
        limit, line = gate.bounds[1], _as_line(terms[up])
        bounds = (None, None) if limit is None else (-limit, limit)
        is_ours = gate.bounds[0] is None and up.bounds == bounds and (limit is None or limit > 0)
        if line is None or not is_ours or (gate.layer, gate.half) == (up.layer, up.half):
            continue
        # A constant of the activation may have met the other projection first.
        if activation := _activation_of(terms[gate] * Term(line[0])):
            return _Roles(gate, up, activation, limit, line[1])
    raise Unknown


class _Trace:
    """One run of a ``forward``. Its layers and dropouts are noted as they are called."""

    def __init__(self) -> None:
        self.input, self.output = _Symbol(), _Symbol()
        self.layers: list[int] = []
        self.hidden: dict[Projection, Term] = {}
        self.drops_inside = False
        self.dropouts: list[float] = []

    def call_layer(self, index: int, x: Any) -> _Symbol:
        if self.hidden or index in self.layers:
            raise Unknown
        self.layers.append(index)
        if x is self.input:
            return _Hidden({Projection(index): X})
        self.hidden = x.terms
        return self.output

    def dropout(
        self, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if not 0 <= p <= 1:
            raise Unknown
        if training and p > 0:
            if input is self.output:
                self.dropouts.append(p)
                self.output = input if inplace else _Symbol()
                return self.output
            self.drops_inside = True
        return input


def recipe_of(
    module: Module, forward: Any, training: bool, is_layer: Callable[[Module], bool]
) -> Recipe | None:
    """What ``forward(module, x)`` computes in one mode, if that is an MLP."""
    trace = _Trace()
    functions = _FUNCTIONS | {F.dropout: trace.dropout}
    watcher = Watcher(module, training, functions, is_layer, trace.call_layer)
    try:
        if watcher.run(forward, watcher.root, trace.input) is not trace.output:
            return None
        gate, up, activation, limit, up_offset = _roles(trace.hidden)
    except Exception:  # Foreign code fails on stand-ins in any way.
        return None
    *first, down = trace.layers
    projections = [up] if gate is None else [gate, up]
    halves = sum(projection.half is not None for projection in projections)
    # Each layer's whole result must be used.
    if {p.layer for p in projections} != set(first) or halves != 2 * (
        len(projections) - len(first)
    ):
        return None
    if up.is_interleaved:
        return None
    return Recipe(
        tuple(watcher.reads),
        tuple(trace.layers),
        tuple(watcher.called.items()),
        gate,
        up,
        down,
        activation,
        trace.drops_inside,
        tuple(trace.dropouts),
        limit,
        up_offset,
    )


def gate_recipe_of(experts: Module, training: bool) -> GateRecipe | None:
    """What ``experts._apply_gate`` computes in one mode, if that is the gate of ``moe``."""
    watcher = Watcher(experts, training, _FUNCTIONS, lambda _: False, _Symbol._refuse)
    try:
        hidden = watcher.root._apply_gate(_Hidden({Projection(0): X}))
        gate, up, activation, limit, up_offset = _roles(hidden.terms)
    except Exception:  # Foreign code fails on stand-ins in any way.
        return None
    if gate is None or (gate.half, up.half) != (0, 1):
        return None
    reads, others = tuple(watcher.reads), tuple(watcher.called.items())
    return GateRecipe(reads, others, activation, up.width, limit, up_offset, up.is_interleaved)


def _changed(path: str) -> Obstacle:
    return Obstacle(f"{path} has changed since convert", "convert the model again")


def values_read(module: Module, recipe: Recipe | GateRecipe) -> list[Any] | Obstacle:
    """The module and the value of each read, if its code would still do just what was followed."""
    reads = recipe.reads
    values = read_again(module, reads)
    if len(values) <= len(reads):
        return _changed(reads[len(values) - 1].path)
    for index, forward in recipe.others:
        if type(values[index]).forward is not forward:
            return _changed(reads[index - 1].path + ".forward")
        if (obstacle := call_obstacle(values[index], reads[index - 1].path)) is not None:
            return obstacle
    return values
