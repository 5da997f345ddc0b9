"""TRL's trainers: our head and our padding-free layers in place of the fused head that they put on a model.

Theirs calls the backbone directly, so no call of ours would know which positions count, and it computes the logits
twice.
"""

import functools
import inspect
import math
import sys
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._imports import rebind, when_imported
from liger_dist._internals.trl import DISTILLATION, HOME, divergence_parts, settings_of
from liger_dist._types import Kwargs, ModelConfig
from liger_dist.head.call import thread
from liger_dist.head.causal_loss import Divisor, targets
from liger_dist.head.fused import FusedLoss
from liger_dist.head.lazy import Logits
from liger_dist.head.logprobs import token_values
from liger_dist.ops._chunks import Foresight
from liger_dist.ops._cross_entropy_rows import CORRECT, ENTROPY, LOSS, MEAN, SQUARES, RowOptions
from liger_dist.patches.patch import Patch, patch_of, patches_in
from liger_dist.report import note
from liger_dist.tokens.uncomputed import known

_ROWS = {"entropy": ENTROPY, "is_top1": CORRECT, "mean_logits": MEAN, "log_sum_sq_probs": SQUARES}
_SFT = {"log_probs", "entropy", "is_top1"}  # the one trainer whose loss weighs all tokens alike


def attach(model: nn.Module) -> None:
    """For a trainer that has been built round `model` already, and for any that will be."""
    _watch()
    for module in model.modules() if HOME in sys.modules else ():
        _cover(module)


def has_trl_head(model: nn.Module) -> bool:
    return "_liger_dist_trl" in vars(model) or settings_of(vars(model).get("forward")) is not None


@functools.cache
def _watch() -> None:
    when_imported(HOME, _hook)
    when_imported(DISTILLATION, _hook_distillation)


def _hook(utils: ModuleType) -> None:
    if (original := getattr(utils, "add_fused_lm_head", None)) is None:
        return

    @functools.wraps(original)
    def add_and_cover(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        _cover(model)

    rebind("trl", original, add_and_cover)


def _hook_distillation(module: ModuleType) -> None:
    """Its trainer takes hidden states from the backbones to a loss of its own. It gets lazy logits in their place."""
    if (parts := divergence_parts(module)) is None:
        return
    trainer_class, states_of, loss_of = parts

    def states(trainer: Any, model: nn.Module, ids: Tensor, mask: Tensor, count: int, images: Kwargs) -> Tensor:
        heads = [next(patches_in(it, FusedLoss), None) for it in (trainer.model, *trainer.teacher_models.values())]
        whole = getattr(trainer.model.config.get_text_config(), "unpadded_vocab_size", None) is None
        if not whole or not all(head is not None and head.can_be_lazy() for head in heads):
            return states_of(trainer, model, ids, mask, count, images)
        # The trainer has called the model, with all its hooks, and runs this in place of the forward.
        model = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
        with trainer.accelerator.autocast():
            output = model.forward(input_ids=ids, attention_mask=mask, use_cache=False, skip_logits=True, **images)
        return output.logits[:, -count - 1 : -1] * 1  # no view, which the hooks of the teacher's engine would build

    @functools.wraps(loss_of)
    def loss(student: Tensor, teacher: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(student, Logits):
            return loss_of(student, teacher, *args, **kwargs)
        given = inspect.signature(loss_of).bind(student, teacher, *args, **kwargs).arguments
        counted, count = given["completion_mask"] != 0, given["num_items_in_batch"]
        ours, theirs = ((it[counted].float() / given["temperature"]).log_softmax(-1) for it in (student, teacher))
        with torch.no_grad():
            entropy = -(ours.exp() * ours).sum()
        return _divergence(ours, theirs, given["beta"]).sum() / count, entropy, counted.sum()

    rebind("trl", loss_of, loss)
    setattr(trainer_class, states_of.__name__, functools.wraps(states_of)(states))


def _divergence(ours: Tensor, theirs: Tensor, beta: float) -> Tensor:
    """The terms of `ops.jsd`, in only those operations that lazy logits follow."""
    if beta in (0, 1):
        return ours.exp() * (ours - theirs) if beta else theirs.exp() * (theirs - ours)
    mixed = torch.logaddexp(ours + math.log1p(-beta), theirs + math.log(beta))
    return beta * theirs.exp() * (theirs - mixed) + (1 - beta) * ours.exp() * (ours - mixed)


def _cover(model: nn.Module) -> None:
    """A plain method goes on top of theirs. It outlasts `remove`, and on a model that is not fused it calls theirs."""
    if (settings := settings_of(vars(model).get("forward"))) is None:
        return
    theirs, beneath = vars(model)["forward"].__func__, settings["original_forward"]

    @functools.wraps(theirs)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(self, FusedLoss) if kwargs.get("fused_lm_head") and not torch.compiler.is_compiling() else None
        if patch is None:
            return theirs(self, *args, **kwargs)
        if thread.call is not None and thread.call.patch is patch:
            thread.call.reason = "it is answered by another call"
        if reason := _obstacle(settings, kwargs):
            patch.fail("loss", "is left to TRL's own head", reason, "drop that")
            sentence = f"TRL's own head runs, and padding is not dropped: {reason}; drop that to use ours."
            note(patch.fusion.report, sentence)
            patch.reached = True
            return theirs(self, *args, **kwargs)
        names = list(inspect.signature(type(self).forward).parameters)[1:]
        return _run(patch, settings, **dict(zip(names, args, strict=False)), **kwargs)

    stock = getattr(beneath, "__func__", None) is type(model).forward or isinstance(beneath, Patch)
    vars(forward)["calls_stock"] = stock or getattr(beneath, "calls_stock", False)
    vars(model).update(forward=MethodType(forward, model), _liger_dist_trl=True)


def _obstacle(settings: Kwargs, kwargs: Kwargs) -> str | None:
    if settings["cast_lm_head_to_fp32"]:
        return "cast_lm_head_to_fp32 is set"
    unknown = [name for name in ("support_ids", "score_ids") if kwargs.get(name) is not None]
    unknown += [name for name in settings["outputs"] if name not in ("log_probs", *_ROWS)]
    return f"the trainer uses `{unknown[0]}`" if unknown else None


def _run(
    patch: Any,
    settings: Kwargs,
    *,
    labels: Any = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Divisor = None,
    router_aux_loss_coef: float | None = None,
    **inputs: Any,
) -> Any:
    """What TRL's head returns, computed by ours."""
    from trl.trainer.utils import FusedCausalLMOutput

    inputs = {key: it for key, it in inputs.items() if key not in ("fused_lm_head", "support_ids", "score_ids")}
    config, wanted = patch.module.config.get_text_config(), set(settings["outputs"])
    shifted = targets(labels, shift_labels)
    if getattr(config, "output_router_logits", False):
        inputs.setdefault("output_router_logits", True)
    moments = bool(wanted & {"mean_logits", "log_sum_sq_probs"})
    options = RowOptions(entropy="entropy" in wanted, accuracy="is_top1" in wanted, moments=moments)
    foresight: Foresight = "uniform" if wanted == _SFT else "rows"
    values, output = token_values(
        patch, inputs | {"use_cache": False}, shifted, settings["temperature"], options, foresight
    )
    mask, end = shifted.to(values.device) != -100, -1 if shift_labels is None else None
    fields = {name: values[row, :, :end] for name, row in _ROWS.items() if name in wanted}
    fields = {name: it if name == "entropy" else it.detach() for name, it in fields.items()}
    fields |= {"is_top1": fields["is_top1"].bool()} if "is_top1" in fields else {}
    log_probs, aux_loss = 0 - values[LOSS, :, :end], None
    loss = -log_probs.sum() / (mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
    if inputs.get("output_router_logits"):
        aux_loss = _balancing_loss(output.get("router_logits"), config, inputs.get("attention_mask"), loss)
        weight = getattr(config, "router_aux_loss_coef", 0.0) if router_aux_loss_coef is None else router_aux_loss_coef
        loss = loss + weight * aux_loss
    return FusedCausalLMOutput(loss=loss, log_probs=log_probs, label_mask=mask[:, :end], aux_loss=aux_loss, **fields)


def _balancing_loss(logits: Any, config: ModelConfig, mask: Tensor | None, like: Tensor) -> Any:
    """TRL takes Mixtral's for every model."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not logits:
        return like.new_zeros(())
    return load_balancing_loss_func(tuple(map(known, logits)), logits[0].shape[-1], config.num_experts_per_tok, mask)
