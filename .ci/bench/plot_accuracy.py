"""Draw docs/benchmarks/accuracy.png from a comparison and the output of calibration_peers.py.

usage: plot_accuracy.py REPORT.json PEERS.json OUTPUT.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    report, peers = (json.loads(Path(name).read_text(encoding="utf-8")) for name in sys.argv[1:3])
    bars = [(e["scores"]["kl"], e["name"], "tab:blue") for e in report["entries"]]
    bars += [(x["kl"], "llm-compressor GPTQ, WikiText", "tab:gray") for x in peers[1:]]
    values, names, colours = zip(*sorted(bars, reverse=True), strict=True)
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(names, values, color=colours), fmt="%.3f", padding=3)
    axes.set(xlabel="KL from FP32 on WikiText-2, SmolLM2-135M", xlim=(0, 1.12 * max(values)))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[3], dpi=110, metadata={"Software": None})
