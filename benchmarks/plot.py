"""Draw the README's plot: the speed of today's models beside their peers', and speed against memory for Llama.

python -m benchmarks.plot results.json picture.png
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEERS = "#1f63c6", "#6b6f76"
COLOURS = {"liger-dist": OURS, "Unsloth": "#a9adb4", "Liger": PEERS}
SPEED = "thousand real tokens a second"
Rows = list[dict[str, Any]]
Point = tuple[float, float]  # GiB, and the speed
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


def draw(results: dict[str, Rows], path: Path) -> None:
    """Of the parts `today`, `trainers` and `step`, the first two that have run. `unsloth` adds a peer to the first."""
    sft = {
        row["variant"]: (row["GiB in all"], row["tokens a second"] / 1000)
        for row in results.get("trainers", ())
        if row["job"] == "SFT"
    }
    whole = {
        row["variant"]: (row["GiB"], row["tokens"] / row["ms"])
        for row in results.get("step", ())
        if row["work"] == "Llama 3.2 1B, 4 × 2048"
    }
    panels = [
        (_bars, _with_peers(results.get("today", []), results.get("unsloth", [])), "Today's models with LoRA", SPEED),
        (_points, sft, "Llama 3.2 1B in TRL: LoRA, padded rows", "GiB in all"),
        (_points, whole, "Llama 3.2 1B: all weights, 4 × 2048", "GiB above weights and optimizer state"),
    ]
    if not (panels := [panel for panel in panels if panel[1]][:2]):
        return
    figure = Figure(figsize=(5 * len(panels), 3.6), layout="constrained")
    for axes, (fill, data, title, label) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        fill(axes, data)
        axes.set(title=title, xlabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _with_peers(today: Rows, unsloth: Rows) -> dict[str, dict[str, Point]]:
    """By job and by who runs it. A job that no peer has run is left out."""
    jobs: dict[str, dict[str, Point]] = {}
    for row in (*today, *unsloth):
        (model, shape, *_), (who, *words) = row["work"].split(", "), row["variant"].split(" + ")
        job = f"{model}\n{'padded rows' if 'padded' in words else shape}"
        if row in today or job in jobs:
            point = row["GiB"], row["tokens"] / row["ms"]
            jobs.setdefault(job, {}).setdefault("liger-dist" if who == "default" else who, point)
    return {job: points for job, points in jobs.items() if len(points) > 1}


def _bars(axes: Axes, jobs: dict[str, dict[str, Point]]) -> None:
    place, middles = 0.0, []
    for points in jobs.values():
        middles.append(place + (len(points) - 1) / 2)
        for who in (it for it in COLOURS if it in points):
            memory, speed = points[who]
            axes.bar_label(axes.barh(place, speed, 0.9, color=COLOURS[who]), [f"{who}, {memory:.1f} GiB"], padding=3)
            place += 1
        place += 0.7
    axes.set_yticks(middles, [*jobs])
    axes.invert_yaxis()
    axes.set_xlim(0, 1.7 * max(speed for points in jobs.values() for _, speed in points.values()))


def _points(axes: Axes, found: dict[str, Point]) -> None:
    points = {name: point for name, point in found.items() if name in LABELS}
    axes.plot(*zip(*(points[it] for it in LEVELS if it in points), strict=True), "o-", color=OURS, label="liger-dist")
    axes.plot(*zip(*(points[it] for it in points if it not in LEVELS), strict=True), "s", color=PEERS)
    for name, point in points.items():
        label, offset = LABELS[name]
        colour = OURS if name in LEVELS else PEERS
        axes.annotate(label, point, offset, textcoords="offset points", ha="center", color=colour)
    axes.set_xlim(-1, 1.1 * max(memory for memory, _ in points.values()))
    axes.set_ylim(0, 1.15 * max(speed for _, speed in points.values()))
    axes.set_ylabel(SPEED)
    axes.legend(loc="lower left", frameon=False)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
