"""What ``coverage`` finds, and how that prints."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Miss:
    """The products of one module that PyTorch runs."""

    #: As in ``named_modules``, and the module's class.
    name: str
    kind: str
    flops: int
    reason: str
    cure: str


@dataclass(frozen=True)
class Fused:
    """An MLP, experts, a loss or a graph layer, which ran as one operator in every call."""

    name: str
    kind: str
    #: As in :class:`Unfused`.
    block: str


@dataclass(frozen=True)
class Unfused:
    """A recognised MLP, experts, a requested loss or a graph layer, which ran step by step."""

    name: str
    kind: str
    #: "MLP", "experts", "loss" or "messages".
    block: str
    reason: str
    cure: str


@dataclass(frozen=True)
class Unseen:
    """A converted block that reported no call. Compiled code reports none."""

    name: str


@dataclass(frozen=True)
class InFp8:
    name: str


@dataclass(frozen=True)
class NotFp8:
    """A layer, or experts, that ``convert(precision="fp8")`` left in their own type."""

    name: str
    kind: str
    reason: str


Finding = Fused | Unfused | Unseen | InFp8 | NotFp8
_NO_BLOCKS = "Fused: no blocks"


def summarise(findings: Sequence[Finding], plurals: Mapping[str, str]) -> str:
    """``plurals`` has the kinds of block, in the order in which they are counted."""
    counts = []
    for block, plural in plurals.items():
        seen = [x for x in findings if isinstance(x, (Fused, Unfused)) and x.block == block]
        if seen:
            fused = sum(isinstance(x, Fused) for x in seen)
            counts.append(f"{fused} of {len({x.name for x in seen})} {plural}")
    parts = [", ".join(counts)] if counts else []
    if unseen := sum(isinstance(x, Unseen) for x in findings):
        blocks = "1 block" if unseen == 1 else f"{unseen} blocks"
        parts.append(f"unknown for {blocks} (compiled, bypassed or not called)")
    return "Fused: " + "; ".join(parts) if parts else _NO_BLOCKS


def _table(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> list[str]:
    if not rows:
        return []
    rows = [heading, *((name or "(model)", *rest) for name, *rest in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@dataclass(frozen=True)
class Coverage:
    """What :func:`coverage` reports. It prints the blocks first, and then the FLOPs."""

    #: Of all products, attention kernels and convolutions apart.
    flops: int
    #: The largest first.
    misses: tuple[Miss, ...]
    unfused: tuple[Unfused, ...] = ()
    #: The names of the layers and experts that are set to run in FP8.
    fp8: tuple[str, ...] = ()
    not_fp8: tuple[NotFp8, ...] = ()
    fused: tuple[Fused, ...] = ()
    #: The first line that it prints: how many blocks of each kind were fused.
    summary: str = _NO_BLOCKS

    @property
    def share(self) -> float:
        """From 0 to 1. A pass without products has missed none, and gives 1."""
        return 1 - sum(miss.flops for miss in self.misses) / self.flops if self.flops else 1.0

    def __repr__(self) -> str:
        share = f"{self.share:.1%} of {self.flops:,} matrix FLOPs reach torch_ext"
        misses = _table(
            ("module", "class", "share", "reason", "cure"),
            [
                (m.name, m.kind, f"{m.flops / self.flops:.1%}", m.reason, m.cure)
                for m in self.misses
            ],
        )
        unfused = _table(
            ("module", "class", "not fused", "reason", "cure"), list(map(astuple, self.unfused))
        )
        count = len(self.fp8) + len(self.not_fp8)
        in_fp8 = [f"{len(self.fp8)} of {count} layers run in FP8"] if count else []
        not_fp8 = _table(("module", "class", "not in FP8"), list(map(astuple, self.not_fp8)))
        return "\n".join([self.summary, *unfused, *in_fp8, *not_fp8, share, *misses])
