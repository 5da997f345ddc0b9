"""The distillation loss for each row of the student's logits, and the teacher's logits that it needs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.ops._chunks import Chunk, RowLoss, by_formula, transformed
from liger_dist.ops._cross_entropy_rows import check_transform
from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._divergence import check_share, log_mixture
from liger_dist.ops._head import ALIGNMENT, Head
from liger_dist.ops._lent import Lent
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._tokens import Tokens

_NEVER = -1e30  # stands for a logit of -inf, as in the kernel


@dataclass(frozen=True)
class Settings:
    beta: float = 0.5
    temperature: float = 1.0
    hard_weight: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    teacher_scale: float = 1.0
    teacher_softcap: float | None = None

    def __post_init__(self) -> None:
        check_share("beta", self.beta)
        check_share("hard_weight", self.hard_weight)
        tempered(self.scale, self.softcap, self.temperature)
        check_transform(self.teacher_scale, self.teacher_softcap)


class DistillationRows(RowLoss):
    """teacher: its head, or its logits, (..., vocabulary). It is cut to `vocabulary` ids unless that is None.

    With `apart`, the loss is followed by the divergence and the cross-entropy, without their weights.
    """

    def __init__(
        self, teacher: Head | Tensor, vocabulary: int | None, tokens: Tokens, settings: Settings, apart: bool = False
    ) -> None:
        self.tokens, self.settings, self.values = tokens, settings, 3 if apart else 1
        self.teacher: Head | Tensor
        self._vocabulary = vocabulary
        self._given: Callable[[], Head | Tensor] = lambda: teacher
        if isinstance(teacher, Head):
            bias = None if teacher.bias is None else teacher.bias.detach()[:vocabulary]
            weight = teacher.weight.detach()[:vocabulary]
            self.teacher = replace(teacher, hidden=teacher.hidden.detach(), weight=weight, bias=bias).ready()
            self.bytes_a_row = self.teacher.bytes_a_row()
        else:
            self.teacher = teacher.detach().reshape(-1, teacher.shape[-1])[:, :vocabulary]
            self.bytes_a_row = 2 * self.teacher.shape[1] * teacher.dtype.itemsize  # picked, and then aligned

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        return self.of_logits(chunk.head.logits(chunk.hidden, chunk.scratch()), chunk.span, chunk.seeds)

    def of_logits(self, logits: Tensor, span: slice, seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        """With `seeds`, the gradient replaces `logits`, whose rows are `aligned`."""
        teacher, target = self._teacher_logits(span), self.tokens.target[span]
        if on_triton(logits) and on_triton(teacher):
            options = asdict(self.settings) | {"apart": self.values > 1}
            result = kernels("distillation").rows(logits, teacher, target, seeds, **options)
            return result[: self.values], result[3]
        return by_formula(lambda block, rows: self._formula(block, teacher[rows], target[rows]), logits, seeds, logits)

    def formula(self, logits: Tensor) -> Tensor:
        given = self._given()
        source = given.hidden if isinstance(given, Head) else given
        rows = self.tokens.rows(source.detach().reshape(-1, source.shape[-1]))
        teacher = given.formula(rows).detach() if isinstance(given, Head) else rows
        return self._formula(logits, teacher[:, : self._vocabulary], self.tokens.target)

    def let_go(self) -> None:
        """The teacher's weight may be a gathered copy, and its logits are larger still."""
        given = self._given()
        del self.teacher
        if not isinstance(given, Head):
            self._given = Lent("the teacher's logits", given, weakly=True)
            return
        hidden, weight = (
            Lent("the teacher's input", given.hidden),
            Lent("the teacher's head", given.weight, weakly=True),
        )
        bias, dtype = None if given.bias is None else Lent("the teacher's bias", given.bias), given.dtype
        self._given = lambda: Head(hidden(), weight(), None if bias is None else bias(), dtype)

    def _teacher_logits(self, span: slice) -> Tensor:
        teacher = self.teacher
        if isinstance(teacher, Head):
            hidden = self.tokens.rows(teacher.hidden, span).to(teacher.dtype)
            return teacher.logits(hidden, teacher.scratch(len(hidden)))
        picked = self.tokens.rows(teacher, span)
        return aligned(picked, len(picked)).copy_(picked)

    def _formula(self, logits: Tensor, teacher: Tensor, target: Tensor) -> Tensor:
        settings, beta = self.settings, self.settings.beta
        own = transformed(logits, settings.scale, settings.softcap)
        teacher = transformed(teacher.to(own.dtype), settings.teacher_scale, settings.teacher_softcap)
        compared = F.pad(own, (0, teacher.shape[1] - own.shape[1]))  # or cut short
        log_p, log_q = (_log_softmax(side.clamp(min=_NEVER) / settings.temperature) for side in (compared, teacher))
        loss = divergence(log_p, log_q, beta)
        if not (weight := settings.hard_weight) and self.values == 1:
            return loss[None]
        hard = F.cross_entropy(own, target, reduction="none")
        return torch.stack(((1 - weight) * loss + weight * hard if weight else loss, loss, hard)[: self.values])


def divergence(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    """For each row of the student's and the teacher's log-probabilities."""
    if beta in (0, 1):
        return _kl(log_p, log_q) if beta else _kl(log_q, log_p)
    log_m = log_mixture(log_p, log_q, beta)
    return beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)


def aligned(like: Tensor, rows: int) -> Tensor:
    """Room for `rows` rows as wide as those of `like`, each padded as the kernel expects."""
    width = like.shape[1]
    return like.new_empty(rows, -(-width // ALIGNMENT) * ALIGNMENT)[:, :width]


def _log_softmax(logits: Tensor) -> Tensor:
    """PyTorch's own sums in sequence on a CPU, and a difference of two such results shows that error."""
    shifted = logits - logits.detach().amax(1, keepdim=True)
    return shifted - shifted.exp().sum(1, keepdim=True).log()


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    return torch.linalg.vecdot(log_a.exp(), log_a - log_b)
