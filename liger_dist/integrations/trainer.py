"""transformers' Trainer: say when the logits will be read, fuse label smoothing, and fuse references and teachers."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._imports import when_imported
from liger_dist._internals.trainers import without_piling_hooks
from liger_dist._shadow import shadowed
from liger_dist._types import Kwargs
from liger_dist.engines.deepspeed_json import entry_of
from liger_dist.fuse.apply import apply, compact_fusion, fusion_of
from liger_dist.head.call import exact
from liger_dist.head.causal_loss import targets
from liger_dist.head.fused import FusedLoss, Request, requested
from liger_dist.head.lazy_logits import SkippedLogits
from liger_dist.integrations import compact
from liger_dist.integrations.trl import has_trl_head
from liger_dist.integrations.walks import remembered_count, with_quick_adapter_switch, without_needless_train
from liger_dist.patches.patch import Patch, patches_in

ENTRY_APPLIED = "_liger_dist_entry_applied"  # a mark on the model, which the next engine takes off


@functools.cache
def install() -> None:
    """A Trainer whose model we have not fused runs as it did."""
    when_imported("transformers.trainer", _hook)


def _hook(module: ModuleType) -> None:
    for replacement in (prediction_step, compute_loss, floating_point_ops):
        name = replacement.__name__
        setattr(module.Trainer, name, _where_fused(getattr(module.Trainer, name), replacement))
    module.Trainer.train = _entry_first(module.Trainer.train)
    # This comes between the engine's wrapping and a checkpoint's loading. A subclass may replace it, so steps look too.
    module.Trainer.create_scheduler = _compact_first(module.Trainer.create_scheduler)
    module.Trainer.training_step = _where_fused(module.Trainer.training_step, training_step, first=_make_compact)


def _make_compact(trainer: Any) -> None:
    if fusion := compact_fusion(trainer.model):
        compact.for_trainer(trainer, fusion)


def _compact_first(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        _make_compact(trainer)
        return original(trainer, *args, **kwargs)

    return method


def _entry_first(original: Callable[..., Any]) -> Callable[..., Any]:
    """`use_liger_kernel` fuses before there is an engine, and its options go on top of the entry's."""

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.use_liger_kernel and trainer.is_deepspeed_enabled:
            entry = entry_of(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)
            if entry is not None:
                apply(trainer.model, entry)
                vars(trainer.model)[ENTRY_APPLIED] = True
        with compact.without_upcast(trainer):
            return original(trainer, *args, **kwargs)

    return train


def _where_fused(
    original: Callable[..., Any], replacement: Callable[..., Any], first: Callable[[Any], None] | None = None
) -> Callable[..., Any]:
    """`replacement` runs for a model whose loss is fused, and `first` before it for one with any patch at all."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, trainer, *args, **kwargs)
        given = signature.bind(trainer, *args, **kwargs).arguments
        model = given.get("model", trainer.model)
        if not isinstance(model, nn.Module) or next(patches_in(model, Patch), None) is None:
            return run()
        if first:
            first(trainer)
        patch = next(patches_in(model, FusedLoss), None)
        return run() if patch is None else replacement(trainer, patch, given, run)

    return method


def training_step(trainer: Any, patch: FusedLoss, given: Kwargs, run: Callable[[], Any]) -> Any:
    reads, teachers = _trains_on_logits(trainer, patch), _fused_teachers(trainer, patch)
    with (
        requested(Request(patch, reads_logits=reads, teachers=teachers)),
        without_needless_train(given["model"]),
        with_quick_adapter_switch(trainer.model),
        without_piling_hooks(patch.module),
    ):
        loss = run()
    if not patch.reached:
        patch.set_aside(patch.unreached)
    return loss


def prediction_step(trainer: Any, patch: FusedLoss, given: Kwargs, run: Callable[[], Any]) -> Any:
    skip = bool(given["prediction_loss_only"]) and not _reads_logits(trainer)
    _fused_teachers(trainer, patch)
    # With Liger's flag on, Trainer would ask for no logits even where it goes on to compute the loss from them.
    with requested(Request(patch, skip)), shadowed(trainer.args, "use_liger_kernel", False):
        return run()


def floating_point_ops(trainer: Any, patch: FusedLoss, given: Kwargs, run: Callable[[], Any]) -> Any:
    if not hasattr(model := trainer.model, "num_parameters"):
        return run()
    with shadowed(model, "num_parameters", functools.partial(remembered_count, model, model.num_parameters)):
        return run()


def compute_loss(trainer: Any, patch: FusedLoss, given: Kwargs, run: Callable[[], Any]) -> Any:
    """Trainer smooths labels by withholding them from the model, and taking a loss of its own from the logits."""
    smoother, labels = trainer.label_smoother, given["inputs"].get("labels")
    if not isinstance(labels, Tensor) or not _smooths_next_tokens(trainer, patch):
        return run()
    if not patch.skips_logits() or _trains_on_logits(trainer, patch) or not _can_fuse_smoothing(trainer, patch, given):
        with shadowed(trainer, "label_smoother", functools.partial(smoother, shift_labels=True)):
            return run()
    takes_count = "num_items_in_batch" in inspect.signature(smoother).parameters  # in transformers 5.6 it does not
    count, computed = given.get("num_items_in_batch") if takes_count else None, []
    shifted = targets(labels, None, smoother.ignore_index)

    def loss_of(logits: Any) -> Tensor:
        loss = F.cross_entropy(
            logits.float().reshape(-1, logits.shape[-1]),
            shifted.flatten().to(logits.device),
            ignore_index=smoother.ignore_index,
            reduction="mean" if count is None else "sum",
            label_smoothing=smoother.epsilon,
        )
        computed.append(loss if count is None else loss / count)
        return computed[0]

    def take_loss(outputs: Any, *_: Any, **__: Any) -> Tensor:
        loss, outputs["logits"] = outputs["logits"], SkippedLogits()
        return exact(loss, computed[0]).clone()  # Trainer multiplies it in place

    needed = shifted != smoother.ignore_index
    with requested(Request(patch, consumer=loss_of, needed=needed)), shadowed(trainer, "label_smoother", take_loss):
        return run()


def _smooths_next_tokens(trainer: Any, patch: FusedLoss) -> bool:
    """Whether the smoother must shift the labels.

    Trainer decides by the name of the model's class, which FSDP2 and subclasses change. Each token would then be
    trained to predict itself.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as WITH_IMAGES
    from transformers.trainer_pt_utils import LabelSmoother

    if type(trainer.label_smoother) is not LabelSmoother or trainer.compute_loss_func is not None:
        return False
    names, config = {base.__name__ for base in type(patch.module).__mro__}, getattr(patch.module, "config", None)
    decodes = not getattr(config, "is_encoder_decoder", False) and not names.isdisjoint(WITH_IMAGES.values())
    return decodes or not names.isdisjoint(CAUSAL.values())


def _can_fuse_smoothing(trainer: Any, patch: FusedLoss, given: Kwargs) -> bool:
    model: Any = trainer.accelerator.unwrap_model(given["model"])
    model = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    split = getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_enabled", False)
    plain = bool(model.config.return_dict) and model is patch.module and "return_dict" not in given["inputs"]
    return plain and not split and patch.reason_to_skip() is None


def _fused_teachers(trainer: Any, patch: FusedLoss) -> list[FusedLoss]:
    """Fuse the reference and the teachers as the model is, unless they have options of their own."""
    several, config = vars(trainer).get("teacher_models"), patch.fusion.config
    found = [
        *map(vars(trainer).get, ("ref_model", "teacher_model")),
        *(several.values() if type(several) is dict else ()),
    ]
    teachers = [it for it in found if isinstance(it, nn.Module) and config.enabled]
    for teacher in teachers:
        if fusion_of(teacher) is None:
            model = trainer.accelerator.unwrap_model(teacher)
            apply(model, config, activations="keep", memory_budget=None, compact_optimizer=False, strict=False)
    heads = (next(patches_in(teacher, FusedLoss), None) for teacher in teachers)
    return [it for it in heads if it is not None and it is not patch]


def _trains_on_logits(trainer: Any, patch: FusedLoss) -> bool:
    """A trainer that has put TRL's head on the model gets log-probabilities from that, whatever its code names."""
    return not has_trl_head(patch.module) and _reads_logits(trainer)


def _reads_logits(trainer: Any) -> bool:
    """Whether a subclass's `compute_loss` names them. FSDP would free the head's weight before one that does not."""
    for owner in type(trainer).__mro__:
        if owner.__module__ == "transformers.trainer":
            break
        code = getattr(inspect.unwrap(vars(owner).get("compute_loss", object)), "__code__", None)
        if code is not None and _names_logits(code):
            return True
    return False


def _names_logits(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "logits" in (*code.co_names, *code.co_varnames, *code.co_consts) or any(map(_names_logits, inner))
