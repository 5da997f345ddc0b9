"""What a mixer keeps, from a run of its own code and our functions on `meta`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from liger_dist._internals.modules import parameters
from liger_dist.engines.live import Weight, Weights
from liger_dist.layers.linear.cost import linear_costs
from liger_dist.layers.mixers.form import forward_of, sample_arguments
from liger_dist.layers.mixers.functions import thread
from liger_dist.layers.mixers.norm import FusedGatedNorm
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.patches.patch import patch_of
from liger_dist.probe.clone import Stub, weightless_clone
from liger_dist.probe.code import features

_TOKENS = 61  # a prime, and so no size of a weight


class _Recording(CheckpointPolicy):
    """The bytes of each storage that is saved, and which of them have recipes."""

    def __init__(self) -> None:
        super().__init__("lean", 0)
        self.saved, self.rebuilt, self._alive = dict[StorageWeakRef, int](), set[StorageWeakRef](), list[Tensor]()

    def __call__(self, tensor: Tensor) -> None:
        if tensor.numel() % _TOKENS == 0:  # or else it is made of weights alone
            self._alive.append(tensor.detach())
            self.saved[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()

    def rebuildable(self, output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        self._alive.append(output.detach())
        self.rebuilt.add(StorageWeakRef(output.untyped_storage()))


def mixer_cost(module: nn.Module, width: int, weights: Weights, precision: Precision) -> Part:
    """Call it in a thread of its own. It raises whatever the mixer's code does."""

    def stand_in(weight: Weight) -> Tensor:
        return torch.empty(
            weight.shape, dtype=precision.autocast or weight.used, device="meta", requires_grad=weight.trained
        )

    def project(child: nn.Module, x: Tensor) -> Tensor:
        if any(weight.trained for it in child.modules() for weight in weights[it].values()):
            policy(x)
        return x.sum(-1, keepdim=True).expand(*x.shape[:-1], (features(child) or (0, 0))[1]).contiguous()

    def stub(child: nn.Module) -> nn.Module | None:
        if norm := patch_of(child, FusedGatedNorm):
            weight = stand_in(weights[child]["weight"])
            found = Stub(child, lambda x, gate: norm.form(x, gate, weight))
        elif features(child):
            found = Stub(child, partial(project, child))
        else:
            return None
        vars(found).update(dict.fromkeys(("weight", "bias", *parameters(child))))
        return found

    clone, policy, thread.working = weightless_clone(module, weights, stand_in, "meta", stub), _Recording(), []
    x = torch.empty(1, _TOKENS, width, dtype=precision.dtype, device="meta", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(policy, lambda _: x):
        forward_of(clone.train())(x, **sample_arguments(clone, None))
    for tensor in (x, *clone.parameters()):
        policy.saved.pop(StorageWeakRef(tensor.untyped_storage()), None)
    rebuilt = sum(size for storage, size in policy.saved.items() if storage in policy.rebuilt) / _TOKENS
    projections = linear_costs(module, precision)
    kept = sum(policy.saved.values()) / _TOKENS - rebuilt + sum(it.kept for it in projections)
    working = max(sizes[precision.kernels] for sizes in thread.working)
    return Part(kept, rebuilt, working, multiplied=sum(it.inputs * it.outputs for it in projections))
