"""Cross-entropy for each row of logits, on whichever path suits: the Hopper GEMM, the row kernel or PyTorch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from liger_dist.ops._chunks import Chunk, RowLoss, by_formula, transformed
from liger_dist.ops._dispatch import kernels, on_triton

# The values of a token.
LOSS, ENTROPY, Z_LOSS, CORRECT, MEAN, SQUARES = range(6)


@dataclass(frozen=True)
class RowOptions:
    class_weight: Tensor | None = None
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    by_probability: bool = False
    accuracy: bool = False
    entropy: bool = False
    moments: bool = False  # the mean of the logits, and the log of the sum of the squared probabilities
    predict: bool = False  # CORRECT is then the predicted class

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must lie between 0 and 1, not {self.label_smoothing}")
        if not 0 <= self.z_loss < math.inf:
            raise ValueError(f"z_loss must be 0 or a positive number, not {self.z_loss}")
        check_transform(self.scale, self.softcap)

    def keywords(self) -> dict[str, object]:
        """For the row kernel."""
        return {name: _float(value) for name, value in vars(self).items()}

    @property
    def plain(self) -> bool:
        """Whether the loss is the target's negative log-probability and nothing more."""
        extras = self.label_smoothing, self.z_loss, self.by_probability, self.accuracy, self.entropy, self.moments
        return self.class_weight is None and not any(extras) and not self.predict


def check_transform(scale: float, softcap: float | None) -> None:
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise TypeError(
            "scale and softcap are numbers and get no gradient; multiply the hidden states by a learnt scale"
        )
    if not math.isfinite(scale):
        raise ValueError(f"scale must be a finite number, not {scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number, or None for no cap, not {softcap}")


class CrossEntropyRows(RowLoss):
    def __init__(self, target: Tensor, options: RowOptions) -> None:
        self.target, self.options = target, options
        self.values = 1 if options.plain else 6 if options.moments else 4
        self.differentiable = 2 if options.entropy else 1

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        head, options = chunk.head, self.options
        if options.plain and not chunk.hurried and on_triton(head.weight) and kernels("hopper").fits(head.weight):
            source = None if head.weight.shape[1] % 8 else chunk.left_to_gather()
            if source is not None or kernels("hopper").fits(chunk.hidden):
                grads = None if chunk.seeds is None else chunk.scratch()
                operands = chunk.hidden, head.weight, head.bias, self.target[chunk.span], chunk.seeds, grads
                scale, softcap = float(options.scale), _float(options.softcap)
                result = kernels("exp_gemm").rows(*operands, scale=scale, softcap=softcap, source=source)
                return result[:1], result[1]
        logits = head.logits(chunk.hidden, chunk.scratch())
        return self.of_logits(logits, chunk.span, chunk.seeds, logits)

    def of_logits(
        self, logits: Tensor, span: slice, seeds: Tensor | None, grads: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        target = self.target[span]
        if not on_triton(logits):
            return by_formula(lambda block, rows: self._formula(block, target[rows]), logits, seeds, grads)
        result = kernels("cross_entropy").rows(logits, target, seeds, grads, **self.options.keywords())
        return result[: self.values], result[6]

    def narrowed(self, rows: Tensor) -> "CrossEntropyRows":
        return CrossEntropyRows(self.target[rows], self.options)

    def formula(self, logits: Tensor) -> Tensor:
        return self._formula(logits, self.target)

    def _formula(self, logits: Tensor, target: Tensor) -> Tensor:
        options = self.options
        logits = transformed(logits, options.scale, options.softcap)
        logprobs = logits.log_softmax(1)
        picked = logprobs.gather(1, target[:, None])[:, 0]
        if options.plain:
            return -picked[None]
        loss = torch.nn.functional.cross_entropy(
            logits, target, options.class_weight, reduction="none", label_smoothing=options.label_smoothing
        )
        factor = picked.detach().exp() if options.by_probability else 1
        penalty = options.z_loss * logits.logsumexp(1).square()
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(1) if options.entropy else torch.zeros_like(loss)
        moments = (logits.mean(1), (2 * logprobs).logsumexp(1)) if options.moments else ()
        best = logits.argmax(1) if options.predict else logits.argmax(1) == target
        return torch.stack((factor * (loss + penalty), entropy, factor * penalty, best, *moments))


def _float(value: object) -> object:
    """Triton would compile an integer argument apart, and the integer 1 as a constant."""
    return float(value) if type(value) is int else value
