"""Make a fused node deliver its parameters' gradients in the order in which stock code does.

ZeRO fills its buckets as gradients arrive, and sums them across ranks by position. Ranks may run a module in different
forms: one has a logger's hook on it, asks for the logits, or needs another level. If their orders differed, ZeRO would
add one parameter's gradient to another's, and say nothing where the sizes allow it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from liger_dist._internals.autograd import needs_order, set_sequence_number

# Of the nodes that are ready, autograd runs the one with the highest sequence number. Every accumulator has this one,
# so those that one node makes ready run in whatever order its heap gives.
_HIGHEST = 2**64 - 1


def set_gradient_order(parameters: Iterable[Tensor | None], *outputs: Tensor) -> None:
    """Accumulate in this order the gradients that the nodes of `outputs` compute. A lone rank needs no order."""
    if torch.compiler.is_compiling() or not needs_order():
        return
    following = [node for output in outputs if output.grad_fn for node, _ in output.grad_fn.next_functions]
    places = {id(parameter): place for place, parameter in enumerate(parameters)} if following else {}
    for node in following:
        if (parameter := getattr(node, "variable", None)) is not None and id(parameter) in places:
            set_sequence_number(node, _HIGHEST - places[id(parameter)])
