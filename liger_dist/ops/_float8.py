"""Matrices in e4m3 with a scale for each row, and their products.

A scale is the least power of two that brings its row within 448, so scaling rounds nothing and no value overflows. It
is NaN for a row with a value that is not finite, and so is then every result that the row takes part in.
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
_INFINITE = 0x7F800000


class Scaled(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    values: Tensor
    scales: Tensor


@cache
def has_float8(device: torch.device) -> bool:
    """A CPU only rounds as a card would."""
    if device.type != "cuda":
        return device.type == "cpu"
    return bool(SCALED_MM) and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def by_rows(*parts: Tensor) -> Scaled:
    """Up to three matrices, side by side."""
    if not on_triton(parts[0]):
        return _rounded(torch.cat(parts, 1))
    return _on_kernel("by_rows", parts, len(parts[0]), sum(it.shape[1] for it in parts))


def by_columns(*parts: Tensor) -> Scaled:
    """The transpose of these matrices above each other, with zeros up to the alignment."""
    count = sum(map(len, parts))
    if not on_triton(parts[0]):
        return _rounded(F.pad(torch.cat(parts).T, (0, -count % ALIGNMENT)))
    return _on_kernel("by_columns", parts, parts[0].shape[1], count + -count % ALIGNMENT)


def _on_kernel(name: str, parts: Sequence[Tensor], rows: int, width: int) -> Scaled:
    out, scales = parts[0].new_empty(rows, width, dtype=torch.uint8), parts[0].new_empty(rows, dtype=torch.float32)
    getattr(kernels("float8"), name)([it if it.stride(1) == 1 else it.contiguous() for it in parts], out, scales)
    return Scaled(out.view(E4M3), scales)


def _rounded(x: Tensor) -> Scaled:
    x = x.float()
    most = (x.view(torch.int32) & 0x7FFFFFFF).amax(1).clamp(max=_INFINITE)
    scales = ((((most + 0x1FFFFF) >> 23) - 8).clamp(min=1) << 23).view(torch.float32)
    return Scaled((x / scales[:, None]).to(E4M3).contiguous(), scales.masked_fill(most == _INFINITE, torch.nan))


def product(a: Scaled, b: Scaled, out: Tensor, is_forward: bool = False) -> Tensor:
    """`out = a @ b.T`, where `out` is contiguous. In forward a card sums with fewer bits, which is faster."""
    if out.is_cuda:
        scales = a.scales[:, None], b.scales[None]
        return SCALED_MM.value(a.values, b.values.T, *scales, out_dtype=out.dtype, use_fast_accum=is_forward, out=out)
    with torch.autocast("cpu", enabled=False):
        return out.copy_((a.values.float() @ b.values.float().T).mul_(a.scales[:, None]).mul_(b.scales))
