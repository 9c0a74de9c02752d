"""Which runs of a job count, and who is ahead."""

from dataclasses import dataclass, field

from benchmarks.harness.timing import OURS, Result, compare
from benchmarks.steps.jobs.catalog import Job
from benchmarks.steps.jobs.contenders import CONTENDERS, PYTORCH, RECIPE, entries
from benchmarks.steps.jobs.turns import Outcome

# By job, then by contender.
Runs = dict[str, dict[str, Outcome]]
# How far the fall of a loss may be from the reference's, as a share of that. It finds missing
# gradients where a few steps move the loss by less than its bound.
FALL_BOUND = 0.25


def loss_rule(job: Job, contender: str) -> tuple[str, int, float]:
    """The reference, the steps that are compared, and the bound on their relative difference."""
    # The stock model rounds its logits to bf16. An FP8 recipe learns one batch more slowly than
    # that model, and by the third step a last bit of the weights moves its loss by 1%.
    if job.fp8 and CONTENDERS[contender].is_ours:
        return RECIPE, 2, 0.01
    return (PYTORCH, 2, 0.03) if contender in ("torchao", RECIPE) else (PYTORCH, 3, 2**-8)


def fault_of(job: Job, contender: str, outcomes: dict[str, Outcome]) -> str | None:
    if "losses" not in outcomes[contender]:
        return str(outcomes[contender].get("error", "it was not run"))
    reference, steps, bound = loss_rule(job, contender)
    if "losses" not in outcomes[reference]:
        return f"its losses could not be checked without `{reference}`"
    actual, wanted = (outcomes[name]["losses"][:steps] for name in (contender, reference))
    fall, wanted_fall = actual[0] - actual[-1], wanted[0] - wanted[-1]
    close = all(abs(a / b - 1) < bound for a, b in zip(actual, wanted, strict=True))
    if close and abs(fall - wanted_fall) < FALL_BOUND * abs(wanted_fall):
        return None
    ours, theirs = (", ".join(f"{loss:.3f}" for loss in losses) for losses in (actual, wanted))
    return f"its losses are {ours}, and `{reference}` has {theirs}"


@dataclass
class Standing:
    """The contenders of one job: those that count, and for each of the others why it does not."""

    counted: dict[str, Outcome] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def time(self, contender: str) -> float:
        return float(self.counted[contender]["microseconds"])

    def side(self, *, ours: bool) -> list[str]:
        return [name for name in self.counted if CONTENDERS[name].is_ours == ours]

    def fastest(self, *, ours: bool) -> str | None:
        return min(self.side(ours=ours), key=self.time, default=None)

    def result(self, name: str, ours: str) -> Result:
        """One of our settings against all peers."""
        sides = {peer: self.counted[peer] for peer in self.side(ours=False)}
        sides[OURS] = self.counted[ours]
        times, peaks = (
            {side: outcome[key] for side, outcome in sides.items()}
            for key in ("microseconds", "peak_bytes")
        )
        return compare(name, times, peaks if all(peaks.values()) else {})


def standing_of(name: str, jobs: dict[str, Job], runs: Runs) -> Standing:
    outcomes = {
        contender: runs.get(owner, {}).get(contender, {})
        for contender, owner in entries(name, jobs).items()
    }
    standing = Standing()
    for contender, outcome in outcomes.items():
        if fault := fault_of(jobs[name], contender, outcomes):
            standing.faults[contender] = fault
        elif contender != RECIPE:
            standing.counted[contender] = outcome
    return standing
