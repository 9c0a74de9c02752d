"""Times forced plans on this GPU, and rewrites the planner's constants. Rebuild afterwards."""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.refit import constants
from benchmarks.refit.fit import Timings, fit
from benchmarks.refit.measure import measure
from benchmarks.refit.products import common_products, random_light_products, random_products

KEPT = Path("build/plan-timings.json")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refit", description=__doc__)
    parser.add_argument(
        "--timings",
        type=Path,
        action="append",
        help=f"fits an earlier run's {KEPT}, without a GPU; once for each card",
    )
    parser.add_argument("--products", type=int, default=1200, help="how many random ones to time")
    parser.add_argument("kernels", nargs="?", choices=["hopper", "light"], default="hopper")
    args = parser.parse_args()
    light = args.kernels == "light"
    header = constants.LIGHT_HEADER if light else constants.HEADER
    if args.timings is None:
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            parser.error("expected a Hopper GPU, or --timings")
        with torch.cuda.stream(torch.cuda.Stream()):
            products = [*common_products(), *random_products(args.products)]
            if light:
                products = list(random_light_products(args.products))
            records = [measure(product, light) for product in products]
        KEPT.parent.mkdir(parents=True, exist_ok=True)
        KEPT.write_text(json.dumps(records))

    records = [each for path in args.timings or [KEPT] for each in json.loads(path.read_text())]
    present = constants.read(header)
    held_out = Timings(records[::4], light)
    trial = fit(Timings([r for i, r in enumerate(records) if i % 4], light), present)
    print("On a quarter of the products, which this fit has not seen:")
    print(f"  present constants: {held_out.describe(present)}")
    print(f"  fitted constants:  {held_out.describe(trial)}")
    constants.write(fit(Timings(records, light), present), header)
    print(f"Wrote a fit to all {len(records)} products into {header}")


if __name__ == "__main__":
    main()
