"""Two more losses for the chunk loop: the KL to given probabilities, and the cosine distance to a teacher's logits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.ops._chunks import Chunk, RowLoss, by_formula
from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._distillation_rows import DistillationRows, Settings
from liger_dist.ops._head import Head
from liger_dist.ops._lent import Lent
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._tokens import Tokens


class KlRows(RowLoss):
    """`sum(q * (log(max(q, eps)) - log_softmax(logits / temperature)))`. `targets` holds q for every token."""

    def __init__(self, targets: Tensor, tokens: Tokens, temperature: float, eps: float) -> None:
        rows = targets.detach().reshape(-1, targets.shape[-1])
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        self.targets: Callable[[], Tensor] = lambda: rows
        self.tokens = tokens
        self.scale, self.eps = tempered(1.0, None, temperature)[0], float(eps)

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        logits, index = chunk.head.logits(chunk.hidden, chunk.scratch()), self.tokens.index
        targets, index = (self.targets()[chunk.span], None) if index is None else (self.targets(), index[chunk.span])
        if on_triton(logits) and on_triton(targets):
            result = kernels("rare.row_losses").kl(logits, targets, index, chunk.seeds, self.scale, self.eps)
            return result[:1], result[1]

        def formula(block: Tensor, rows: slice) -> Tensor:
            return self._formula(block, targets[rows if index is None else index[rows]])

        return by_formula(formula, logits, chunk.seeds, logits)

    def formula(self, logits: Tensor) -> Tensor:
        return self._formula(logits, self.tokens.rows(self.targets()))

    def let_go(self) -> None:
        self.targets = Lent("the target", self.targets())

    def _formula(self, logits: Tensor, targets: Tensor) -> Tensor:
        q = targets.to(logits.dtype)
        gap = q.clamp(min=self.eps).log() - (logits * self.scale).log_softmax(1)
        return (q * gap.where(q != 0, 0)).sum(1)[None]


class CosineRows(DistillationRows):
    """`soft * distance + hard * cross_entropy`, and then those two terms. The distance is `beta * (1 - cos)`."""

    def __init__(self, teacher: Head, tokens: Tokens, beta: float, soft: float, hard: float) -> None:
        super().__init__(teacher, None, tokens, Settings(), apart=True)
        self.beta, self.soft, self.hard = float(beta), float(soft), float(hard)

    def of_logits(self, logits: Tensor, span: slice, seeds: Tensor | None) -> tuple[Tensor, Tensor]:
        teacher, target = self._teacher_logits(span), self.tokens.target[span]
        if on_triton(logits) and on_triton(teacher):
            result = kernels("rare.row_losses").cosine(logits, teacher, target, seeds, self.beta * self.soft, self.hard)
            result[1] *= self.beta
            return result[:3], result[3]
        return by_formula(lambda block, rows: self._formula(block, teacher[rows], target[rows]), logits, seeds, logits)

    def _formula(self, logits: Tensor, teacher: Tensor, target: Tensor) -> Tensor:
        cosine = (F.normalize(logits) * F.normalize(teacher.to(logits.dtype))[:, : logits.shape[1]]).sum(1)
        soft = self.beta * (1 - cosine)
        hard = F.cross_entropy(logits, target, reduction="none")
        return torch.stack((self.soft * soft + self.hard * hard, soft, hard))
