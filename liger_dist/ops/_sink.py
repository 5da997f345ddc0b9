"""The gradient sink: how the blocks, the experts and the head deliver the gradients of their weights.

In place. A node adds to a parameter's `.grad` itself where nobody could tell that from autograd's doing it afterwards.
That spares a tensor of the parameter's size, and the pass that adds it. The node then returns None for the parameter,
and its accumulator still runs, with DDP's hook. ZeRO's hooks are in Python, so there autograd gets each gradient.

In order. ZeRO fills its buckets as gradients arrive, and sums them across ranks by position. Ranks may run a module in
different forms: one has a logger's hook on it, asks for the logits, or needs another level. If their orders differed,
ZeRO would add one parameter's gradient to another's, and say nothing where the sizes allow it.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import (
    Context,
    GraphNode,
    accumulates_unseen,
    embedding_lookup,
    needs_order,
    set_sequence_number,
)
from liger_dist._internals.compiled_autograd import in_compiled_autograd
from liger_dist.ops._dispatch import math_dtype, runs_kernels
from liger_dist.ops._head import add_product

# Of the nodes that are ready, autograd runs the one with the highest sequence number. Every accumulator has this one,
# so those that one node makes ready run in whatever order its heap gives.
_HIGHEST = 2**64 - 1
_WAITING, _ON_DEFAULT = "liger-dist waits", "liger-dist is on the default stream"  # in an accumulator's metadata
_STEPS_BACK = 8  # from the first layer's input to the lookup: a scale, a cast, and the dropping of padding


class GradientSink:
    """Sums the gradients of some distinct weights, which are the last inputs of `node`."""

    def __init__(self, weights: Sequence[Tensor], node: Context = None) -> None:
        self._totals: dict[int, Tensor | None] = dict.fromkeys(map(id, weights))
        self._node = node
        self.wide = False  # whether sums that start now are in fp32, because many terms will follow

    def add_product(self, weight: Tensor, a: Tensor, b: Tensor, factor: float = 1) -> None:
        """`+= factor * a @ b`, straight into an earlier batch's gradient if that may be done."""
        total = self._totals[id(weight)]
        if total is None and not self.wide:
            if weight.is_leaf and weight.grad is not None and may_accumulate(self._accumulator(weight)):
                add_product(weight.grad, a, b, False, factor)
                return
            if a.dtype == weight.dtype and factor == 1:
                self._totals[id(weight)] = torch.mm(a, b)
                return
        first = total is None
        if total is None:
            dtype = math_dtype(weight) if self.wide else weight.dtype
            total = self._totals[id(weight)] = a.new_empty(a.shape[0], b.shape[1], dtype=dtype)
        add_product(total, a, b, first, factor)

    def _accumulator(self, weight: Tensor) -> GraphNode:
        return self._node and self._node.next_functions[[*self._totals].index(id(weight)) - len(self._totals)][0]

    def add(self, weight: Tensor | None, term: Tensor | None) -> None:
        if term is not None:
            total = self._totals[id(weight)]
            self._totals[id(weight)] = (term.float() if self.wide else term) if total is None else total.add_(term)

    def results(self) -> list[Tensor | None]:
        """What the node must return for the weights. Autograd casts each to its weight's type."""
        return list(self._totals.values())


def set_gradient_order(parameters: Iterable[Tensor | None], *outputs: Tensor) -> None:
    """Accumulate in this order the gradients that the nodes of `outputs` compute. A lone rank needs no order."""
    if torch.compiler.is_compiling() or not needs_order():
        return
    following = [node for output in outputs if output.grad_fn for node, _ in output.grad_fn.next_functions]
    places = {id(parameter): place for place, parameter in enumerate(parameters)} if following else {}
    for node in following:
        if (parameter := getattr(node, "variable", None)) is not None and id(parameter) in places:
            set_sequence_number(node, _HIGHEST - places[id(parameter)])


def may_accumulate(accumulator: GraphNode) -> bool:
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
    if not parameter.is_cuda:
        return accumulates_unseen(accumulator, parameter)
    stream = torch.cuda.current_stream(parameter.device.index)
    waiting = accumulator.metadata.pop(_WAITING, None)  # from the head, if this is its tied embedding
    if waiting is not None:
        waiting.remove()
    unseen = not stream.cuda_stream and accumulates_unseen(accumulator, parameter)
    if (unseen or waiting is not None) and not accumulator.metadata.get(_ON_DEFAULT):
        _wait_before(accumulator, torch.cuda.default_stream(parameter.device.index))
    return unseen


def _wait_before(accumulator: GraphNode, stream: torch.cuda.Stream) -> None:
    """An accumulator runs on the stream on which it was made, with DDP's hook, and autograd makes that one wait for
    ours only if it hands over a tensor. Only a hook on the accumulator can learn which stream that is."""
    metadata = accumulator.metadata

    def wait(_: object) -> None:
        metadata.pop(_WAITING).remove()
        own = torch.cuda.current_stream(stream.device_index)
        metadata[_ON_DEFAULT] = own == stream
        if own != stream:
            own.wait_stream(stream)

    metadata[_WAITING] = accumulator.register_prehook(wait)


def delivered(accumulator: GraphNode, grad: Tensor | None) -> Tensor | None:
    """What the node must return for `grad`, which is nobody else's: None if it is in `.grad` already."""
    if grad is None or not may_accumulate(accumulator):
        return grad
    if grad.dtype != (parameter := accumulator.variable).dtype or not grad.is_contiguous():
        return grad
    if parameter.grad is None:
        parameter.grad = grad.detach()
    else:
        parameter.grad.add_(grad)
    return None


def add_embedding_by_rows(embedded: Tensor) -> None:
    """If the table has a gradient by then, from a tied head or an earlier batch, its lookup makes no dense one."""
    node: GraphNode = embedded.grad_fn
    for _ in range(_STEPS_BACK):
        if node is None or not node.next_functions:
            return
        following = node.next_functions[0][0]
        if (lookup := embedding_lookup(node)) is not None:
            if "by rows" not in node.metadata:  # several stacks may start from one lookup
                node.metadata["by rows"] = hooks = dict[str, Any](lookup=lookup)
                hooks["all"] = node.register_prehook(partial(_add_rows, following, hooks)).hooks_dict_ref
            return
        node = following


def _add_rows(accumulator: GraphNode, hooks: dict[str, Any], grads: tuple[Any]) -> Any:
    """Once: a kept loss keeps this hook, which must not keep the ids."""
    if in_compiled_autograd():  # whose graph accumulates every gradient itself
        return None
    if (lookup := hooks.pop("lookup", None)) is None or grads[0] is None or len(hooks["all"]()) > 1:
        return None
    (ids, padding), total = lookup, getattr(getattr(accumulator, "variable", None), "grad", None)
    if total is None or (count := ids.numel()) >= len(total) or not may_accumulate(accumulator):
        return None
    # Each token's rows are summed at its first place, by the stock kernel. The other places then add zeros, so the
    # order of the atomic adds does not show.
    ids, places = ids.flatten().long(), torch.arange(count, device=ids.device)
    first = places.new_empty(len(total)).scatter_reduce_(0, ids, places, "amin", include_self=False)[ids]
    first.masked_fill_(ids == padding, count)
    sums = torch.ops.aten.embedding_dense_backward(grads[0].reshape(count, -1), first, count + 1, count, False)
    total.index_add_(0, ids, sums[:count])
    return (None,)
