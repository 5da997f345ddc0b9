"""The chunked losses with Liger's own `chunk_size`. An argument that has no effect is a warning, and not an error."""

from dataclasses import dataclass

from liger_dist.compat import _losses, _preference
from liger_dist.ops._chunks import RowLoss
from liger_dist.ops._head import Head
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._rare.row_losses import CosineRows
from liger_dist.ops._tokens import Tokens


@dataclass(eq=False)
class LigerFusedLinearDPOLoss(_preference.LigerFusedLinearDPOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearORPOLoss(_preference.LigerFusedLinearORPOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearCPOLoss(_preference.LigerFusedLinearCPOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearSimPOLoss(_preference.LigerFusedLinearSimPOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearKTOLoss(_preference.LigerFusedLinearKTOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearGRPOLoss(_preference.LigerFusedLinearGRPOLoss):
    chunk_size: int | None = 1
    _lenient = True


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(_losses.LigerFusedLinearJSDLoss):
    chunk_size: int | None = 1024
    _lenient = True


class LigerFusedLinearCosineSimilarityLoss(LigerFusedLinearJSDLoss):
    """The soft loss is `beta * (1 - cos)` of the two sides' logits, which no temperature changes."""

    def _rows(self, student: Head, teacher: Head, tokens: Tokens) -> tuple[RowLoss, float]:
        tempered(1.0, None, self.temperature)
        if teacher.vocabulary < student.vocabulary:
            raise ValueError(
                f"the teacher has {teacher.vocabulary} ids and the student {student.vocabulary}; cut the student's "
                "weight to the teacher's rows"
            )
        return CosineRows(teacher, tokens, self.beta, self.weight_soft_loss, self.weight_hard_loss), 1.0
