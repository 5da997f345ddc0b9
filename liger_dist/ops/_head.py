"""The linear head of a fused loss, and its three GEMMs."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist.ops._dispatch import math_dtype

ALIGNMENT = 64
# Each product that is added to a bf16 sum rounds it again. Up to this many keep its relative error under 4.5e-3.
MOST_16_BIT_SUMMANDS = 5


class Shard(NamedTuple):
    """One rank's consecutive part of a vocabulary."""

    group: Any
    first: int
    classes: int  # of all ranks


@dataclass(frozen=True)
class Head:
    """`hidden @ weight.T + bias`, to be computed in `dtype`. hidden: (..., width); weight: (vocabulary, width).

    With `frozen`, that is the first columns of the weight, and `weight` is the rest: an adapter's. With `shard`, the
    weight is this rank's rows.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    frozen: Tensor | None = None
    shard: Shard | None = None

    @classmethod
    def checked(cls, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: torch.Size) -> "Head":
        """Takes what `F.linear` takes, autocast included. `tokens` is the shape of the labels."""
        if any(hasattr(tensor, "placements") for tensor in (hidden, weight, bias)):
            raise TypeError("the head is a DTensor; pass `.to_local()` with `group=`, or go through the model")
        if weight.ndim != 2 or weight.numel() == 0 or hidden.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"weight must be (vocabulary, width) for hidden states {tuple(hidden.shape)}, not "
                f"{tuple(weight.shape)}; a weight that ZeRO-3 or FSDP has sharded is whole only inside its module's "
                "call, so go through the model with `liger_dist.apply` or `liger_dist.logprobs`"
            )
        if hidden.shape[:-1] != tokens:
            raise ValueError(f"labels must be {tuple(hidden.shape[:-1])}, one a hidden state, not {tuple(tokens)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must be ({weight.shape[0]},), one a row of the weight, not {tuple(bias.shape)}")
        operands = [tensor for tensor in (hidden, weight, bias) if tensor is not None]
        if len(devices := {tensor.device for tensor in operands}) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"hidden states, weight and bias are on {names}; move them to one")
        dtypes = {tensor.dtype for tensor in operands}
        if not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes):
            raise TypeError(f"the head takes fp16, bf16, fp32 or fp64, not {sorted(map(str, dtypes))}; dequantise it")
        if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type) and torch.float64 not in dtypes:
            dtypes = {torch.get_autocast_dtype(hidden.device.type)}
        if len(dtypes) > 1:
            names = " and ".join(sorted(map(str, dtypes)))
            raise TypeError(f"hidden states, weight and bias mix {names}; cast them to one type, or use autocast")
        return cls(hidden, weight, bias, dtypes.pop())

    @property
    def vocabulary(self) -> int:
        return self.weight.shape[0]

    @property
    def classes(self) -> int:
        """What the labels may name."""
        return self.vocabulary if self.shard is None else self.shard.classes

    def widened(self, columns: Tensor, matrix: Tensor) -> "Head":
        """With `columns @ matrix.T` added."""
        head = replace(self, hidden=torch.cat((self.hidden, columns), -1), weight=matrix, frozen=self.weight)
        return head.joined() if self.weight.requires_grad else head

    def scaled(self, factors: Tensor) -> "Head":
        """With each token's logits multiplied by its factor. Not for a head with a bias."""
        return replace(self, hidden=(self.hidden * factors[..., None]).to(self.hidden.dtype))

    def joined(self) -> "Head":
        if self.frozen is None:
            return self
        whole = torch.cat((self.frozen.to(self.dtype), self.weight.to(self.dtype)), 1)
        return replace(self, weight=whole, frozen=None)

    def ready(self) -> "Head":
        """With one row a token, and parameters in `dtype`. The hidden states are cast chunk by chunk."""
        hidden = self.hidden.reshape(-1, self.hidden.shape[-1])
        bias = None if self.bias is None else self.bias.to(self.dtype).contiguous()
        return Head(
            hidden if hidden.stride(1) == 1 else hidden.contiguous(),
            self.joined().weight.to(self.dtype),
            bias,
            self.dtype,
        )

    def bytes_a_row(self) -> int:
        """Of the scratch for the logits, whose rows are padded to start aligned."""
        return -(-self.vocabulary // ALIGNMENT) * ALIGNMENT * self.dtype.itemsize

    def scratch(self, rows: int) -> Tensor:
        return self.weight.new_empty(rows, self.bytes_a_row() // self.dtype.itemsize)[:, : self.vocabulary]

    def formula(self, rows: Tensor) -> Tensor:
        """`product`, in at least fp32."""
        logits = self.product(rows)
        return logits.to(math_dtype(logits))

    def product(self, rows: Tensor) -> Tensor:
        """The logits of some hidden states, (rows, width), under autograd."""
        rows, weight = rows.to(self.dtype), self.joined().weight.to(self.dtype).T
        return rows @ weight if self.bias is None else torch.addmm(self.bias.to(self.dtype), rows, weight)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        for part in slabs(self.vocabulary):
            if self.bias is None:
                torch.mm(hidden, self.weight[part].T, out=out[:, part])
            else:
                torch.addmm(self.bias[part], hidden, self.weight[part].T, out=out[:, part])
        return out


def slabs(vocabulary: int, most: int | None = None) -> list[slice]:
    """The vocabulary in parts of at most `most` rows. cuBLAS is five times slower on an unaligned size, so the last
    few rows are always a part of their own."""
    body = vocabulary // ALIGNMENT * ALIGNMENT
    step = vocabulary if most is None else max(most // ALIGNMENT, 1) * ALIGNMENT
    return [slice(*ends) for ends in pairwise(sorted({*range(0, body, step), body, vocabulary}))]


def widens(factor: Tensor) -> bool:
    """cuBLAS gives no fp32 result from bf16 before Ampere, or from fp16 while it may accumulate in fp16."""
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return has_bf16(factor.device)


@cache
def has_bf16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool, scale: float = 1) -> None:
    """`total += scale * a @ b`, or `=` if `first`. `total` may be fp32 where the factors have 16 bits."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=0 if first else 1, alpha=scale)
    elif total.dtype != torch.float32:  # one 16-bit type under the other's autocast
        (total.zero_() if first else total).add_(a @ b, alpha=scale)
    elif total.is_cuda and widens(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=0 if first else 1, alpha=scale, out=total)
    else:
        # No other GEMM widens its result, so the factors are widened, a piece at a time.
        step = max(2**21 // max(a.shape[0], b.shape[1]), 1)
        for start in range(0, max(a.shape[1], 1), step):
            inner = slice(start, start + step)
            add_product(total, a[:, inner].to(math_dtype(a)), b[inner].to(math_dtype(b)), first and start == 0, scale)
