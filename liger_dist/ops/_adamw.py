"""AdamW's state for a bf16 weight in 3 bytes and an eighth, and a step on it.

The weight and its correction are the upper 24 bits of an fp32 number. The moments lie on a grid for each group of 32
elements. The second moment's grid is that of floats with 0 to 6 bits of mantissa, as fine as lets 256 points span the
group, so no magnitude underflows. The first is stored over the root of the second, where all elements are of one size,
in steps of a power of two. Every rounding is stochastic and has no bias, so changes far below one step still add up.

A finer grid holds every point of a coarser one, and bf16 holds them all. So `unpack` and `pack` lose nothing.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._low_rank import row_keys

FORMAT_KEY = "compact_format"  # in each parameter group of the optimizer
GROUP = 32
BYTES = 3 + 4 / GROUP  # of state for an element
_CHUNK = 1 << 20  # elements that the PyTorch path takes at a time
_MAGNITUDE, _TOO_LARGE = 0x7FFFFFFF, 0x7F000000  # as the bits of an fp32 number
_HALFWAY = 0x80008080  # the noise that rounds to nearest
_STRIDE = 0x61C88647  # A group's noise is drawn once. Steps of this size spread it evenly over the group's elements.


class State(NamedTuple):
    correction: Tensor
    ratio: Tensor
    square: Tensor
    grid: Tensor  # from the top: 14 bits of the lowest square, 3 for its mantissa's width, 8 of the ratio's exponent

    @staticmethod
    def zeros(weight: Tensor) -> "State":
        codes = (weight.new_zeros(weight.shape, dtype=it) for it in (torch.int8, torch.int8, torch.uint8))
        return State(*codes, grid=weight.new_zeros(-(-weight.numel() // GROUP), dtype=torch.int32))  # type: ignore[misc]


class Numbers(NamedTuple):
    take1: float  # the gradient's share of the first moment
    take2: float
    rate: float
    unbias2: float
    eps: float
    decay: float
    floor: float  # of the second moment. What is far below eps has no effect, and would only coarsen its group's grid.

    @staticmethod
    def of(count: int, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float) -> "Numbers":
        bias1, bias2 = 1 - beta1**count, 1 - beta2**count
        floor = max((eps / 1024) ** 2 * bias2, 2.0**-120)
        return Numbers(1 - beta1, 1 - beta2, lr / bias1, bias2**-0.5, eps, lr * weight_decay, floor)


def step(parts: Sequence[tuple[Tensor, Tensor, State]], count: int, numbers: Numbers) -> None:
    """Update weights of one device by their gradients. A group in which a result is not finite stays as it was.

    The noise depends on the step's count and the element's place alone, so replicas stay equal, and a run resumes.
    """
    seed = zlib.crc32(count.to_bytes(8, "little")) >> 1
    dense = [(weight.contiguous(), gradient.contiguous(), *state) for weight, gradient, state in parts]
    if on_triton(dense[0][0]) and all(part[1].dtype in (torch.bfloat16, torch.float32) for part in dense):
        kernels("adamw").step(dense, seed, numbers)
    else:
        for weight, gradient, *state in dense:
            for span, chunk in _chunks(State(*state)):
                _step(weight.view(-1)[span], gradient.view(-1)[span], chunk, span.start, seed, numbers)
    for (weight, *_), (updated, *_) in zip(parts, dense, strict=True):
        if updated is not weight:
            weight.copy_(updated)


def unpack(state: State) -> tuple[Tensor, Tensor, Tensor]:
    """The correction, the ratio and the square of each element, in bf16 on the host."""
    found = [torch.empty(state.correction.shape, dtype=torch.bfloat16, device="cpu") for _ in range(3)]
    for span, chunk in _chunks(state):
        for whole, values in zip(found, (chunk.correction, *_moments(chunk)), strict=True):
            whole.view(-1)[span] = values.flatten()[: len(chunk.correction)].bfloat16()
    return found[0], found[1], found[2]


def pack(correction: Tensor, ratio: Tensor, square: Tensor, weight: Tensor) -> State:
    """The reverse of `unpack`, on the weight's device. Elements that are now grouped otherwise are rounded again."""
    state = State.zeros(weight)
    state.correction.copy_(correction)
    ratio, square = ratio.flatten(), square.flatten()
    for span, chunk in _chunks(state):
        ratios, squares = (_groups(it[span].to(weight.device, torch.float32)) for it in (ratio, square))
        noise = torch.tensor([_HALFWAY], device=weight.device)
        square_codes, _, square_grid = _square_codes(_bits(squares), noise)
        ratio_codes, exponent = _ratio_codes(ratios, noise)
        for stored, values in zip(chunk[1:], (ratio_codes, square_codes, square_grid | exponent), strict=True):
            stored.copy_(values.flatten()[: len(stored)])
    return state


def _chunks(state: State) -> Iterator[tuple[slice, State]]:
    for start in range(0, state.correction.numel(), _CHUNK):
        span, grid = slice(start, start + _CHUNK), state.grid[start // GROUP : (start + _CHUNK) // GROUP]
        yield (
            span,
            State(state.correction.view(-1)[span], state.ratio.view(-1)[span], state.square.view(-1)[span], grid),
        )


def _groups(flat: Tensor) -> Tensor:
    """A row for each group. The last element fills its row, and so changes neither the least nor the most."""
    missing = -len(flat) % GROUP
    return (torch.cat([flat, flat[-1:].expand(missing)]) if missing else flat).view(-1, GROUP)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _moments(state: State) -> tuple[Tensor, Tensor]:
    grid = state.grid[:, None]
    square = (grid >> 11 << 17) + (_groups(state.square).int() << (17 + (grid >> 8 & 7)))
    return _groups(state.ratio) * _float((grid & 255) << 23), _float(square)


def _square_codes(bits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the values that they stand for, and their part of the grid."""
    least, most = bits.clamp(max=_TOO_LARGE).aminmax(dim=1, keepdim=True)
    widths = torch.arange(17, 23, dtype=torch.int32, device=bits.device)
    shift = 17 + (((most + (1 << widths) - 1) >> widths) - (least >> widths) > 255).sum(1, True, dtype=torch.int32)
    cell = (bits + (noise >> (32 - shift)).int()) >> shift
    return cell - (least >> shift), _float(cell << shift), least >> shift << shift >> 17 << 11 | (shift - 17) << 8


def _ratio_codes(ratio: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and the exponent of the least power of two with which they stay within 127."""
    exponent = (((_bits(ratio.abs().amax(1, True)) + 0x1FFFF) >> 23) - 6).clamp(min=1)
    return ((ratio * _float((254 - exponent) << 23) * 256).round().int() + (noise >> 8 & 255)) >> 8, exponent


def _step(weight: Tensor, gradient: Tensor, state: State, start: int, seed: int, numbers: Numbers) -> None:
    stored, gradient = _groups(weight).float(), _groups(gradient).float()
    size = ((_bits(stored) & _MAGNITUDE) + (_groups(state.correction).int() << 8)).clamp(min=0)
    exact = _float(size).copysign(stored)
    ratio, square = _moments(state)
    mean = ratio * square.sqrt()

    mean += (gradient - mean) * numbers.take1
    square = (square + (gradient * gradient - square) * numbers.take2).clamp(min=numbers.floor)
    exact -= exact * numbers.decay + numbers.rate * mean / (square.sqrt() * numbers.unbias2 + numbers.eps)
    size, square_bits = _bits(exact) & _MAGNITUDE, _bits(square) & _MAGNITUDE
    sound = torch.maximum(size, square_bits).amax(1, True) < _TOO_LARGE

    groups, places = (torch.arange(count, device=weight.device) for count in stored.shape)
    noise = (row_keys(start // GROUP + groups, seed)[:, None] + places * _STRIDE) & 0xFFFFFFFF
    square_codes, square, square_grid = _square_codes(square_bits, noise)
    ratio_codes, exponent = _ratio_codes(mean * square.rsqrt(), noise)
    size = (size + (noise & 255).int()) >> 8
    rounded = (size + 128) >> 8
    results = _float(rounded << 16).copysign(exact), size - (rounded << 8), ratio_codes, square_codes
    for old, new in zip((weight, *state), (*results, square_grid | exponent), strict=True):
        kept = sound.expand_as(new).flatten()[: len(old)]
        old.copy_(torch.where(kept, new.flatten()[: len(old)].to(old.dtype), old))
