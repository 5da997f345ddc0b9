"""The faults that a job of `jobs.py` can be given. Each is named by a key beside the job's flags."""

import errno
import resource
import shutil
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from liger_dist.commands.train import saving
from liger_dist.commands.train.engines.fsdp1 import Fsdp1
from liger_dist.layers.linear import float8


@contextmanager
def file_limit(size, flags):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # cut off, it would break every later import
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def disk(state, flags):
    if state == "full":
        return mock.patch("shutil.disk_usage", return_value=shutil.disk_usage(".")._replace(free=1000))
    return mock.patch.object(saving, "sync", side_effect=OSError(errno.ENOSPC, "No space left on device"))


def vanishes(_, flags):
    """The model's folder, during the run."""

    def final(*arguments, write=saving.final):
        shutil.rmtree(flags["model"])
        write(*arguments)

    return mock.patch.object(saving, "final", final)


def unmergeable(_, flags):
    return mock.patch("peft.tuners.lora.layer.Linear.merge", side_effect=NotImplementedError("it cannot be merged"))


def always_noisy(_, flags):
    return mock.patch.object(LlamaRMSNorm, "forward", lambda self, x: x + torch.rand_like(x))


def other_card(_, flags):
    """As on a card without FlashAttention, which the launcher's trial on a CPU cannot see."""
    return mock.patch.object(torch.backends.cuda, "flash_sdp_enabled", lambda: False)


def any_size(_, flags):
    """FP8 takes even a tiny model's GEMMs."""
    return float8.at_any_size()


def card_with_fp8(_, flags):
    """Elsewhere transformers dequantises its fine-grained format."""
    return mock.patch(
        "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer.validate_environment"
    )


def overflow(_, flags):
    """In the first step, in what the last rank alone holds of FSDP1's gradient."""
    pending = [torch.distributed.get_rank() == torch.distributed.get_world_size() - 1]

    def step(engine, real=Fsdp1.step):
        if pending and pending.pop():
            next(it.grad for it in engine.model.parameters() if it.grad is not None).view(-1)[0] = torch.inf
        return real(engine)

    return mock.patch.object(Fsdp1, "step", step)


def take(flags):
    """Takes their keys out of `flags`, and returns a function that starts them."""
    kinds = (file_limit, disk, vanishes, unmergeable, always_noisy, other_card, any_size, card_with_fp8, overflow)
    given = [(kind, value) for kind in kinds if (value := flags.pop(kind.__name__, None))]

    def start():
        stack = ExitStack()
        for kind, value in given:
            stack.enter_context(kind(value, flags))
        return stack

    return start
