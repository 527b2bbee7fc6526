"""Draws [label, advantage] pairs from standard input as bars. It runs in the peers' venv."""

import json
import sys

import matplotlib.pyplot as plt

labels, ratios = zip(*json.load(sys.stdin), strict=True)
plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
figure, axes = plt.subplots(figsize=(10, 0.27 * len(labels) + 0.8), layout="constrained")
colours = ["#2a7f62" if ratio >= 1 else "#c0504d" for ratio in ratios]
bars = axes.barh(range(len(labels)), [ratio - 1 for ratio in ratios], left=1, color=colours)
axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
axes.set(xscale="log", xlim=(min(*ratios, 1) / 2.5, max(ratios) * 2.5), ylim=(len(labels), -1))
axes.set_yticks(range(len(labels)), labels)
axes.set_xlabel("times better than the peer")
axes.xaxis.set_major_formatter("{x:g}x")
axes.axvline(1, color="#555", linewidth=0.8)
axes.spines[["top", "right"]].set_visible(False)
figure.get_layout_engine().set(w_pad=0.3)  # the viewer's font may be wider
figure.savefig(sys.argv[1], metadata={"Date": None})
