"""What `liger-dist run` starts on each rank: install the hooks, then run the user's script as Python would."""

import json
import os
import runpy
import sys

from liger_dist import compat, deepspeed, fsdp
from liger_dist.config import Config
from liger_dist.integrations import first_step


def main(options: str, kind: str, script: str, *arguments: str) -> None:
    entry = json.loads(options)
    default = None if entry is None else Config.parse(entry)
    deepspeed.install_with(default)
    fsdp.install_with(default)
    compat.install_with(default)
    if default is not None:
        first_step.install_with(default)
    sys.argv = [script, *arguments]
    if kind == "module":
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
