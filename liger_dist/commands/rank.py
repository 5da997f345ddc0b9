"""What `liger-dist run` starts on each rank: install the hooks, then run the user's script as Python would."""

import atexit
import json
import os
import runpy
import sys

from liger_dist._install import install_hooks
from liger_dist.config import Config
from liger_dist.report import announced, say


def main(options: str, kind: str, script: str, *arguments: str) -> None:
    entry = json.loads(options)
    install_hooks(None if entry is None else Config.parse(entry))
    if entry is not None:
        atexit.register(_say_if_nothing_was_fused)
    sys.argv = [script, *arguments]
    if kind == "module":
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


def _say_if_nothing_was_fused() -> None:
    if not announced and os.environ.get("RANK", "0") == "0":
        remedy = "call `liger_dist.apply(model)` in the script"
        say(f"liger-dist: --fuse met no engine and no model of transformers in training, and fused nothing; {remedy}")


if __name__ == "__main__":
    main(*sys.argv[1:])
