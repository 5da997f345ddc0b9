"""Add to a parameter's `.grad` from inside a node, where nobody could tell that from autograd's doing it afterwards.

That spares a tensor of the parameter's size, and the pass that adds it. The node then returns None for the parameter,
and its accumulator still runs, with DDP's hook. ZeRO's hooks are in Python, so there autograd gets each gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import accumulates_unseen, embedding_lookup
from liger_dist.ops._dispatch import runs_kernels

_STEPS_BACK = 8  # from the first layer's input to the lookup: a scale, a cast, and the dropping of padding


def may_accumulate(accumulator: Any) -> bool:
    """In a backward: whether the calling node may do the work of this next one."""
    parameter: Any = getattr(accumulator, "variable", None)
    # On a GPU one thread runs every backward. On a CPU several may, and only the accumulator has a lock.
    if type(parameter) is not torch.nn.Parameter or not runs_kernels(parameter) or torch.is_grad_enabled():
        return False
    grad = parameter.grad
    usual = grad is None or (type(grad) is Tensor and not grad.is_sparse and not grad.requires_grad)
    if not usual or not parameter.is_contiguous() or not parameter.requires_grad:
        return False
    if grad is not None and (grad.dtype != parameter.dtype or not grad.is_contiguous()):
        return False
    if getattr(parameter, "grad_dtype", parameter.dtype) != parameter.dtype or torch.is_anomaly_enabled():
        return False
    # An accumulator on another stream waits for this one only if it is given a tensor.
    if parameter.is_cuda and torch.cuda.current_stream(parameter.device.index).cuda_stream:
        return False
    return accumulates_unseen(accumulator, parameter)


def delivered(accumulator: Any, grad: Tensor | None) -> Tensor | None:
    """What the node must return for `grad`, which is nobody else's: None if it is in `.grad` already."""
    if grad is None or not may_accumulate(accumulator):
        return grad
    if (parameter := accumulator.variable).grad is None:
        parameter.grad = grad.detach()
    else:
        parameter.grad.add_(grad)
    return None


def add_embedding_by_rows(embedded: Tensor) -> None:
    """If the table has a gradient by then, from a tied head or an earlier batch, its lookup makes no dense one."""
    node: Any = embedded.grad_fn
    for _ in range(_STEPS_BACK):
        if node is None or not node.next_functions:
            return
        following = node.next_functions[0][0]
        if (lookup := embedding_lookup(node)) is not None:
            if "by rows" not in node.metadata:  # several stacks may start from one lookup
                node.metadata["by rows"] = hooks = dict[str, Any]()
                hooks["all"] = node.register_prehook(partial(_add_rows, following, hooks, *lookup)).hooks_dict_ref
            return
        node = following


def _add_rows(accumulator: Any, hooks: dict[str, Any], ids: Tensor, padding: int, grads: tuple[Any]) -> Any:
    if grads[0] is None or len(hooks["all"]()) > 1 or not may_accumulate(accumulator):
        return None
    if (total := accumulator.variable.grad) is None or (count := ids.numel()) >= len(total):
        return None
    # Each token's rows are summed at its first place, by the stock kernel. The other places then add zeros, so the
    # order of the atomic adds does not show.
    ids, places = ids.flatten().long(), torch.arange(count, device=ids.device)
    first = places.new_empty(len(total)).scatter_reduce_(0, ids, places, "amin", include_self=False)[ids]
    first.masked_fill_(ids == padding, count)
    sums = torch.ops.aten.embedding_dense_backward(grads[0].reshape(count, -1), first, count + 1, count, False)
    total.index_add_(0, ids, sums[:count])
    return (None,)
