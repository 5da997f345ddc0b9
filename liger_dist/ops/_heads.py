"""What happens to q and k between their projections and attention, outside autograd: a norm of each head, then RoPE.

q and k are (batch, length, heads, size) and contiguous. `weights` are those of the two norms, or none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._norm import NormSettings, norm_backward, norm_forward
from liger_dist.ops._rope import RopeSettings, turn


@dataclass(frozen=True)
class HeadSettings:
    norms: tuple[NormSettings, ...]
    rope: RopeSettings

    def in_one_launch(self, q: Tensor, cos: Tensor) -> bool:
        alike = bool(self.norms) and self.norms[0] == self.norms[1]
        return alike and not self.rope[0] and cos.shape[-1] == q.shape[-1] <= 2048 and on_triton(q) and on_triton(cos)


def turned_heads(
    settings: HeadSettings, heads: Sequence[Tensor], weights: Sequence[Tensor], cos: Tensor, sin: Tensor
) -> Sequence[Any]:
    if settings.in_one_launch(heads[0], cos):
        return kernels("norm_rope").run(heads, weights, cos, sin, *settings.norms[0][:2])[:2]
    if weights:
        heads = [norm_forward(x, w, None, each)[0] for x, w, each in zip(heads, weights, settings.norms, strict=True)]
    return turn(heads[0], heads[1], cos, sin, settings.rope, False, None)


def turned_heads_backward(
    settings: HeadSettings,
    grads: Sequence[Tensor],
    heads: Sequence[Tensor],
    weights: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    needs: Sequence[bool],
) -> Sequence[Any]:
    """The contiguous gradients of q and k, then those of the weights. `heads` are needed only with norms."""
    if settings.in_one_launch(grads[0], cos):
        grads = [grad.contiguous() for grad in grads]
        return kernels("norm_rope").run(heads, weights, cos, sin, *settings.norms[0][:2], grads, needs)
    dense = [(grad.shape[1:].numel(), grad.shape[2:].numel(), grad.shape[3], 1) for grad in grads]
    turned: Any = turn(grads[0], grads[1], cos, sin, settings.rope, True, dense)
    if not weights:
        return turned
    q, k = (norm_backward(turned[i], None, heads[i], weights[i], True, needs[i], settings.norms[i]) for i in (0, 1))
    return q[0], k[0], q[1], k[1]
