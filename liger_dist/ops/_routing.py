"""The rows of a mixture of experts, one for each choice of each token, sorted by expert; and what is done to them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
from liger_dist.ops._glu import glu_formula
from liger_dist.ops._head import has_bf16
from liger_dist.ops._packed import Packed
from liger_dist.ops._ungated import Ungated
from liger_dist.ops._unseen import unseen_saves

_MOST_GROUPS = 1023  # that `grouped_mm` takes


@dataclass(frozen=True)
class Gate:
    """`activation(alpha * gate) / alpha * (up + up_offset)`, after `limit` has cut off `gate` above, and `up`.

    The squared ReLU has no `up`.
    """

    activation: Ungated = "silu"
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    @property
    def parts(self) -> int:
        """The results of the first projection for each of the second's inputs."""
        return 1 if self.activation == "relu_squared" else 2

    def __call__(self, projected: Tensor) -> Tensor:
        if self.activation == "relu_squared":
            return projected.relu().square()
        gate, up = projected.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else projected.chunk(2, -1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return glu_formula(self.activation, gate * self.alpha, (up + self.up_offset) / self.alpha)


class Unsorted(NamedTuple):
    """Tokens with one choice each, in place of their sorted rows. The GEMMs then find each row themselves."""

    tokens: Tensor


class Routing(NamedTuple):
    """Rows that have no expert here come last. They hold anything, and nothing reads them."""

    places: Tensor  # (tokens, choices): the row of each
    order: Tensor  # the reverse, into the flattened choices
    ids: Tensor  # each row's expert, or the number of experts
    ends: Tensor  # where each expert's rows end

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Routing":
        """With no wait for the device. A negative id counts as none."""
        small = torch.int16 if experts < 2**15 else torch.int32  # which sorts in fewer passes
        ids, order = chosen.long().clamp(-1, experts).remainder_(experts + 1).to(small).flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(
            ids, torch.arange(experts, dtype=small, device=ids.device), right=True, out_int32=True
        )
        return cls(places.view(chosen.shape), order, ids, ends)

    def rows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if not on_triton(x):
            return x.to(dtype)[self.order // max(self.places.shape[1], 1)]
        kernels("experts").scatter(
            x.contiguous(), self.places, rows := x.new_empty(len(self.ids), x.shape[1], dtype=dtype)
        )
        return rows

    def combine(self, rows: Tensor, scores: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
        """`out` is the sum over each token's rows of `score * (row + bias)`."""
        experts = len(self.ends)
        if on_triton(rows) and on_triton(out):
            kernels("experts").combine(rows.contiguous(), self.places, self.ids, scores, _whole(bias), out, experts)
            return
        total = out.new_zeros(out.shape, dtype=math_dtype(out))
        for choice, places in enumerate(self.places.T):
            term, ids = rows[places].to(total.dtype), self.ids[places].long()
            term = term if bias is None else term.add_(bias[ids.clamp(max=experts - 1)])
            term = term if scores is None else term.mul_(scores[:, choice, None])
            total += term.masked_fill_(ids[:, None] == experts, 0)
        out.copy_(total)

    def product_into(self, rows: Tensor, stack: Tensor, scores: Tensor | None, out: Tensor) -> None:
        """`product` and `combine` in one kernel, for tokens with one choice each."""
        kernels("grouped_gemm").unsorted_product(rows, stack, out, scores, self.order, self.ends, False)

    def product(self, rows: Tensor | Unsorted, stack: Tensor) -> Tensor:
        """Each row times its expert's matrix, of (experts, inputs, outputs)."""
        if isinstance(rows, Unsorted):
            out = stack.new_empty(len(self.ids), stack.shape[2])
            kernels("grouped_gemm").unsorted_product(rows.tokens, stack, out, None, self.order, self.ends, True)
            return out
        if isinstance(stack, Packed):
            return self._packed_product(rows, stack)
        if self._grouped(rows, stack):
            return F.grouped_mm(rows, stack, offs=self.ends)
        out = rows.new_zeros(len(rows), stack.shape[2])
        for expert, span in self._spans():
            torch.mm(rows[span], stack[expert], out=out[span])
        return out

    def _packed_product(self, rows: Tensor, stack: Packed) -> Tensor:
        """With more than one piece the host must know where their rows begin, and waits for the device once."""
        out, bounds = None, list[int]()
        for experts, piece in stack.pieces():
            if len(piece) == len(stack):
                return self.product(rows, piece)
            out, bounds = rows.new_empty(len(rows), stack.shape[2]) if out is None else out, bounds or self._bounds()
            start, end = bounds[experts.start], bounds[experts.stop]
            out[start:end] = self._replace(ends=self.ends[experts] - start).product(rows[start:end], piece)
        return cast(Tensor, out)

    def outer(self, left: Tensor | Unsorted, right: Tensor | Unsorted) -> Tensor:
        """For each expert, `left.T @ right` over its rows."""
        if isinstance(left, Unsorted) or isinstance(right, Unsorted):
            orders = [self.order if isinstance(it, Unsorted) else None for it in (left, right)]
            left, right = (it.tokens if isinstance(it, Unsorted) else it for it in (left, right))
            out = left.new_empty(len(self.ends), left.shape[1], right.shape[1])
            kernels("grouped_gemm").outer(left, right, self.ends, out, orders)
            return out
        if self._grouped(left, right):
            return F.grouped_mm(left.T, right, offs=self.ends)
        out = left.new_zeros(len(self.ends), left.shape[1], right.shape[1])
        for expert, span in self._spans():
            torch.mm(left[span].T, right[span], out=out[expert])
        return out

    def narrow_product(self, rows: Tensor, stack: Tensor, add_to: Tensor | None = None) -> Tensor:
        """`product` with few inputs or few outputs. On any card it is one launch. `add_to` is contiguous."""
        if not self._needs_own_kernel(rows, stack):
            return self.product(rows, stack) if add_to is None else add_to.add_(self.product(rows, stack))
        out = rows.new_empty(len(rows), stack.shape[2]) if add_to is None else add_to
        kernels("grouped_gemm").product(rows.contiguous(), stack, self.ids, self.ends, out, add_to is not None)
        return out

    def narrow_outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`outer` where one side has few columns. On any card it is one launch."""
        if not self._needs_own_kernel(left, right):
            return self.outer(left, right)
        out = left.new_empty(len(self.ends), left.shape[1], right.shape[1])
        kernels("grouped_gemm").outer(left.contiguous(), right.contiguous(), self.ends, out)
        return out

    def sums(self, rows: Tensor, scores: Tensor | None) -> Tensor:
        """For each expert, the sum of its rows times their scores. Eight equal columns keep the GEMM aligned."""
        factors = rows.new_ones(len(rows)) if scores is None else scores.flatten()[self.order].to(rows.dtype)
        return self.narrow_outer(factors[:, None].repeat(1, 8), rows)[:, 0].contiguous()

    def _grouped(self, *operands: Tensor) -> bool:
        """Whether `grouped_mm` takes them. Else a loop over the experts runs, after a wait for the device."""
        first = operands[0]
        if not first.is_cuda or first.dtype != torch.bfloat16 or not has_bf16(first.device):
            return False
        dense = all(x.is_contiguous() or x.mT.is_contiguous() for x in operands)
        aligned = not any(x.data_ptr() % 16 or size % 8 for x in operands for size in x.shape[1:])
        return dense and aligned and len(first) > 0 and len(self.ends) <= _MOST_GROUPS

    def _needs_own_kernel(self, *operands: Tensor) -> bool:
        """`grouped_mm` is one kernel only on sm90 and sm100. On other cards it is such a loop too.

        The experts' own GEMMs take that loop, as stock's do. Adapters and biases must not add more of them.
        """
        first = operands[0]
        return on_triton(first) and not (
            self._grouped(*operands) and kernels("card").generation(first.device) in (9, 10)
        )

    def _bounds(self) -> list[int]:
        return [0, *self.ends.tolist()]

    def _spans(self) -> list[tuple[int, slice]]:
        bounds = enumerate(pairwise(self._bounds()))
        return [(expert, slice(start, end)) for expert, (start, end) in bounds if start < end]

    def gated(self, gate: Gate, projected: Tensor, bias: Tensor | None, scores: Tensor | None = None) -> Tensor:
        inner = projected.new_empty(len(projected), projected.shape[1] // gate.parts)
        self._gate(gate, projected, bias, scores, inner, None, None, product=True)
        return inner

    def gated_backward(
        self,
        gate: Gate,
        projected: Tensor,
        bias: Tensor | None,
        scores: Tensor,
        inner: Tensor,
        out: Tensor,
        product: bool,
    ) -> Tensor:
        """Returns the gradient of the scores, and writes that of `projected` to `out`, which may be the same tensor.

        `inner` is the gated product's gradient for a score of 1. With `product`, that times the score replaces it.
        """
        of_scores = scores.new_empty(scores.shape, dtype=math_dtype(projected))
        self._gate(gate, projected, bias, scores, inner, out, of_scores, product)
        return of_scores

    def _gate(
        self,
        gate: Gate,
        projected: Tensor,
        bias: Any,
        scores: Any,
        inner: Tensor,
        out: Any,
        of_scores: Any,
        product: bool,
    ) -> None:
        experts, dtype = len(self.ends), math_dtype(projected)
        if on_triton(projected):
            tensors = projected, _whole(bias), self.ids, self.order, scores, inner, out, of_scores
            kernels("experts").gate(tensors, gate, experts, product)
            return
        step = max(min(2**20 // projected.shape[1], len(projected) // 16), 16)  # so that the temporaries stay small
        for span in (slice(start, start + step) for start in range(0, len(projected), step)):
            block, ids = projected[span].to(dtype, copy=True), self.ids[span].long()
            block = block if bias is None else block.add_(bias[ids.clamp(max=experts - 1)])
            score = 1 if scores is None else scores.flatten()[self.order[span], None]
            with torch.set_grad_enabled(out is not None), unseen_saves():
                gated = gate(block.requires_grad_(out is not None))
            if out is not None:
                grad = inner[span].to(dtype)
                of_scores.view(-1)[self.order[span]] = (grad * gated.detach()).sum(1).masked_fill_(ids == experts, 0)
                out[span] = torch.autograd.grad(gated, block, grad * score)[0]
            if product:
                inner[span] = gated.detach() * score


def _whole(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
