"""The losses of `liger_kernel.chunked_loss`."""

from liger_dist.compat._losses import LigerFusedLinearJSDLoss
from liger_dist.compat._preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearGRPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)
from liger_dist.ops._chunks import RowLoss
from liger_dist.ops._head import Head
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._rare.row_losses import CosineRows
from liger_dist.ops._tokens import Tokens

__all__ = [  # pickles may name any of them by this module
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
]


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
