"""Dequantise 4-bit weights that have a scale for each block: bitsandbytes' NF4 with double quantisation, and MXFP4."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.runtime import cdiv, launch

# The words of a program, and its warps.
TILE = 512, 4


@triton.jit(do_not_specialize=["first", "count"])
def _dequantise(
    out: tl.tensor,
    words: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_levels: tl.tensor,
    nested: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A word has eight weights, which a thread stores at once."""
    own = (tl.program_id(0).to(tl.int64) * WORDS + tl.arange(0, WORDS))[:, None]
    inside, place = own < count, tl.arange(0, 8)[None, :]
    block = (first + own) // (BLOCK // 8)
    scale = tl.load(scale_levels + tl.load(scales + block, inside, 0).to(tl.int32))
    shift = 4 * place
    if nested is not None:
        scale = scale * tl.load(nested + block // 256, inside, 0.0) + tl.load(offset)
        shift = 4 * (place ^ 1)  # bitsandbytes has a byte's first weight in its high half
    codes = (tl.load(words + first + own, inside, 0) >> shift) & 15
    store(out + own * 8 + place, tl.load(levels + codes) * scale, inside)


def dequantise(codes: Any, start: int, out: Tensor) -> None:
    """Fill `out`, which is contiguous, with the weights from number `start` on. Both are whole blocks."""
    (size, warps), count = TILE, out.numel() // 8
    tensors = codes.data.view(torch.int32), codes.levels, codes.scales, codes.scale_levels, codes.nested, codes.offset
    # With no fused multiply-add the scales are bitsandbytes' own, bit for bit.
    options = {"BLOCK": codes.block, "WORDS": size, "num_warps": warps, "enable_fp_fusion": False}
    launch(_dequantise, (cdiv(count, size),), out, *tensors, start // 8, count, **options)
