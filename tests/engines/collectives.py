"""Count what a rank sends."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collectives(TorchDispatchMode):
    """`calls` and `bytes` by the collective's name. The bytes are those of all its tensors, sent or received."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        name = op._opname.strip("_")
        if "c10d" in op.namespace and not name.startswith(("wait", "wrap")):
            self.calls[name] += 1
            self.bytes[name] += sum(it.nbytes for it in tree_leaves(args) if isinstance(it, torch.Tensor))
        return op(*args, **kwargs or {})
