"""Fits the planner to the timings in benchmarks/refit/data, without a GPU. Rebuild afterwards."""

import argparse
import itertools

import torch

from benchmarks.refit import power, timings
from benchmarks.refit.constants import fit_constants
from benchmarks.refit.models import MODELS, write_constants
from benchmarks.refit.network import loss_of, shortlist_of, train
from benchmarks.refit.samples import samples_of


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.refit", description=__doc__).parse_args()
    # The order of addition, and so the result, would depend on the number of cores.
    torch.set_num_threads(1)
    write_constants(power.HEADER, power.fit_power(power.fitted_records()))
    records = list(itertools.chain(*timings.by_card(held_out=False).values()))
    samples = samples_of(records)
    for x in samples:
        x.model.write(fit_constants(x, x.model.constants()))
    shortlists = list(map(shortlist_of, samples))
    networks = train(shortlists, [model.width for model in MODELS])
    loss = loss_of(shortlists, [f(x.features) for f, x in zip(networks, shortlists, strict=True)])
    for model, network in zip(MODELS, networks, strict=True):
        network.write(model, float(loss))
    print(f"Fitted {len(records)} products. After `make build`, see benchmarks.refit.regret.")


if __name__ == "__main__":
    main()
