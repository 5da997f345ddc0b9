"""Draw speed against memory from the step benchmark's results.

python -m benchmarks.plot results.json picture.png
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

OURS, PEERS = "#1f63c6", "#6b6f76"
LEVELS = ("lean", "mlp", "layer")
NAMES = {"stock": "stock", "Liger": "Liger", "Liger + GC": "Liger + checkpointing", "compile": "torch.compile"}
PLACES = {"layer": ((-5, -3), "right"), "Liger + GC": ((0, -14), "left"), "compile": ((7, -3), "left")}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    works = [work for work in dict.fromkeys(row["work"] for row in rows) if _by_variant(rows, work).get("stock")]
    figure = Figure(figsize=(5 * len(works), 3.6), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), squeeze=False)[0], works, strict=True):
        points = {name: (row["GiB"], row["tokens"] / row["ms"]) for name, row in _by_variant(rows, work).items()}
        levels = [points[level] for level in LEVELS if level in points]
        axes.plot(*zip(*levels, strict=True), "o-", color=OURS, label="liger-dist, by level")
        axes.plot(*zip(*(points[name] for name in NAMES if name in points), strict=True), "s", color=PEERS)
        for name, point in points.items():
            if name in LEVELS or name in NAMES:
                offset, align = PLACES.get(name, ((0, 7) if name in LEVELS else (0, -14), "center"))
                colour = OURS if name in LEVELS else PEERS
                axes.annotate(NAMES.get(name, name), point, offset, textcoords="offset points", ha=align, color=colour)
        axes.set(title=work, xlabel="GiB above weights and optimizer state", ylabel="thousand tokens a second")
        axes.set_xlim(-1, 1.1 * max(memory for memory, _ in points.values()))
        axes.set_ylim(0, 1.15 * max(speed for _, speed in points.values()))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)


def _by_variant(rows: list[dict[str, Any]], work: str) -> dict[str, dict[str, Any]]:
    return {row["variant"]: row for row in rows if row["work"] == work}


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["step"], Path(sys.argv[2]))
