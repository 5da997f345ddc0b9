"""The end of a rank. It imports nothing of liger-dist, since the launches without that use it too."""

import atexit
import os
import sys

import torch.distributed as dist


def leave():
    """While Python shuts down, a thread of gloo's that lets go of a tensor would abort a rank that is done."""
    if dist.is_initialized():
        dist.destroy_process_group()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
