"""Draw real tokens a second against memory: for TRL with LoRA, and for training all weights.

python -m benchmarks.plot results.json picture.png
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, PEERS = "#1f63c6", "#6b6f76"
Points = dict[str, tuple[float, float]]
# By variant: its label, and where that stands from its point.
LABELS = {
    "ours": ("as it comes", (6, -12)),
    "lean": ("lean", (0, 7)),
    "mlp": ("mlp", (0, 7)),
    "layer": ("layer", (-20, -3)),
    "stock": ("stock", (0, -14)),
    "Liger": ("Liger", (-19, -3)),
    "Liger + GC": ("Liger + checkpointing", (48, -14)),
    "Liger + group_by_length": ("Liger, rows grouped by length", (30, 7)),
    "compile": ("torch.compile", (42, -3)),
}
LEVELS = ("lean", "mlp", "layer", "ours")


def draw(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """Of those of the parts `trainers` and `step` that have run."""
    sft = (row for row in results.get("trainers", ()) if row["job"] == "SFT")
    whole = (row for row in results.get("step", ()) if row["work"] == results["step"][0]["work"])
    panels = {
        ("Llama 3.2 1B in TRL: LoRA, padded rows", "GiB in all"): {
            row["variant"]: (row["GiB in all"], row["tokens a second"] / 1000) for row in sft
        },
        ("Llama 3.2 1B: all weights, 4 × 2048", "GiB above weights and optimizer state"): {
            row["variant"]: (row["GiB"], row["tokens"] / row["ms"]) for row in whole
        },
    }
    if not (panels := {titles: points for titles, points in panels.items() if points}):
        return
    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    for axes, (title, memory) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _panel(axes, {name: point for name, point in panels[title, memory].items() if name in LABELS})
        axes.set(title=title, xlabel=memory, ylabel="thousand real tokens a second")
    figure.savefig(path, dpi=130)


def _panel(axes: Any, points: Points) -> None:
    axes.plot(*zip(*(points[it] for it in LEVELS if it in points), strict=True), "o-", color=OURS, label="liger-dist")
    axes.plot(*zip(*(points[it] for it in points if it not in LEVELS), strict=True), "s", color=PEERS)
    for name, point in points.items():
        label, offset = LABELS[name]
        colour = OURS if name in LEVELS else PEERS
        axes.annotate(label, point, offset, textcoords="offset points", ha="center", color=colour)
    axes.set_xlim(-1, 1.1 * max(memory for memory, _ in points.values()))
    axes.set_ylim(0, 1.15 * max(speed for _, speed in points.values()))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", frameon=False)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
