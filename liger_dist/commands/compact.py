"""Which jobs can have the compact optimizer. `train` and `plan` both ask here."""

import torch

from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.integrations.compact import settings_in
from liger_dist.report import Declined, explain


def against_compact(dtype: torch.dtype, fused: bool, adapted: bool, zero: DeepSpeedJson | None) -> str | None:
    """Why the job cannot have it, with the remedy, or None. `zero` is the job's DeepSpeed config."""
    try:
        if dtype != torch.bfloat16 or not fused:
            raise Declined("it needs --precision bf16 and a fused model", "change those, or leave it out")
        if adapted:
            raise Declined("it is for training all weights, and adapters have little state", "leave it out")
        if zero is not None:
            settings_in(zero)
    except Declined as reason:
        return explain("the compact optimizer cannot be used", reason, reason.remedy)
    return None
