"""Loss curves from metrics.jsonl."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from liger_dist.commands.train.metrics import read_lines


def plot(runs: dict[str, Path], path: Path) -> None:
    """Draw the loss of each named metrics file. With no steps in any, draws nothing."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (name, metrics) in enumerate(runs.items()):
        for key, marker in (("loss", ""), ("eval_loss", "o")):
            points = [(line["step"], line[key]) for line, _ in read_lines(metrics) if line.get(key) is not None]
            if points:
                # Dashes let a curve show through one that lies on top of it.
                style = (marker if len(points) > 1 else "o") + ("--" if number else "-")
                axes.plot(*zip(*points, strict=True), style, label=f"{key.replace('_', ' ')} {name}".strip())
    if axes.lines:
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=110)
