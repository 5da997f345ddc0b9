"""What `liger-dist plan` works out and prints."""

import json
from dataclasses import dataclass

import torch
from torch import nn
from transformers import AutoConfig

from liger_dist.commands.models import auto_class
from liger_dist.config import LEVELS, Config, entry_for
from liger_dist.engines.deepspeed_json import ENTRY, DeepSpeedJson
from liger_dist.engines.engine import Engine, Fsdp, Optimizer, Zero
from liger_dist.patch.planned import four_bit_settings, planned_outline
from liger_dist.planner.choice import CHOICES, fastest, least_budget, longest, size, summary, usable
from liger_dist.planner.estimate import Call, Estimate, Moment
from liger_dist.recompute.cost import Batch

_PARTS = ("weights", "optimizer", "gradients", "engine's buffers", "activations", "working set")


@dataclass(frozen=True)
class Job:
    """The engines are set up as `liger-dist train` sets them up."""

    name: str
    engine: Engine
    rows: int
    accumulating: bool
    dtype: torch.dtype = torch.bfloat16  # that the model computes in
    entry: Config | None = None

    @classmethod
    def of(cls, name: str | None, path: str | None, gpus: int, rows: int | None, accumulate: bool) -> "Job":
        chosen = name or ("none" if gpus == 1 else "zero3")
        if path is None and not chosen.startswith("zero"):
            engine = Engine() if chosen == "none" else Fsdp(int(chosen[-1]), 2, 4, ranks=gpus)
            return cls(chosen, engine, rows or 1, accumulate)
        zero = {"stage": chosen[-1], "overlap_comm": True}
        file = DeepSpeedJson(path or {"bf16": {"enabled": True}, "zero_optimization": zero})
        if name not in (None, found := f"zero{int(file.zero.stage)}"):
            raise ValueError(f"--engine is {name}, but {path} asks for ZeRO stage {found[-1]}; drop --engine")
        optimizer = Optimizer(temporaries="all" if file.get("optimizer.params.torch_adam") else "none")
        rows = rows or file.number("train_micro_batch_size_per_gpu", int, 1)
        accumulate = accumulate or file.number("gradient_accumulation_steps", int, 1) > 1
        return cls(found, Zero(file, optimizer=optimizer, ranks=gpus), rows, accumulate, file.dtype, file.entry)


def hollow_model(name: str, lora_rank: int, job: Job) -> nn.Module:
    """On `meta`. Under FSDP the trained weights are their own fp32 master copies."""
    config = AutoConfig.from_pretrained(name)
    if four_bit_settings(config) and not lora_rank:
        raise ValueError(f"{name} has 4-bit weights, which cannot be trained; add --lora")
    kind, in_fp32 = auto_class(name, config), isinstance(job.engine, Fsdp)
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.float32 if in_fp32 and not lora_rank else job.dtype)
        if not lora_rank:
            return model
        try:
            from peft import LoraConfig, get_peft_model
        except ImportError:
            raise ValueError('--lora needs peft; pip install "liger-dist[lora]"') from None
        adapters = LoraConfig(r=lora_rank, target_modules="all-linear")
        return get_peft_model(model, adapters, autocast_adapter_dtype=not isinstance(job.engine, Zero))


def report(name: str, lora_rank: int, job: Job, length: int, padded: bool, memory: int) -> tuple[str, bool]:
    """The text, and whether the batch fits."""
    config = job.entry or Config()
    if not config.enabled:
        raise ValueError(f'the config turns "{ENTRY}" off, so no level would apply; turn it on, or drop the entry')
    model = hollow_model(name, lora_rank, job)
    outline = planned_outline(model, config, job.dtype, mixed=isinstance(job.engine, Fsdp))
    held, budget, parameters = job.engine.footprint(outline.parameters), usable(memory), outline.parameters

    def at(length: int) -> Estimate:
        batch = Batch(job.rows, length, padded, config.attention and (config.unpad or not padded))
        call = Call(outline.main, batch, job.accumulating, constant=bool(lora_rank))
        return Estimate(outline, held, config, call)

    def uniform(level: str, length: int) -> Moment:
        return (estimate := at(length)).peak(estimate.uniform(level))

    peaks = {level: uniform(level, length) for level in LEVELS}
    lengths = {level: longest(lambda n, level=level: uniform(level, n).total <= budget) for level in LEVELS}  # type: ignore[misc]
    most = longest(lambda n: least_budget([at(n)], CHOICES) <= budget)
    if levels := fastest([at(length)], CHOICES, budget):
        peaks["fit"], lengths["fit"] = at(length).peak(levels), most
    lines = [
        f"{name}: {parameters.elements:,} parameters, {parameters.trained:,} trained",
        f"Engine {job.name} on {job.engine.ranks} x {size(memory)}, of which tensors may take {size(budget)}; "
        f"{job.rows} x {length} tokens on each rank",
        "",
        *_table(peaks, lengths, budget),
        "",
    ]
    offloaded = sum(at(length).cost(i, level).lingering for i, level in enumerate(levels or ()))
    if held.host + offloaded:
        lines.append(f"Each rank also needs {size(held.host + offloaded)} of host memory.")
    if most:
        lines.append(f"The longest sequence that fits has {most} tokens.")
    if levels is None:
        needed = least_budget([at(length)], CHOICES)
        remedy = "shorten the batch" if most else "no shorter batch would help: offload the optimizer, use --lora"
        lines.append(f"Nothing fits: the least is {size(needed)}, {size(needed - budget)} too much.")
        return "\n".join([*lines, f"{remedy.capitalize()}, or use more or larger GPUs."]), False
    entry = entry_for(config)
    entry.pop("memory_budget", None)
    entry["activations"] = "lean" if set(levels) == {"lean"} else "fit"
    lines += [f"The fastest levels that fit: {summary(levels)}. The entry:", "", f'"{ENTRY}": {json.dumps(entry)}']
    return "\n".join(lines), True


def _table(peaks: dict[str, Moment], lengths: dict[str, int], budget: int) -> list[str]:
    moments = peaks.values()
    rows = [
        ["GiB on each rank", *peaks],
        *([part, *(f"{m.parts[index] / 2**30:.2f}" for m in moments)] for index, part in enumerate(_PARTS)),
        ["peak", *(f"{m.total / 2**30:.2f}" for m in moments)],
        ["reached at", *(m.name for m in moments)],
        ["fits", *("yes" if m.total <= budget else "no" for m in moments)],
        ["longest sequence", *map(str, lengths.values())],
    ]
    return [f"{row[0]:<17}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows]
