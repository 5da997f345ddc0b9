"""Train twice, with and without fusing, and draw both loss curves.

python scripts/loss_curves.py PLOT.png [flags of `liger-dist train`]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from liger_dist.commands.train.metrics import read_lines
from liger_dist.commands.train.plot import plot


def main(path: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for name, switch in (("with liger-dist", "--fuse"), ("without", "--no-fuse")):
            output = Path(folder, switch.strip("-"))
            subprocess.run(
                [sys.executable, "-m", "liger_dist", "train", *flags, switch, f"--output={output}"], check=True
            )
            runs[name] = output / "metrics.jsonl"
        plot(runs, Path(path))
        fused, stock = ([line["loss"] for line, _ in read_lines(metrics)] for metrics in runs.values())
    gap = max(abs(ours - theirs) for ours, theirs in zip(fused, stock, strict=True))
    print(f"loss {fused[0]:.4f} to {fused[-1]:.4f}; the curves differ by at most {gap:.2g}")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
