"""What `liger-dist run` starts on each rank: install the hooks, then run the user's script as Python would."""

import json
import os
import runpy
import sys

from liger_dist import deepspeed, fsdp
from liger_dist.config import Config


def main() -> None:
    options, kind, script, *arguments = sys.argv[1:]
    entry = json.loads(options)
    default = None if entry is None else Config.parse(entry)
    deepspeed.install_with(default)
    if default is not None:
        fsdp.install_with(default)
    sys.argv = [script, *arguments]
    if kind == "module":
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif not os.path.exists(script):
        sys.exit(f"liger-dist: the script {script} does not exist; check the path, which starts at {os.getcwd()}")
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
