"""Draws docs/speed.png from the table in docs/benchmarks.md: `python benchmarks/plot.py`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

section = (DOCS / "benchmarks.md").read_text().split("\n## ")[1]
rows = re.findall(r"^\| ([^|]+) \| [\d,.]+ \| [\d,.]+ \| ([\d,.]+)x \|", section, re.MULTILINE)
names, ratios = [name.replace("`", "") for name, _ in rows], [float(ratio.replace(",", "")) for _, ratio in rows]

figure = Figure(figsize=(8, 0.3 * len(rows) + 0.8), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(names, [ratio - 1 for ratio in ratios], left=1), [f"{ratio}x" for _, ratio in rows], padding=3)
axes.set(xscale="log", xlim=(1, 3 * max(ratios)), xlabel="times faster than the peer, on a CPU")
axes.invert_yaxis()
axes.margins(y=0.01)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.png", dpi=100)
