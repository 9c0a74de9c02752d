"""Trains the networks that correct the cost models, which `gemm/correction.h` evaluates."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.refit.models import Model
from benchmarks.refit.samples import Samples, least_of_each, sum_of_each

# As in correction.h.
SHORTLIST_FACTOR, SHORTLIST_LENGTH, LARGEST_CORRECTION = 1.35, 48, 0.5
EPOCHS, PRODUCTS_PER_STEP, LEARNING_RATE, WEIGHT_DECAY = 250, 64, 1e-2, 0.2
# A network's output is in this unit while it learns.
UNIT = 0.1
# Plans whose estimates are this close count as equally likely to be picked.
SOFTNESS = 0.03
# What a wrong pick costs, and an error that a product's plans share, beside errors between them.
REGRET_WEIGHT, LEVEL_WEIGHT = 0.15, 0.2
HEADING = "// clang-format off\n// Written by `python -m benchmarks.refit`, at a loss of {:.6f}.\n"


class Network(NamedTuple):
    least: Tensor
    scale: Tensor
    #: The weights, with a row for each input, and the biases of each layer in turn.
    layers: list[Tensor]

    def __call__(self, features: Tensor) -> Tensor:
        x = ((features - self.least) * self.scale).clamp(max=1)
        for weights, biases in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = torch.addmm(biases, x.relu(), weights)
        return x[:, 0].clamp(-LARGEST_CORRECTION, LARGEST_CORRECTION)

    def write(self, model: Model, loss: float) -> None:
        def line(values: Tensor, form: str) -> str:
            return "".join(f"{x:{form}}," for x in values.tolist()) + "\n"

        lines = [line(self.least, ".6g"), line(self.scale, ".6g")]
        for x in self.layers:
            lines += [
                line(row, ".3g") for row in (x if x.dim() == 2 and x.size(1) > 1 else x.view(1, -1))
            ]
        (model.folder / "network.inc").write_text(HEADING.format(loss) + "".join(lines))


def read_network(model: Model) -> tuple[Network, float]:
    """Also the loss that the fit ended with."""
    _, heading, *lines = (model.folder / "network.inc").read_text().splitlines()
    values = torch.tensor([float(x) for x in "".join(lines).split(",")[:-1]])
    widths = [lines[0].count(","), model.width, model.width // 2, 1]
    shapes = [(widths[0],)] * 2 + [x for m, n in pairwise(widths) for x in [(m, n), (n,)]]
    parts = values.split([math.prod(shape) for shape in shapes])
    least, scale, *layers = map(Tensor.view, parts, shapes)
    return Network(least, scale, layers), float(re.findall(r"\d+\.\d+", heading)[0])


class Shortlist(NamedTuple):
    """The plans of one model that the planner asks the network about."""

    features: Tensor
    products: Tensor
    #: Logarithms: the correction that would be exact, and the time over the fastest plan's.
    wanted: Tensor
    regrets: Tensor
    #: 0 for cuBLAS, whose estimate stands.
    is_corrected: Tensor

    def where(self, mask: Tensor) -> "Shortlist":
        return Shortlist(*(x[mask] for x in self))


def shortlist_of(samples: Samples) -> Shortlist:
    modelled, estimated, features = samples.model.details(samples.rows)
    wanted = (samples.log_times - modelled.log()).float()
    plans = Shortlist(
        features, samples.products, wanted, samples.log_regrets.float(), estimated > 0
    )
    rivals = modelled.masked_fill(estimated == 0, torch.inf)
    order = modelled.argsort(stable=True)
    order = order[samples.products[order].argsort(stable=True)]
    places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order)))
    is_near = modelled <= SHORTLIST_FACTOR * least_of_each(samples.products, rivals)
    is_early = places - least_of_each(samples.products, places.double()) < SHORTLIST_LENGTH
    return plans.where(is_near & is_early)


def loss_of(shortlists: Sequence[Shortlist], corrections: Sequence[Tensor]) -> Tensor:
    """The mean over products, in which all kernels' plans compete."""
    _, products, wanted, regrets, is_corrected = zip(*shortlists, strict=True)
    names, groups = torch.cat(products).unique(return_inverse=True)
    regret = torch.cat(regrets)
    errors = torch.cat(list(corrections)) * torch.cat(is_corrected) - torch.cat(wanted)
    behind = errors + regret - least_of_each(groups, (errors + regret).detach())

    def shares_of(weights: Tensor) -> Tensor:
        return weights / sum_of_each(groups, weights)

    def robust(x: Tensor, usual: float) -> Tensor:
        return usual * torch.log1p((x / usual) ** 2)

    # The plans that matter are the fast ones, and those that seem so.
    shares = shares_of(1 / (1 + (torch.minimum(regret, behind.detach()) / 0.1) ** 2))
    level = sum_of_each(groups, shares * errors)
    misfit = shares @ (robust(errors - level, 0.04) + LEVEL_WEIGHT * robust(level, 0.08))
    picked = shares_of((behind / -SOFTNESS).exp()) @ regret.clamp(max=0.4)
    return (misfit + REGRET_WEIGHT * picked) / len(names)


class Learner(nn.Module):
    """A network on features of mean 0 and deviation 1."""

    def __init__(self, features: Tensor, width: int) -> None:
        super().__init__()
        self.least, self.most = features.aminmax(dim=0)
        self.mean, self.deviation = features.mean(0), features.std(0).clamp(min=1e-3)
        widths = [features.size(1), width, width // 2, 1]
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, features: Tensor) -> Tensor:
        x = self.layers[0]((features - self.mean) / self.deviation)
        for layer in self.layers[1:]:
            x = layer(x.relu())
        return UNIT * x[:, 0]  # type: ignore[no-any-return]

    @torch.no_grad()
    def network(self) -> Network:
        layers = [x.T.contiguous() if x.dim() == 2 else x.clone() for x in self.parameters()]
        span = (self.most - self.least).clamp(min=1e-3)
        layers[1] += (self.least - self.mean) / self.deviation @ layers[0]
        layers[0] = layers[0] * (span / self.deviation)[:, None]
        layers[-2:] = [UNIT * x for x in layers[-2:]]
        # What weight decay has left of an unused unit would only lengthen the file.
        return Network(self.least, 1 / span, [x * (x.abs() > 1e-4) for x in layers])


def train(
    shortlists: Sequence[Shortlist], widths: Sequence[int], epochs: int = EPOCHS
) -> list[Network]:
    torch.manual_seed(0)
    learners = [
        Learner(x.features[x.is_corrected], width)
        for x, width in zip(shortlists, widths, strict=True)
    ]
    count = max(int(x.products.max()) for x in shortlists) + 1
    steps = max(count // PRODUCTS_PER_STEP, 1)
    optimizer = torch.optim.AdamW(
        nn.ModuleList(learners).parameters(),
        betas=(0.9, 0.99),
        weight_decay=WEIGHT_DECAY,
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        LEARNING_RATE,
        epochs * steps,
        pct_start=0.1,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    for _ in range(epochs):
        step_of = torch.randperm(count) % steps
        turns = [step_of[x.products] for x in shortlists]
        orders = [x.argsort(stable=True).split(x.bincount(minlength=steps).tolist()) for x in turns]
        for chosen in zip(*orders, strict=True):
            batch = list(map(Shortlist.where, shortlists, chosen))
            optimizer.zero_grad()
            loss_of(batch, [f(x.features) for f, x in zip(learners, batch, strict=True)]).backward()
            optimizer.step()
            schedule.step()
    return [learner.network() for learner in learners]
