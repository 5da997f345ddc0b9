"""Count what a block of code computes and allocates, on any device."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from liger_dist.head.lazy import Logits
from liger_dist.head.lazy.gradient import HeadGradient


class Meter(TorchDispatchMode):
    """`flops` of matrix products, `attentions` run forward, and the bytes made in the block: `live` now, and `peak`."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.attentions = self.peak = 0
        self._storages: dict[StorageWeakRef, int] = {}

    @property
    def live(self) -> int:
        self._storages = {storage: size for storage, size in self._storages.items() if not storage.expired()}
        return sum(self._storages.values())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor) and _takes_memory(it))
        given = {StorageWeakRef(it.untyped_storage()) for it in tensors}
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "addmm"):
            a, b = args[name == "addmm" :][:2]
            self.flops += 2 * a.numel() * b.shape[1]
        self.attentions += name.startswith("_scaled_dot_product") and "backward" not in name
        for tensor in () if name == "set" else tree_leaves(result):  # which takes a storage that exists
            if isinstance(tensor, torch.Tensor) and _takes_memory(tensor):
                storage = StorageWeakRef(tensor.untyped_storage())
                if storage not in given:
                    self._storages[storage] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, self.live)
        return result


def _takes_memory(tensor: torch.Tensor) -> bool:
    """Lazy logits, their gradient and the shapes that stand for them have none."""
    if tensor.is_meta or isinstance(tensor, Logits | HeadGradient):
        return False
    return not (tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned())
