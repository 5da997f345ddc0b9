"""What a run says of its model before the first step: what is trained, what is frozen, and what is quantised."""

import math
import re
from collections import Counter

from transformers import PreTrainedModel

from liger_dist.commands import quantised
from liger_dist.commands.models import text_path
from liger_dist.commands.train import models, pretrained
from liger_dist.commands.train.job import Job
from liger_dist.layers.linear.paired import paired_weights

_ELSEWHERE = "all that text does not reach"
_ADAPTED, _WHOLE, _FROZEN, _PACKED, _FP8, _FULL = _TITLES = (
    "with adapters",
    "trained whole",
    "frozen, with no adapter",
    "in 4 bits",
    "in FP8",
    "not quantised",
)


def describe(job: Job, model: PreTrainedModel) -> str:
    """Norms, biases and other vectors are counted, and not named."""
    base, adapted = model, set[str]()
    if job.options.adapted:
        base = model.get_base_model()
        adapted = {f"{name}.weight" for name in model.base_model.targeted_module_names}
        adapted |= set(model.base_model.targeted_parameter_names)
    reached = set(text_path(base).parameters())
    weights, paired = dict(base.named_parameters(remove_duplicate=False)), paired_weights(base)
    shapes = {
        name: paired[name].full_shape if name in paired else quantised.shape_of(it) for name, it in weights.items()
    }
    has_quantised = bool(paired) or any(map(quantised.is_packed, weights.values()))
    groups, counted = {title: Counter[str]() for title in _TITLES}, set[tuple[str, int]]()
    for full, weight in weights.items():
        name = full.replace(".base_layer", "").replace(".modules_to_save.default", "")
        if len(shape := shapes[full]) < 2 or re.search(r"\.(lora_|original_module)|bias$", name):
            continue
        label = _label(name) if weight in reached else _ELSEWHERE
        titles = [_ADAPTED if name in adapted else _WHOLE if weight.requires_grad else _FROZEN]
        titles += [_FP8 if full in paired else _PACKED if quantised.is_packed(weight) else _FULL] * has_quantised
        for title in titles:
            groups[title][label] += math.prod(shape) * ((title, id(weight)) not in counted)  # if tied, once
            counted.add((title, id(weight)))
    if not job.options.adapted:
        del groups[_WHOLE]
    sizes = {it: math.prod(shapes[name]) for name, it in weights.items()}
    trained = sum(size for it, size in sizes.items() if it.requires_grad)
    lines = [f"liger-dist: training {trained:,} of {sum(sizes.values()):,} parameters"]
    lines += [f"  {title} ({sum(it.values()):,}): {', '.join(it)}" for title, it in groups.items() if it]
    return "\n".join([*lines, *(f"  {remark}" for remark in _remarks(job, groups))])


def _remarks(job: Job, groups: dict[str, Counter[str]]) -> list[str]:
    options, remarks = job.options, []
    if job.model.adapter:
        remarks.append(f"The adapter goes on from {job.model.adapter}, on the weights of {job.model.base}.")
    settings = {} if options.random_init else pretrained.quantisation_of(job.model)
    if settings:
        kept = models.keeps_stored_form(job) if options.qlora else bool(groups[_PACKED] or groups[_FP8])
        stored = f"The weights are stored in {quantised.format_name(settings)}"
        remarks.append(f"{stored}{', and are dequantised' * (not kept)}. The final model is not quantised.")
    if any("expert" in name for name in groups[_FULL]) and not options.qlora:
        remarks.append("--qlora would put the stacked experts in 4 bits too.")
    if any("expert" in name for name in groups[_FROZEN]) and options.lora_dropout and not options.targets:
        remarks.append("PEFT has no dropout for stacked experts; leave out --lora-dropout to adapt them.")
    return remarks


def _label(name: str) -> str:
    """The weight's name within its layer. Outside the layers, it is the last part of the name."""
    name = name.removesuffix(".weight")
    *before, inside = re.split(r"\.\d+\.", name, maxsplit=1)
    return re.sub(r"\b\d+\b", "*", inside) if before else name.rpartition(".")[2]
