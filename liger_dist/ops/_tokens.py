"""Which tokens count towards a loss."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.tracing import is_traced
from liger_dist.ops._dispatch import kernels, runs_kernels


class LabelOutOfRange(ValueError):
    pass


@dataclass(frozen=True)
class Tokens:
    """The tokens that are not ignored, packed together so that the others cost no GEMM time.

    Where the labels are traced, the host cannot count them. All tokens then stay, the ignored ones as rows of zeros
    with the target 0, and `counted` tells them apart.
    """

    shape: torch.Size  # of all the labels
    index: Tensor | None  # positions in the flattened labels; None when every token counts
    target: Tensor  # int64, and a copy: the caller may reuse the labels before backward
    counted: Tensor | None = None

    def __len__(self) -> int:
        return self.target.shape[0]

    def divisor(self) -> int | Tensor:
        """Of a mean: how many count, or 1 if none does."""
        return max(len(self), 1) if self.counted is None else self.counted.sum().clamp(min=1)

    def weights(self, dtype: torch.dtype, factor: float = 1.0, mean: bool = True) -> Tensor:
        """`factor` for each token, or its share of that."""
        divisor = self.divisor() if mean else 1
        if isinstance(divisor, Tensor):
            return (factor / divisor.to(dtype)).expand(self.target.shape)
        return self.target.new_full(self.target.shape, factor / divisor, dtype=dtype)

    def masked(self, values: Tensor) -> Tensor:
        """(..., tokens), with zeros for any ignored tokens that have stayed."""
        return values if self.counted is None else values.where(self.counted, 0)

    def rows(self, matrix: Tensor, span: slice | None = None) -> Tensor:
        """The rows of `matrix`, which has one for every token, that belong to a span of the counted ones."""
        span = slice(None) if span is None else span  # torch 2.11 cannot trace a slice that is a default
        if self.counted is not None:
            return self.masked(matrix.movedim(0, -1)).movedim(-1, 0)[span]
        return matrix[span] if self.index is None else matrix.index_select(0, self.index[span])

    def pick(self, values: Tensor) -> Tensor:
        """One value for every token to one for each that counts."""
        return self.rows(values.reshape(-1))

    def spread(self, values: Tensor) -> Tensor:
        """The reverse of `pick`, along the last dimension, with zeros for ignored tokens."""
        if self.index is not None:
            values = values.new_zeros(*values.shape[:-1], self.shape.numel()).index_copy(-1, self.index, values)
        return self.masked(values).reshape((*values.shape[:-1], *self.shape))


class Labels:
    """Labels that are being counted and checked.

    The host needs the count to size the GEMMs. With `early` its copy is queued here and awaited in `tokens`, so a
    caller that makes this object before the model's trunk runs never drains the device's queue.
    """

    def __init__(self, target: Tensor, ignore_index: int, early: bool = False) -> None:
        if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
            raise TypeError(f"labels must be integer class indices, not {target.dtype}; for probabilities use kl_div")
        if hasattr(target, "placements"):  # it has no memory of its own for a kernel to read
            raise TypeError("the labels are a DTensor; pass `.to_local()`, this rank's labels")
        self.shape, self.ignore_index = target.shape, ignore_index
        flat, self._arrived = target.reshape(-1), None
        self._counted: Tensor | None = None
        if is_traced(flat):
            self._counted = flat.long() != ignore_index
            self._target = flat.long().where(self._counted, 0)
            return
        if runs_kernels(flat):
            self._index, self._target = (flat.new_empty(flat.shape, dtype=torch.int64) for _ in range(2))
            # Pinned memory spares a copy, but its allocator does not know of the kernel, which must be awaited here.
            pinned = flat.is_cuda and not early
            summary = torch.empty(3, dtype=torch.int64, device="cpu" if pinned else flat.device, pin_memory=pinned)
            kernels("labels").pack(flat.contiguous(), ignore_index, self._index, self._target, summary)
        else:
            self._index = (flat.long() != ignore_index).nonzero()[:, 0]
            self._target = flat[self._index].long()
            summary = torch.stack((self._index.new_tensor(len(self._index)), *F.pad(self._target, (0, 1)).aminmax()))
        self._summary = summary
        if flat.is_cuda:
            stream = torch.cuda.current_stream(flat.get_device())
            if early:
                self._summary, self._arrived = summary.to("cpu", non_blocking=True), stream.record_event()
            else:
                stream.synchronize()

    def count(self) -> int:
        """After `checked` or `tokens`."""
        return int(self._summary[0] if self._counted is None else self._counted.sum())

    def checked(self, vocabulary: int) -> int:
        """How many count. Not for labels that are traced."""
        if self._arrived is not None:
            self._arrived.synchronize()
        count, lowest, highest = self._summary.tolist()
        if lowest < 0 or highest >= vocabulary:
            raise LabelOutOfRange(
                f"label {lowest if lowest < 0 else highest} is outside the vocabulary of {vocabulary}; "
                f"resize the embeddings or mask it with {self.ignore_index}"
            )
        return count

    def tokens(self, vocabulary: int, device: torch.device) -> Tokens:
        if self._counted is not None:  # the lookup raises for a label that is out of range
            target = torch.arange(vocabulary, device=device).gather(0, self._target.to(device))
            return Tokens(self.shape, None, target, self._counted.to(device))
        count = self.checked(vocabulary)
        index = None if count == self.shape.numel() else self._index[:count].to(device)
        return Tokens(self.shape, index, self._target[:count].to(device))
