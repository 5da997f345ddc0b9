"""`linear_logprobs`."""

import math
from typing import Any

from torch import Tensor

from liger_dist._internals.tracing import outside_compiler
from liger_dist.ops._chunks import Loop
from liger_dist.ops._cross_entropy_rows import ENTROPY, LOSS, CrossEntropyRows, RowOptions, check_transform
from liger_dist.ops._dispatch import plain_numbers
from liger_dist.ops._head import Head
from liger_dist.ops._tokens import Labels


@outside_compiler
@plain_numbers
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    loss_scratch_mib: float = 1024,
) -> Any:
    """`log_softmax(logits / temperature)` at each target, where `logits = softcap * tanh(scale * linear / softcap)`.

    hidden: (..., width); weight: (vocabulary, width). The result is fp32, has the target's shape, and is 0 where the
    target is ignored. With `entropy` it is the pair `(logprobs, entropy)`; both are differentiable. Forward costs one
    GEMM, and backward computes the logits again.
    """
    head = Head.checked(hidden, weight, bias, target.shape)
    tokens = Labels(target, ignore_index).tokens(head.vocabulary, hidden.device)
    scale, softcap = tempered(scale, softcap, temperature)
    rows = CrossEntropyRows(tokens.target, RowOptions(scale=scale, softcap=softcap, entropy=entropy))
    values = Loop(tokens, rows, loss_scratch_mib).per_token(head)
    logprobs = tokens.spread(-values[LOSS])
    return (logprobs, tokens.spread(values[ENTROPY])) if entropy else logprobs


def tempered(scale: float, softcap: float | None, temperature: float) -> tuple[float, float | None]:
    """The scale and softcap that equal these two followed by a division by `temperature`."""
    check_transform(scale, softcap)
    if isinstance(temperature, Tensor) or not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive number, not {temperature!r}")
    return scale / temperature, None if softcap is None else softcap / temperature
