"""`liger_kernel.transformers.trainer`. Importing it imports TRL."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from liger_dist._shadow import shadowed
from liger_dist.head.logprobs import token_values
from liger_dist.head.through import next_tokens
from liger_dist.losses._inputs import sequence_means, token_mean
from liger_dist.ops._cross_entropy_rows import LOSS, MEAN, RowOptions

try:
    from trl.experimental.orpo import ORPOTrainer
except ImportError as error:
    raise ImportError("LigerORPOTrainer is TRL's ORPOTrainer with a fused head; run `pip install trl`") from error

__all__ = ["LigerORPOTrainer"]


class LigerORPOTrainer(ORPOTrainer):
    """TRL's trainer, with no logits. The loss runs inside the model's own call, where an engine gathers the head."""

    def concatenated_forward(self, model: nn.Module, batch: dict[str, Any]) -> Any:
        """What TRL's returns, with the means of the logits at the real tokens in place of the logits."""
        if self.is_encoder_decoder:
            warnings.warn("LigerORPOTrainer builds the logits of an encoder-decoder model", stacklevel=2)
            return super().concatenated_forward(model, batch)
        joined = self.concatenated_inputs(batch, padding_value=self.padding_value, device=self.accelerator.device)
        ids, attended, labels = (joined[f"concatenated_{it}"] for it in ("input_ids", "attention_mask", "labels"))
        inputs = {"input_ids": ids, "attention_mask": attended, "use_cache": False}
        if self.aux_loss_enabled:
            inputs["output_router_logits"] = True
        # The likelihood of the chosen sequences takes in their prompts.
        target = next_tokens(ids, torch.where(labels != -100, labels, ids.masked_fill(attended != 1, -100)))
        values, output = token_values(model, inputs, target, 1.0, RowOptions(moments=True))
        real, answers, pairs = target != -100, next_tokens(ids, labels) != -100, len(batch["chosen_labels"])
        scores = sequence_means(-values[LOSS].where(answers, 0), answers).split(pairs)
        means = map(token_mean, values[MEAN].detach().split(pairs), real.split(pairs))
        more = (output["aux_loss"],) if self.aux_loss_enabled else ()
        return *scores, *means, token_mean(values[LOSS][:pairs], real[:pairs]), *more


class _FSDPForwardRedirection:
    """Calls `method` in place of the forward of the module inside an FSDP1 wrapper, which has then gathered it."""

    def __call__(self, wrapper_module: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inner, forward = wrapper_module.module, wrapper_module.module.forward

        def redirected(*args: Any, **kwargs: Any) -> Any:
            with shadowed(inner, "forward", forward):  # which `method` may call
                return method(*args, **kwargs)

        with shadowed(inner, "forward", redirected):
            return wrapper_module(*args, **kwargs)


orpo_trainer = sys.modules[f"{__name__}.orpo_trainer"] = sys.modules[__name__]  # Liger's path to the class
