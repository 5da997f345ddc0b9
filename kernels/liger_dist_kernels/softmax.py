"""Device functions of the kernels that work on rows of logits."""

import triton
import triton.language as tl

from liger_dist_kernels.numerics import lowest, tanh


@triton.jit
def transform(raw: tl.tensor, scale: float, softcap: float, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Logits in fp32 after the scale and then the softcap, and the softcap's slope there."""
    y = raw.to(tl.float32) * scale
    if SOFTCAP:
        squashed = tanh(y * (1 / softcap))
        return softcap * squashed, 1 - squashed * squashed
    else:
        return y, 1.0


@triton.jit
def moved_moment(moment: tl.tensor, total: tl.tensor, decay: tl.tensor, fall: tl.tensor) -> tl.tensor:
    """The sum of `exp(y) * y` once each y has moved by `fall`. `total` is that of `exp(y)`; `decay` is `exp(fall)`.

    The decay comes first: after a block of masked logits the other two factors would overflow.
    """
    return decay * moment + decay * total * tl.maximum(fall, lowest())


@triton.jit
def row_unit(bound: tl.tensor) -> tl.tensor:
    """The power of two in which a gradient of at most `bound` is stored, so that it fills the range of fp16."""
    power = (bound.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.maximum(power * (1 / 8192), 7.888609052210118e-31)  # 2^-100


@triton.jit
def class_weights(class_weight: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if class_weight is None:
        return inside.to(tl.float32)
    else:
        return tl.load(class_weight + columns, inside, 0.0)
