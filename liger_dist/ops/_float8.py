"""Matrices in e4m3 with a scale for each row, and their products.

A scale brings the largest value of its row to 448. So nothing overflows, and that value, which is often an outlier, is
not rounded. A row with a value that is not finite has a scale of NaN, as has every result that it takes part in.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.float8 import SCALED_MM
from liger_dist.ops._dispatch import kernels, on_triton

E4M3, ALIGNMENT = torch.float8_e4m3fn, 16  # a card's GEMM takes inner sizes and widths that are multiples of that
_LEAST = 2.0**-100  # a row with smaller values counts as having this one, so that its scale has an inverse


class Scaled(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    codes: Tensor  # the bytes of the values
    scales: Tensor

    @property
    def values(self) -> Tensor:
        return self.codes.view(E4M3)

    def as_pairs(self) -> Tensor:
        """As Hopper's GEMMs take the values."""
        return self.codes.view(torch.bfloat16)

    def packed(self) -> Tensor:
        """The bytes of both as one tensor, which can be saved for backward. It has as many rows."""
        return torch.cat([it.view(torch.uint8).flatten() for it in self]).view(len(self.scales), -1)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Scaled":
        values, scales = packed.flatten().tensor_split([-4 * len(packed)])
        return cls(values.view(len(packed), -1), scales.view(torch.float32))


class Blocks(NamedTuple):
    """A matrix as checkpoints store it: e4m3, with a scale for each block of this size."""

    values: Tensor
    scales: Tensor
    size: tuple[int, int]

    @classmethod
    def of(cls, values: Tensor, scales: Tensor, size: tuple[int, int]) -> "Blocks":
        """From scales of any shape and floating type."""
        return cls(values, scales.float().reshape(-(-len(values) // size[0]), -1), size)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        rows, columns = self.values.shape
        scales = self.scales.repeat_interleave(self.size[0], 0)[:rows]
        scales = scales if scales.shape[1] == 1 else scales.repeat_interleave(self.size[1], 1)[:, :columns]
        return (self.values.float() * scales).to(dtype)


@cache
def has_float8(device: torch.device) -> bool:
    """A CPU only rounds as a card would."""
    if device.type != "cuda":
        return device.type == "cpu"
    return bool(SCALED_MM) and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def by_rows(*parts: Tensor) -> Scaled:
    """Up to three matrices side by side. The kernel that has written them may have cast them already."""
    return Scaled(*kernels("float8").beside(parts)) if on_triton(parts[0]) else _rounded(torch.cat(parts, 1).float())


def each_by_rows(*parts: Tensor | Blocks) -> list[Scaled]:
    """Up to three matrices of one width."""
    if not _on_kernels(parts[0]):
        return [_rounded(_in_fp32(it)) for it in parts]
    counts = [(it.values if isinstance(it, Blocks) else it).shape[0] for it in parts]
    return [*map(Scaled, *[it.split_with_sizes(counts) for it in kernels("float8").above(parts)])]


def by_columns(*parts: Tensor | Blocks) -> Scaled:
    """The transpose of these matrices above each other, with zeros up to the alignment."""
    if not _on_kernels(parts[0]):
        whole = torch.cat([*map(_in_fp32, parts)])
        return _rounded(F.pad(whole.T, (0, -len(whole) % ALIGNMENT)))
    return Scaled(*kernels("float8").transposed(parts, ALIGNMENT))


def _on_kernels(part: Tensor | Blocks) -> bool:
    return on_triton(part.scales if isinstance(part, Blocks) else part)


def _in_fp32(part: Tensor | Blocks) -> Tensor:
    return part.dequantised(torch.float32) if isinstance(part, Blocks) else part.float()


def _rounded(x: Tensor) -> Scaled:
    most = x.abs().amax(1, True).clamp(min=_LEAST)
    values = (x * torch.full_like(most, 448).div_(most)).nan_to_num_().to(E4M3)
    return Scaled(
        values.contiguous().view(torch.uint8), torch.where(most.isfinite(), most * (1 / 448), torch.nan)[:, 0]
    )


def product(a: Scaled, b: Scaled, out: Tensor, more: Sequence[Tensor] = ()) -> Tensor:
    """`out = a @ b.T`, `+ more[0] @ more[1].T` if there is more. `out` is contiguous.

    A card keeps about 14 bits of each sum. Over 28,672 terms that is an error of 0.4%, beside the casts' 4%.
    """
    if more and _in_one_gemm(a, b, more, out):
        return out
    if out.is_cuda:
        scales = a.scales[:, None], b.scales[None]
        SCALED_MM.value(a.values, b.values.T, *scales, out_dtype=out.dtype, use_fast_accum=True, out=out)
    else:
        with torch.autocast("cpu", enabled=False):
            out.copy_((a.values.float() @ b.values.float().T).mul_(a.scales[:, None]).mul_(b.scales))
    return out.addmm_(more[0], more[1].T) if more else out


def _in_one_gemm(a: Scaled, b: Scaled, more: Sequence[Tensor], out: Tensor) -> bool:
    if not (out.is_cuda and on_triton(out) and kernels("hopper").WARPS_APART):
        return False
    operands, module = (a.as_pairs(), b.as_pairs()), kernels("float8_gemm")
    if taken := kernels("hopper").fits(*operands, *more, out) and module.pays(out, a.codes.shape[1]):
        module.product(*operands, (a.scales, b.scales), more, out)
    return taken
