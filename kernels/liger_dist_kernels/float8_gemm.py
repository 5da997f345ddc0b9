"""A GEMM in e4m3 for Hopper that adds an adapter's product in bf16. cuBLAS would need another pass for that."""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from liger_dist_kernels import warp_gemm
from liger_dist_kernels.hopper import COLUMNS
from liger_dist_kernels.warp_gemm import SIDE, described, idle_share, nothing, put, rounded, start, walk_of

_PASS_DEPTH = 1024  # the pass that it spares costs what so much more depth would, on an H100


@gluon.jit
def _write(data: gl.tuple, _: gl.tensor, squares: gl.tuple, top: gl.tensor, n: gl.tensor, buffers: gl.tuple) -> None:
    for i in gl.static_range(len(squares)):
        put(data[0], top, n * COLUMNS + i * SIDE, rounded(squares[i]), buffers[i % 2])


@gluon.jit(do_not_specialize=["down", "across", "steps", "low_steps"])
def _product(
    drawn: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    low: gl.tensor,
    low_right: gl.tensor,
    out: gl.tensor,
    left_scales: gl.tensor,
    right_scales: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    steps: gl.tensor,
    low_steps: gl.tensor,
) -> None:
    more, scales = (low, (low_right,), low_steps), (left_scales, (right_scales,))
    walk = down * across, down, across, steps
    warp_gemm.run(left, (right,), more, (None,), scales, walk, drawn, (out,), nothing, _write)


def pays(out: Tensor, depth: int) -> bool:
    return idle_share(out, out.shape[1]) <= _PASS_DEPTH / depth


def product(left: Tensor, right: Tensor, scales: Sequence[Tensor], more: Sequence[Tensor], out: Tensor) -> None:
    """`out = left @ right.T + more[0] @ more[1].T`, where `scales` are those of the rows of the first two."""
    operands = map(described, (left, right, *(more or (None, None))), (SIDE.value, COLUMNS.value) * 2)
    start(_product, left, *operands, described(out), *scales, *walk_of(left, more, out.shape[1]))
