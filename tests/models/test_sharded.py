"""Recognition needs no weights: see `sharded_ranks.py`."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_apply_after_zero3_fsdp_and_tensor_parallelism(tmp_path):
    path = os.pathsep.join(filter(None, (str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH"))))
    shared = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "WORLD_SIZE": "2"}
    log = tmp_path / "log"
    with log.open("a") as output:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.models.sharded_ranks", str(tmp_path / "store"), rank],
                env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=output,
                stderr=output,
            )
            for rank in "01"
        ]
    try:
        # When one rank fails, the other waits for it for ever.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0, 0], log.read_text()[-6000:]
