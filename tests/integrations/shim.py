"""Let Accelerate and Trainer start DeepSpeed and FSDP on CPU ranks. As a script it then runs another."""

import os
import runpy
import sys
from contextlib import nullcontext

import torch

from tests.leaving import leave


def install():
    if torch.cuda.is_available():
        return
    import accelerate.state
    import deepspeed
    import transformers.training_args
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    accelerate.state.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.state.PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    # FSDP1 frees a weight after it has moved it to the CPU for saving, even one that was there all along.
    FlatParamHandle.to_cpu = lambda _: nullcontext()


def run(script, *arguments):
    sys.argv = [str(script), *map(str, arguments)]
    sys.path.insert(0, os.path.dirname(script))
    return runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    install()
    run(*sys.argv[1:])
    if not torch.cuda.is_available():
        leave()
