"""The two recipes on each data set with two seeds, everything else at its default.

    python benchmarks/recipes.py DATA... [--out runs/recipes]

Finished runs are reused, and interrupted ones resumed.
"""

import argparse
from pathlib import Path

import fastrpn

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", nargs="+", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
options = parser.parse_args()

for data in options.data:
    for recipe in ("paper", "refined"):
        for seed in (0, 1):
            run = options.out / f"{data.name}-{recipe}-{seed}"
            last = fastrpn.train(data, run, resume=True, recipe=recipe, seed=seed).log[-1]
            print(
                run.name, *(f"AR@{budget} {100 * last[f'AR@{budget}']:.1f}" for budget in (10, 100, 1000)), flush=True
            )
