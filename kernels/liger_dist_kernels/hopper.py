"""The parts of a persistent GEMM for Hopper that don't depend on its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.card import generation
from liger_dist_kernels.runtime import INTERPRETED

# Of a tile, in every form of the GEMM. An epilogue takes them in halves or less.
COLUMNS = tl.constexpr(256)

# Whether `warp_gemm` may be used. It orders its warps by hand, in a language that is still experimental, so a release
# of Triton is added only after the code that it compiles has been held against float64 on a GPU.
RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
WARPS_APART = not INTERPRETED and not torch.version.hip and triton.__version__.startswith(RELEASES)


def fits(*operands: Tensor) -> bool:
    """Whether this card has the copy engine and the tiles that the GEMM is tuned for, and can read these matrices."""
    device = operands[0].device
    hopper = INTERPRETED or generation(device) == 9
    return hopper and all(_readable(each) and each.device == device for each in operands)


def _readable(matrix: Tensor) -> bool:
    (rows, width), (stride, step) = matrix.shape, matrix.stride()
    aligned = step == 1 and stride % 8 == 0 and stride >= width and matrix.data_ptr() % 16 == 0
    return aligned and rows > 0 and matrix.dtype == torch.bfloat16


@triton.jit
def place(tile: tl.tensor, down: tl.tensor, across: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Tiles run in bands of GROUP rows of tiles, whose left operand stays in L2 while the weight streams past."""
    band = tile // (GROUP * across) * GROUP
    height = tl.minimum(down - band, GROUP)
    within = tile - band * across
    return band + within % height, within // height


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and the right half. An epilogue that takes them in turn needs less shared memory."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
