"""What `liger-dist plan` works out and prints."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from liger_dist.config import LEVELS, Config
from liger_dist.engines import engine as footprint
from liger_dist.engines.config_file import ENTRY, entry_of, read_object
from liger_dist.engines.engine import Footprint, Fsdp, Optimizer, Parameters
from liger_dist.patch.planned import planned_outline
from liger_dist.planner.choice import CHOICES, fastest, least_budget, longest, size, summary, usable
from liger_dist.planner.estimate import Call, Estimate, Moment
from liger_dist.recompute.cost import Batch

_PARTS = ("weights", "optimizer", "gradients", "engine's buffers", "activations", "working set")


@dataclass(frozen=True)
class Job:
    """The engines are set up as `liger-dist train` sets them up."""

    engine: str
    gpus: int
    rows: int
    accumulating: bool
    deepspeed: dict[str, Any] | None

    @classmethod
    def of(cls, engine: str | None, path: str | None, gpus: int, rows: int | None, accumulate: bool) -> "Job":
        if path is None:
            engine = engine or ("none" if gpus == 1 else "zero3")
            zero = {"bf16": {"enabled": True}, "zero_optimization": {"stage": engine[-1], "overlap_comm": True}}
            return cls(engine, gpus, rows or 1, accumulate, zero if engine.startswith("zero") else None)
        config = read_object(path)
        stage = (config.get("zero_optimization") or {}).get("stage", 0)
        if stage not in range(4):
            raise ValueError(f"{path} has the ZeRO stage {stage!r}; write 0, 1, 2 or 3")
        if engine not in (None, f"zero{stage}"):
            raise ValueError(f"--engine is {engine}, but {path} asks for ZeRO stage {stage}; drop --engine")
        given, steps = (config.get(key) for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"))
        rows = rows or (given if type(given) is int and given > 0 else 1)
        return cls(f"zero{stage}", gpus, rows, accumulate or (type(steps) is int and steps > 1), config)

    @property
    def dtype(self) -> torch.dtype:
        """That the model computes in. DeepSpeed's is fp32 unless its config says otherwise."""
        halves = ((self.deepspeed or {}).get(key) or {} for key in ("bf16", "bfloat16", "fp16"))
        return torch.bfloat16 if not self.deepspeed or any(half.get("enabled") for half in halves) else torch.float32

    def footprint(self, parameters: Parameters) -> Footprint:
        if self.deepspeed is not None:
            options = (self.deepspeed.get("optimizer") or {}).get("params") or {}
            optimizer = Optimizer(temporaries="all" if options.get("torch_adam") else "none")
            return footprint.zero(parameters, optimizer, self.gpus, self.deepspeed)
        if self.engine == "none":
            return footprint.unsharded(parameters, Optimizer())
        return footprint.fsdp(parameters, Optimizer(), Fsdp(int(self.engine[-1]), self.gpus, 2, 4))


def hollow_model(name: str, lora_rank: int, job: Job) -> nn.Module:
    """On `meta`. Under FSDP the trained weights are their own fp32 master copies."""
    config = AutoConfig.from_pretrained(name)
    kinds: tuple[Any, ...] = AutoModelForCausalLM, AutoModelForImageTextToText
    if (kind := next((kind for kind in kinds if type(config) in kind._model_mapping), None)) is None:
        raise ValueError(f"{name} is a {config.model_type}, which is no causal language model; plan takes only those")
    in_fp32 = job.engine.startswith("fsdp")
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.float32 if in_fp32 and not lora_rank else job.dtype)
        if not lora_rank:
            return model
        try:
            from peft import LoraConfig, get_peft_model
        except ImportError:
            raise ValueError('--lora needs peft; pip install "liger-dist[lora]"') from None
        adapters = LoraConfig(r=lora_rank, target_modules="all-linear")
        return get_peft_model(model, adapters, autocast_adapter_dtype=job.deepspeed is None)


def report(name: str, lora_rank: int, job: Job, length: int, padded: bool, memory: int) -> tuple[str, bool]:
    """The text, and whether the batch fits."""
    config = entry_of(job.deepspeed or {}) or Config()
    if not config.enabled:
        raise ValueError(f'the config turns "{ENTRY}" off, so no level would apply; turn it on, or drop the entry')
    model = hollow_model(name, lora_rank, job)
    outline = planned_outline(model, config, job.dtype, mixed=job.engine.startswith("fsdp"))
    held, budget, parameters = job.footprint(outline.parameters), usable(memory), outline.parameters

    def at(length: int) -> Estimate:
        call = Call(outline.main, Batch(job.rows, length, padded), job.accumulating, constant=bool(lora_rank))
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
        f"Engine {job.engine} on {job.gpus} x {size(memory)}, of which tensors may take {size(budget)}; "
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
    entry = {key: value for key, value in asdict(config).items() if value != getattr(Config, key)}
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
