"""Go through a layer's blocks once, forward and backward, only to learn which kernels they launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.attention import before_attention
from liger_dist.blocks.gradients import Gradients
from liger_dist.blocks.halves import Half, run_halves
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.modules.halves import Blocks
from liger_dist.ops._dispatch import compile_ahead


def warm_up(policy: CheckpointPolicy, steps: Sequence[tuple[Blocks, Any]], x: Tensor) -> None:
    """`steps` has RoPE's tables beside each half. Attention is left out, and no parameter gets a gradient."""

    def run() -> None:
        own, waiting, attended = CheckpointPolicy(policy.level, policy.tile_tokens), list[Half](), None
        start = stream = x.detach().contiguous().requires_grad_()
        for (heads, half), tables in steps:
            if heads is not None:
                stream = run_halves(own, waiting, stream, attended) if waiting else stream
                stream, q, _, _ = before_attention(own, heads, stream, *tables)
                waiting, attended = [], q.transpose(1, 2)
            waiting.append(half)
        out = run_halves(own, waiting, stream, attended)
        torch.autograd.grad(out, start, out.detach())
        if (norm := half.pre or half.post) is not None:  # the model's last, which has no residual, is most likely alike
            trained = [it for it in norm[:2] if it is not None and it.requires_grad]
            with torch.no_grad():
                norm.backward(start, start, Gradients(trained), True)

    if steps and not any(blocks.fetches() for blocks, _ in steps):
        compile_ahead(run, x.device)
