"""Draws what `save.py --json FILE` measured: python benchmarks/plot.py FILE docs/save.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

rows = json.loads(Path(sys.argv[1]).read_text())[::-1]
figure, (speed, memory) = plt.subplots(1, 2, figsize=(9, 0.36 * len(rows) + 1.3), sharey=True, layout="constrained")
for shift, (mode, label, colour) in zip(
    (0.2, -0.2), [("ours", "hfsavefix", "#0072b2"), ("stock", "stock", "#bbbbbb")]
):
    places = [index + shift for index in range(len(rows))]
    speed.barh(places, [row["seconds"][mode] / row["seconds"]["raw"] for row in rows], 0.4, color=colour, label=label)
    memory.barh(places, [max(row["extra_mib"][mode], 1) for row in rows], 0.4, color=colour)
speed.set_yticks(range(len(rows)), [f"{row['backend']} on {row['ranks']}, {row['scale']:g}x" for row in rows])
speed.axvline(1, color="black", linewidth=0.8)
speed.set_xlabel("time, against a raw write of the same bytes")
memory.set(xscale="log", xlabel="extra memory on the worst rank (MiB)")
figure.legend(loc="outside upper center", ncols=2, frameon=False)
figure.savefig(sys.argv[2], dpi=100)
