"""`apply` and `remove`."""

import pkgutil
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from itertools import chain
from typing import Any

from torch import nn

from liger_dist import _internals
from liger_dist import layers as blocks
from liger_dist._internals.modules import readable
from liger_dist._internals.transformers import named_kernels
from liger_dist.config import PARTS, Config, entry_for
from liger_dist.fuse.layer import RECOMPUTING, LayerPatch, note_checkpointing
from liger_dist.fuse.model import ModelPatch, is_hf_model
from liger_dist.head.call import path_to_head
from liger_dist.head.fused import FusedLoss
from liger_dist.layers.linear.eight_bit_models import cover_eight_bits
from liger_dist.layers.mixers.patch import cover_mixers
from liger_dist.layers.mlp import unknown_form
from liger_dist.layers.plan import expected_blocks, summarise
from liger_dist.memory.pending import around_recomputes
from liger_dist.ops._dispatch import prepare_compiler
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import (
    Fusion,
    Patch,
    all_or_nothing,
    as_now,
    patches,
    patches_in,
    uninstall,
)
from liger_dist.patches.strict import refusal
from liger_dist.planner.fit import Fit
from liger_dist.probe.stacks import layers
from liger_dist.report import Report, announce, note, record_layer

for _kind in pkgutil.walk_packages(blocks.__path__, f"{blocks.__name__}."):  # each registers itself
    import_module(_kind.name)

before_apply: list[Callable[[nn.Module], None]] = []  # what the integrations do to each model


class _Applied(Patch):
    """Marks the module that `apply` was given."""

    slot, of_model = "_liger_dist_applied", True


def apply(model: nn.Module, config: Config | Mapping[str, Any] | bool | None = None, **options: Any) -> Report:
    """Fuse this instance in place, and report what was done. Calling it again reconfigures.

    `config` is the `"liger_dist"` entry of a DeepSpeed JSON, and `options` override its keys. Under `strict`, an
    option that is on and cannot be carried out is an error. After any error the model is as it was.
    """
    return apply_except(model, Config.parse(config, **options), ())


def apply_except(
    model: nn.Module, config: Config, left: Container[nn.Module], liger_flags: Mapping[str, object] | None = None
) -> Report:
    """The norms, MLPs and experts in `left` keep their own code."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply takes a torch.nn.Module, not {type(model).__name__}; load the model first")
    fusion = Fusion(config, named_kernels=frozenset(kind for part in model.modules() for kind in named_kernels(part)))
    fusion.is_applied, fusion.liger_flags = True, liger_flags
    with all_or_nothing(model), _removing(model):
        if config.enabled:
            for prepare in before_apply:
                prepare(model)
            prepare_compiler()
            _fuse(model, fusion, left)
    _Applied(model).install(fusion)
    return fusion.report


def remove(model: nn.Module) -> None:
    """Undo `apply`, at any moment: a backward that is still due runs as if this had come after it."""
    with _removing(model):
        pass


@contextmanager
def _removing(model: nn.Module) -> Iterator[None]:
    """Take the patches off. Unless the block raises, the recomputes that are due will get them back while they run."""
    reinstated = as_now(model) if any(patches_in(model, Patch)) else None
    for module in model.modules():
        for patch in patches(module)[::-1]:
            uninstall(patch)
            if isinstance(patch, ModelPatch):
                patch.graphs.release()
    yield
    if reinstated is not None:
        around_recomputes(reinstated)


def fusion_of(model: nn.Module) -> Fusion | None:
    """That of the `apply` that was called on `model` or on a part of it."""
    return next((patch.fusion for patch in patches_in(model, _Applied)), None)


def report_of(model: nn.Module) -> Report | None:
    return fusion.report if (fusion := fusion_of(model)) else None


def compact_fusion(model: nn.Module) -> Fusion | None:
    """The model's, if its options ask for the compact optimizer."""
    fusion = fusion_of(model)
    return fusion if fusion and fusion.config.enabled and fusion.config.compact_optimizer else None


def apply_once(model: nn.Module, config: Config | None = None) -> None:
    """For the engines' hooks: fuse a model unless its owner has called `apply`, and have rank 0 print the report."""
    announce(report_of(model) or apply(model, config))


def _fuse(model: nn.Module, fusion: Fusion, left: Container[nn.Module]) -> None:
    config, report, fusion.failures = fusion.config, fusion.report, {}
    for text in (*map(str, _internals.missing()), *_idle_options(config)):
        note(report, text, aloud=False)
    if config.unpad == "always":
        note(
            report,
            '"unpad": "always" gives zeros for the hidden states at the padding, where stock has values.',
            aloud=False,
        )
    if config.compact_optimizer:
        where = "the AdamW of DeepSpeed or Trainer; in a loop of your own, build liger_dist.optim.CompactAdamW"
        note(report, f'"compact_optimizer" replaces {where}.', aloud=False)
    if config.fp8:
        what = (
            "\"fp8\" rounds the operands of the layers' fused GEMMs, so the result is close to stock's and not the same"
        )
        note(
            report,
            f"{what}. A Linear with no adapter stays in 16 bits where its module runs its own code.",
            aloud=False,
        )
    if readable():
        cover_eight_bits(model, fusion)
        for name, module in model.named_modules():
            if module not in left:
                _fuse_module(module, name, fusion)
        if config.attention:
            cover_mixers(model, fusion)
        _fuse_layers(model, fusion)
        if config.loss:
            _fuse_heads(model, fusion)
    if not report.fused and not report.skipped and any(getattr(config, part) for part in PARTS):
        fusion.skip("", "enabled", "it has no norm, gated MLP or RoPE call of a kind that was asked for")
    failures, fusion.failures = fusion.failures, None
    if failures:
        raise refusal(chain(*failures.values()))


def _idle_options(config: Config) -> list[str]:
    named, level = entry_for(config), config.activations
    needs = {
        "memory_budget": (config.memory_budget is None or level == "fit", '"activations": "fit"'),
        "mlp_tile_tokens": (
            config.mlp and level not in ("keep", "lean"),
            '"mlp": true and a level from "mlp" on, or gradient checkpointing in place of a level',
        ),
        "experts": (config.mlp or not config.experts, '"mlp": true'),
        "graphs": (config.attention or not config.graphs, '"attention": true'),
        "loss_scratch_mib": (config.loss, '"loss": true'),
    }
    idle = {key: need for key, (met, need) in needs.items() if key in named and not met}
    return [f'"{key}" has no effect on training without {need}; set that, or drop it.' for key, need in idle.items()]


def _fuse_module(module: nn.Module, name: str, fusion: Fusion) -> None:
    for kind in FusedModule.kinds:
        kind.fuse(module, name, fusion)
    claimed = name in fusion.report.fused or name in fusion.report.skipped
    if fusion.config.mlp and not claimed and (unknown := unknown_form(module)):
        fusion.skip(name, "mlp", unknown)


def _fuse_layers(model: nn.Module, fusion: Fusion) -> None:
    report, level = fusion.report, fusion.config.activations
    found = {layer: name for name, layer in layers(model)}
    if found:
        report.activations = level
    elif level != "keep":
        reason = f'no layers were found, so activations="{level}" does nothing'
        remedy = "keep its layers in an nn.ModuleList"
        note(report, f"In this model {reason}; {remedy}.", aloud=False)
        if level != "lean":
            fusion.skip("", "activations", reason, remedy)
    fit, classes = Fit(model, fusion) if level == "fit" else None, Counter(map(type, found))
    installed = [LayerPatch(layer, classes[type(layer)], fit).install(fusion, name) for layer, name in found.items()]
    for patch in installed:
        patch.is_first = patch.name.rpartition(".")[2] == "0"
        if level in RECOMPUTING and not patch.recomputable:
            cause = 'it runs at "mlp": only a GradientCheckpointingLayer is known to be safe to recompute'
            fusion.skip(patch.name, "activations", cause, "derive it from that class")
        if getattr(patch.module, "gradient_checkpointing", False):
            note_checkpointing(fusion, aloud=False)
        record_layer(report, patch.name, summarise(patch, expected_blocks(patch)), aloud=False)
    for owner in [module for module in model.modules() if is_hf_model(module)] or [model] * bool(found):
        inside = set(owner.modules())
        ModelPatch(owner, [patch for patch in installed if patch.module in inside]).install(fusion)


def _fuse_heads(model: nn.Module, fusion: Fusion) -> None:
    """The outermost module that names a head is the one that takes the labels."""
    heads, report = set(), fusion.report
    for name, module in model.named_modules():
        path = path_to_head(module)
        if path is None or (head := module.get_output_embeddings()) in heads:  # type: ignore[operator]
            continue
        heads.add(head)
        # Installed even when skipped: it takes `skip_logits`, and looks at the head anew in each call.
        patch = FusedLoss(module, path).install(fusion, ".".join(filter(None, (name, *path))))
        report.fused[patch.name] = "loss"
        if reason := patch.reason_to_skip():
            patch.set_aside(reason, aloud=False)
    if not heads:
        reason = "no loss to fuse: nothing here has a `get_output_embeddings()` that returns a head"
        report.skipped[""] = reason
        # A model of transformers' says truly that it has none. Any other weight may be a head that we cannot find.
        vouched_for = {weight for it in model.modules() if is_hf_model(it) for weight in it.parameters()}
        if not vouched_for.issuperset(model.parameters()):
            fusion.skip("", "loss", reason, "give the model that method")
