"""The GEMM of `exp_gemm` on `warp_gemm`, which hides the time that exp takes."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from liger_dist_kernels import warp_gemm
from liger_dist_kernels.exp_tiles import exponentials
from liger_dist_kernels.hopper import COLUMNS
from liger_dist_kernels.warp_gemm import ROWS, SIDE, SQUARE, described, put

OPTIONS = warp_gemm.OPTIONS


@gluon.jit
def _read_rows(data: gl.tuple, top: gl.tensor) -> tuple[gl.tensor, ...]:
    state, targets, rows = data[0]
    row = top + gl.arange(0, SIDE, gl.SliceLayout(1, SQUARE))
    return row, gl.load(state + row, row < rows, 0.0), gl.load(targets + row, row < rows, 0)


@gluon.jit
def _take_exp(
    data: gl.tuple, early: gl.tuple, squares: gl.tuple, top: gl.tensor, n: gl.tensor, buffers: gl.tuple
) -> None:
    row, shift, target = early
    partials, width, scale, softcap = data[1]
    rows = data[0][2]
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, SQUARE))
    total, height = gl.zeros_like(shift), gl.full_like(shift, float("-inf"))
    for i in gl.static_range(4):
        first = n * COLUMNS + i * SIDE
        grad, more, higher = exponentials(
            squares[i], first, columns, shift, target.to(gl.int32), data[2], width, scale, softcap, data[4], data[5]
        )
        total = gl.where(first < width, total + more, total)
        height = gl.where(first < width, gl.maximum(height, higher), height)
        if data[3] is not None:
            put(data[3], top, first, grad, buffers[i % 2])
    out = partials + n.to(gl.int64) * 2 * rows + row
    gl.store(out, total, row < rows)
    gl.store(out + rows, height, row < rows)


@gluon.jit(do_not_specialize=["rows", "again", "targets", "width", "depth"])
def gemm(
    state: gl.tensor,
    overflow: gl.tensor,
    partials: gl.tensor,
    targets: gl.tensor,
    bias: gl.tensor,
    hidden: gl.tensor,
    weight: gl.tensor,
    grads: gl.tensor,
    rows: gl.tensor,
    again: gl.tensor,
    width: gl.tensor,
    depth: gl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: gl.constexpr,
    RAGGED: gl.constexpr,
) -> None:
    down, across = gl.cdiv(rows, ROWS), gl.cdiv(width, COLUMNS)
    walk = 0 if again > gl.load(overflow) else down * across, down, across, gl.cdiv(depth, SIDE)
    warp_gemm.run(
        hidden,
        (weight,),
        (None,),
        (None,),
        (None, None),
        walk,
        overflow + 1 + again,
        ((state, targets, rows), (partials, width, scale, softcap), bias, grads, SOFTCAP, RAGGED),
        _read_rows,
        _take_exp,
    )


def operands(hidden: Tensor, weight: Tensor, grads: Tensor | None) -> tuple[Any, ...]:
    return described(hidden), described(weight, COLUMNS.value), described(grads)
