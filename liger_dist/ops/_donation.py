"""Write a gradient over the saved tensor that it belongs to, where nothing else can still read that.

A node saves an alias, which shares only the memory. So whoever else holds the tensor, or a view of it, is counted.
"""

from collections.abc import Sequence

from torch import Tensor

from liger_dist._internals.autograd import Context, last_holders, saved_tensor_hooks
from liger_dist._internals.compiled_autograd import Replay


def aliases(ctx: Context, *tensors: Tensor) -> list[Tensor]:
    """In a forward: what to save in place of these inputs.

    The node returns them too, after its result, for the graph of a second derivative: see `with_those_of_aliases`.
    """
    ctx.unhooked = saved_tensor_hooks() is None  # a hook may give out one tensor to several nodes
    ctx.set_materialize_grads(False)
    return [tensor.detach() for tensor in tensors]


def donated(ctx: Context, saved: Tensor) -> Tensor | None:
    """In a backward: one of `aliases`, as it came from `saved_tensors`, if it may be overwritten."""
    if not ctx.unhooked or type(ctx) is Replay:
        return None
    # Of an output, the node keeps a tensor apart from the one that it gives out.
    return saved if saved.is_contiguous() and last_holders(saved) == 2 else None


def with_those_of_aliases(grads: Sequence[Tensor | None], more: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`more` is what the aliases have received, which are those of the first inputs."""
    sums = [a if b is None else b if a is None else a + b for a, b in zip(grads, more, strict=False)]
    return [*sums, *grads[len(sums) :]]
