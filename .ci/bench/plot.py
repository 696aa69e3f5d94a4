"""Draw the output of matmul_peers.py. Needs matplotlib.

usage: plot.py RESULTS.json PLOT.png
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

LINES = {
    "nvfp4kit, batch-invariant": "#0b6e4f",
    "Humming": "#3b6ea5",
    "Humming invariant": "#c8553d",
}

if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    figure, panels = plt.subplots(1, len(results), figsize=(12, 3.6), sharey=True, squeeze=False)
    for panel, (model, result) in zip(panels[0], results.items(), strict=True):
        for name, colour in LINES.items():
            ratios = defaultdict(list)
            for timing in result["timings"]:
                own = timing["peers"].get(name, timing["ours"])
                ratios[int(timing["case"].split()[-1])].append(timing["peers"]["torch BF16"] / own)
            panel.plot(
                list(ratios), list(map(geometric_mean, ratios.values())), ".-", c=colour, label=name
            )
        panel.axhline(1, c="grey", lw=0.8, ls="--")
        ticks = [1, 16, 256, 4096]
        panel.set(
            title=model, xscale="log", xlabel="rows", xticks=ticks, xticklabels=ticks, ylim=(0, 3.3)
        )
        panel.minorticks_off()
    panels[0, 0].set_ylabel("speed relative to cuBLAS BF16")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="lower center", ncols=3, frameon=False
    )
    figure.tight_layout(rect=(0, 0.07, 1, 1))
    figure.savefig(sys.argv[2], dpi=110)
