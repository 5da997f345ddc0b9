"""RMSNorm and, with `CENTRE`, LayerNorm.

Backward works out the statistics again from the row that it must load anyway, so forward stores none. A row that is
wider than a tile has them measured by a pass of its own. A weight may be `GROUPS` rows long, and consecutive rows then
take its parts in turn.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.float8 import reserve, store_cast
from liger_dist_kernels.numerics import narrow, store
from liger_dist_kernels.rows import (
    Plan,
    as_rows,
    dense,
    load,
    new_partials,
    new_rows,
    own_tile,
    row_stride,
    store_partial,
    sum_partials,
    tile_rows,
)
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, launch, next_power_of_2

# eps, the weight's offset, whether rows are centred, and whether they are rounded before the weight multiplies them.
Settings = tuple[float, float, bool, bool]


@cache
def _forward_plan(width: int) -> Plan:
    """As fast as a copy on an H100, at 65536 tokens and widths 64 to 8192."""
    block = next_power_of_2(width) if width <= 16384 else 4096
    return Plan(rows=max(2048 // block, 1), block=block, warps=max(block // 1024, 4))


@cache
def _backward_plan(width: int) -> Plan:
    """Within 4% of the best on an H100 at the same sizes. With 16 warps a multiprocessor the sums stay in registers."""
    block = next_power_of_2(width) if width <= 8192 else 4096
    warps = max(block // 512, 4)
    return Plan(rows=max(1024 // block, 1), block=block, warps=warps, stages=3, programs_per_multiprocessor=16 // warps)


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def _multiplier(weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    if weight is None:
        multiplier = tl.full(column.shape, 1.0, tl.float32)
    elif OFFSET == 0:
        multiplier = load(weight + column, column < WIDTH)
    else:
        multiplier = load(weight + column, column < WIDTH) + OFFSET
    return multiplier


@triton.jit
def _deviations(
    x: tl.tensor,
    moments: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The centred rows, and the factor that normalises them."""
    if moments is not None:
        if CENTRE:
            x = x - load(moments + row * 5, row < count) - load(moments + row * 5 + 1, row < count)
        scale = load(moments + row * 5 + 2, row < count)
    else:
        if CENTRE:
            # A true quotient, so that a constant row becomes exactly zero, however small eps is.
            x = tl.where(mask, x - tl.div_rn(tl.sum(x, 1, keep_dims=True), 1.0 * WIDTH), 0.0)
            if dtype == tl.float32:
                # Far from zero the mean is rounded as coarsely as the elements are. This takes off what it missed.
                x = tl.where(mask, x - _mean(x, WIDTH), 0.0)
        # With eps = 0, the rows past the end would put NaN into the weight's gradient.
        scale = tl.where(row < count, tl.rsqrt(_mean(x * x, WIDTH) + eps), 0.0)
    return x, scale


@triton.jit
def _measure(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSET: tl.constexpr,
    CENTRE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one wide row: a rough mean, its correction, the scale, and the two means that backward subtracts."""
    row = tl.program_id(0).to(tl.int64)
    if GROUPS > 1:
        weight += row % GROUPS * WIDTH
    lane = tl.arange(0, BLOCK)
    shift = 0.0
    if CENTRE:
        shift = tl.sum(load(x_ptr + row * x_stride + lane, lane < WIDTH)) / BLOCK
    sums = tl.zeros((BLOCK,), tl.float32)
    squares, grads, products = sums, sums, sums
    for start in range(0, WIDTH, BLOCK):
        column = start + lane
        x = tl.where(column < WIDTH, load(x_ptr + row * x_stride + column, column < WIDTH) - shift, 0.0)
        squares += x * x
        if CENTRE:
            sums += x
        if grad_ptr is not None:
            grad = load(grad_ptr + row * grad_stride + column, column < WIDTH)
            grad *= _multiplier(weight, column, WIDTH, OFFSET)
            grads += grad
            products += grad * x
    mean, grad_mean = tl.sum(sums) / WIDTH, tl.sum(grads) / WIDTH
    scale = tl.rsqrt(tl.maximum(tl.sum(squares) / WIDTH - mean * mean, 0.0, tl.PropagateNan.ALL) + eps)
    tl.store(moments + row * 5, shift)
    tl.store(moments + row * 5 + 1, mean)
    tl.store(moments + row * 5 + 2, scale)
    tl.store(moments + row * 5 + 3, (tl.sum(products) / WIDTH - mean * grad_mean) * scale)
    tl.store(moments + row * 5 + 4, grad_mean)


@triton.jit
def _start(row: tl.tensor, stride: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`stride` leads from one token to the next, and a token has a row for each of its heads."""
    return row * stride if HEADS == 1 else row // HEADS * stride + row % HEADS * WIDTH


@triton.jit(do_not_specialize=["count"])
def _forward(
    x_ptr: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    moments: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    cast: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSET: tl.constexpr,
    CENTRE: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dtype: tl.constexpr = (x_ptr if total is None else total).dtype.element_ty
    row, column, mask = own_tile(count, WIDTH, ROWS, BLOCK)
    x = load(x_ptr + _start(row, x_stride, HEADS, WIDTH) + column, mask)
    # Loaded in the tile's shape, parameters get its layout, and nothing is exchanged through shared memory.
    column = tl.broadcast_to(column, (ROWS, BLOCK))
    multiplier = _multiplier(weight if GROUPS == 1 else weight + row % GROUPS * WIDTH, column, WIDTH, OFFSET)
    if bias is not None:
        shift = load(bias + column, column < WIDTH)
    if residual is not None:
        rounded = narrow(x + load(residual + row * residual_stride + column, mask), dtype)
        tl.store(total + row * WIDTH + column, rounded, mask=mask)
        x = rounded.to(tl.float32)
    x, scale = _deviations(x, moments, row, count, mask, eps, dtype, WIDTH, CENTRE)
    x *= scale
    if ROUND_FIRST:
        x = narrow(x, dtype).to(tl.float32)
    x *= multiplier
    if bias is not None:
        x += shift
    store(out + row * WIDTH + column, x, mask)
    if cast is not None:
        store_cast(cast, scales, (x,), (row, column, count), out.dtype.element_ty, WIDTH)


@triton.jit(do_not_specialize=["count"])
def _backward(
    x_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_total: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    grad_x: tl.tensor,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    cast: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    total_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OFFSET: tl.constexpr,
    CENTRE: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    if GROUPS > 1:  # a tile is then one row, and the number of programs is a multiple, so each stays with one group
        weight += tl.program_id(0) % GROUPS * WIDTH
    multiplier = _multiplier(weight, tl.broadcast_to(column, (ROWS, BLOCK)), WIDTH, OFFSET)
    weight_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        mask = (row < count) & (column < WIDTH)
        x = load(x_ptr + _start(row, x_stride, HEADS, WIDTH) + column, mask)
        grad = load(grad_ptr + row * grad_stride + column, mask)
        x, scale = _deviations(x, moments, row, count, mask, eps, dtype, WIDTH, CENTRE)
        x *= scale
        if weight_partials is not None:
            weight_sums += grad * (narrow(x, dtype).to(tl.float32) if ROUND_FIRST else x)
        if bias_partials is not None:
            bias_sums += grad
        if grad_x is not None:
            grad *= multiplier
            along = _mean(grad * x, WIDTH) if moments is None else load(moments + row * 5 + 3, row < count)
            if CENTRE:
                # At width 1 the gradient is exactly zero, which a fused multiply-subtract would miss by a rounding.
                level = _mean(grad, WIDTH) if moments is None else load(moments + row * 5 + 4, row < count)
                grad = grad - level if WIDTH > 1 else grad * 0.0
            grad = (grad - x * along) * scale
            if grad_total is not None:
                grad += load(grad_total + row * total_stride + column, mask)
            store(grad_x + row * WIDTH + column, grad, mask)
            if cast is not None:
                store_cast(cast, scales, (grad,), (row, column, count), grad_x.dtype.element_ty, WIDTH)
    if weight_partials is not None:
        store_partial(weight_partials, weight_sums, column, WIDTH)
    if bias_partials is not None:
        store_partial(bias_partials, bias_sums, column, WIDTH)


def _moments(
    x: Tensor, grad: Tensor | None, weight: Tensor | None, strides: tuple[int, int], settings: Settings
) -> Tensor:
    (eps, offset, centre, _), width = settings, x.shape[-1]
    moments = x.new_empty((x.numel() // width, 5), dtype=torch.float32)
    arguments = x, grad, weight, moments, *strides, eps
    sizes = {"WIDTH": width, "GROUPS": 1 if weight is None else weight.numel() // width, "BLOCK": 4096}
    launch(_measure, (len(moments),), *arguments, num_warps=8, OFFSET=offset, CENTRE=centre, **sizes)
    return moments


def _as_heads(x: Tensor, like: Tensor, width: int) -> tuple[Tensor, int, int]:
    """As `as_rows`, with the number of heads. Those that are split off a wider projection are read where they lie."""
    if x.ndim > 2 and not x.is_contiguous() and x.stride()[-2:] == (width, 1) and like.is_contiguous():
        is_narrow = min(_forward_plan(width).block, _backward_plan(width).block) >= width
        if is_narrow and (stride := row_stride(x.flatten(-2))):
            return x, stride, x.shape[-2]
    return *as_rows(x, like, width), 1


def _constants(width: int, heads: int, groups: int, plan: Plan, settings: Settings) -> dict[str, float]:
    constants = dict(zip(("OFFSET", "CENTRE", "ROUND_FIRST"), settings[1:], strict=True), HEADS=heads, GROUPS=groups)
    return constants | {"WIDTH": width, "ROWS": plan.rows, "BLOCK": plan.block, "num_warps": plan.warps}


@by_sizes
def _forward_launch(
    size: int, width: int, heads: int, groups: int, strides: tuple[int, int], settings: Settings
) -> Launch:
    count, plan = size // (width or 1), _forward_plan(width)
    grid = (cdiv(count, plan.rows) * cdiv(width, plan.block),)
    return Launch(_forward, grid, count, *strides, settings[0], **_constants(width, heads, groups, plan, settings))


@by_sizes
def _backward_launch(
    size: int,
    width: int,
    heads: int,
    groups: int,
    strides: tuple[int, ...],
    settings: Settings,
    fp32: bool,
    device: torch.device,
) -> Launch:
    count, plan = size // (width or 1), _backward_plan(width)
    # In fp32 one stage of a wide tile already fills much of the shared memory.
    stages = min(plan.stages, 2) if fp32 else plan.stages
    plan = plan if groups == 1 else plan._replace(rows=1)
    programs, blocks = plan.persistent_grid(count, width, device)
    grid = cdiv(programs, groups) * groups, blocks
    return Launch(
        _backward, grid, count, *strides, settings[0], **_constants(width, heads, groups, plan, settings), STAGES=stages
    )


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: Settings,
    out_dtype: torch.dtype | None = None,
    casts: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The normalised rows, and `x + residual` if there is a residual. With `casts` it casts a matrix to FP8 too."""
    (_, _, centre, round_first), width, dtype = settings, x.shape[-1], x.dtype
    if residual is not None and residual.dtype != dtype:
        dtype = torch.promote_types(dtype, residual.dtype)
    promote = round_first and weight is not None and weight.dtype != dtype
    out_dtype = out_dtype or (torch.float32 if promote else dtype)
    # PyTorch's LayerNorm gives a contiguous result, and models count on it when they take a view.
    out = x.new_empty(x.shape, dtype=out_dtype) if centre and not x.is_contiguous() else new_rows(x, out_dtype)
    x, x_stride, heads = _as_heads(x, out, width)
    total, residual_stride, moments = None, 0, None
    wide = _forward_plan(width).block < width
    if residual is not None:
        residual, residual_stride = as_rows(residual, out, width)
        total = torch.empty_like(out, dtype=dtype)
        if wide:
            x, x_stride, residual = torch.add(x, residual, out=total), width, None
    if wide:
        moments = _moments(x, None, None, (x_stride, 0), settings)
    groups = 1 if weight is None or not width else weight.numel() // width
    run = _forward_launch(x.numel(), width, heads, groups, (x_stride, residual_stride), settings)
    cast = reserve(out, width) if casts and not wide else (None, None)
    run(x, dense(weight), dense(bias), residual, moments, out, total, *cast)
    return out, total


def backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs: tuple[bool, bool, bool],
    settings: Settings,
    over_x: bool = False,
    casts: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x (with `grad_total` added), weight and bias, for those that `needs` names.

    With `over_x`, the first replaces x, which is contiguous. With `casts` it is a matrix, and is cast to FP8 too.
    """
    width = x.shape[-1]
    grad_x = (x if over_x else new_rows(x)) if needs[0] else None
    order = x.contiguous() if grad_x is None else grad_x
    x, x_stride, heads = _as_heads(order if grad_x is None else x, order, width)
    grad, grad_stride = as_rows(grad, order, width)
    grad_total, total_stride = (None, 0) if grad_total is None else as_rows(grad_total, order, width)
    weight, moments = dense(weight), None
    if _backward_plan(width).block < width:
        moments = _moments(x, grad, weight, (x_stride, grad_stride), settings)
    fp32 = torch.float32 in (grad.dtype, x.dtype)
    groups = 1 if weight is None or not width else weight.numel() // width
    strides = x_stride, grad_stride, total_stride
    run = _backward_launch(x.numel(), width, heads, groups, strides, settings, fp32, x.device)
    weight_partials = new_partials(needs[1], x, run.grid[0] // groups, groups * width)
    bias_partials = new_partials(needs[2], x, run.grid[0], width)
    cast = reserve(grad_x, width) if casts and grad_x is not None and moments is None else (None, None)
    run(x, grad, grad_total, weight, moments, grad_x, weight_partials, bias_partials, *cast)
    return grad_x, *sum_partials(weight_partials, weight, bias_partials, bias)
