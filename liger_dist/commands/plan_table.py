"""What `liger-dist plan` works out and prints."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from liger_dist.commands import adapters, quantised
from liger_dist.commands.compact import against_compact
from liger_dist.commands.engines import REDUCE_BUCKET, is_zero, runs_plain
from liger_dist.commands.models import check_experts, saved_class
from liger_dist.commands.plan_optimizers import optimizer_for
from liger_dist.commands.stored import whole_config
from liger_dist.config import LEVELS, Config, entry_for
from liger_dist.engines.deepspeed_json import ENTRY, DeepSpeedJson
from liger_dist.engines.engine import Engine, Footprint, Fsdp, Parameters, Zero
from liger_dist.fuse.estimate import Packing, four_bit_settings, graph_bytes, planned_outline
from liger_dist.memory.cost import BatchShape
from liger_dist.ops._packed import MXFP4_BYTES, NF4_BYTES
from liger_dist.planner.choice import CHOICES, fastest, least_budget, longest, size, summary, usable
from liger_dist.planner.estimate import Estimate, Moment, Outline, StackCall

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_PARTS = ("weights", "optimizer", "gradients", "engine's buffers", "activations", "working set")
_NF4 = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}


@dataclass(frozen=True)
class PlannedJob:
    """The engines are set up as `liger-dist train` sets them up."""

    name: str
    engine: Engine
    rows: int
    accumulating: bool
    dtype: torch.dtype = torch.bfloat16  # that the model computes in
    entry: Config | None = None
    sequence: int = 1  # ranks that share each sequence
    tensor: int = 1  # ranks that share each layer's weights
    optimizer: str | None = None  # a choice of --optimizer, or "compact"
    qlora: bool = False
    experts: int = 1  # ranks that split each layer's experts

    @classmethod
    def of(
        cls,
        name: str | None,
        path: str | None,
        gpus: int,
        rows: int | None,
        accumulate: bool,
        sequence: int | None = None,
    ) -> "PlannedJob":
        chosen = name or ("none" if gpus == 1 else "zero3")
        if path is None and not is_zero(chosen):
            if (sequence or 1) > 1:
                raise ValueError(f"--sequence-parallel is planned for DeepSpeed, not for {chosen}; use --engine zero3")
            engine = Engine() if chosen == "none" else Fsdp(int(chosen[-1]), 2, 4, ranks=gpus)
            return cls(chosen, engine, rows or 1, accumulate)
        zero = {"stage": chosen[-1], "reduce_bucket_size": REDUCE_BUCKET}
        file = DeepSpeedJson(path or {"bf16": {"enabled": True}, "zero_optimization": zero})
        if name not in (None, found := f"zero{int(file.zero.stage)}"):
            raise ValueError(f"--engine is {name}, but {path} asks for ZeRO stage {found[-1]}; drop --engine")
        rows = rows or file.number("train_micro_batch_size_per_gpu", int, 1)
        accumulate = accumulate or file.number("gradient_accumulation_steps", int, 1) > 1
        sequence = sequence or file.number("sequence_parallel_size", int, 1)
        tensor = file.number("tensor_parallel.autotp_size", int, 1) if file.get("tensor_parallel.autotp_size") else 1
        if gpus % (sequence * tensor):
            what = f"{sequence} sequence-parallel times {tensor} tensor-parallel ranks"
            raise ValueError(f"--gpus {gpus} is no multiple of {what}; change one of them")
        engine = Zero(file, ranks=gpus // tensor)
        return cls(found, engine, rows, accumulate, file.dtype, file.entry, sequence, tensor)

    def with_optimizer(self, name: str | None, compact: bool, lora: bool) -> "PlannedJob":
        job = replace(self, optimizer=name)
        if not compact and not (self.entry and self.entry.compact_optimizer):
            return job
        if reason := job.against_compact(lora):
            raise ValueError(reason)
        return replace(self, optimizer="compact")

    def has_fp32_weights(self, lora: bool) -> bool:
        """Whether the model is loaded so. Without DeepSpeed, trained weights are their own master copies."""
        if lora or isinstance(self.engine, Zero) or self.optimizer in ("compact", "adamw-bf16"):
            return False
        return isinstance(self.engine, Fsdp) or self.optimizer in (None, "adamw")

    def against_compact(self, lora: bool) -> str | None:
        if self.optimizer not in (None, "adamw"):
            return f"the compact optimizer takes the place of AdamW, not of {self.optimizer}; leave out one of the two"
        return against_compact(self.dtype, True, lora, self.engine.config if isinstance(self.engine, Zero) else None)

    def packing(self, model: nn.Module, lora: bool) -> Packing:
        """What is held in 4 or 8 bits."""
        config = cast("PreTrainedConfig", model.config)
        settings = quantised.settings_of(config) or {}
        if self.experts > 1:
            return Packing()
        if settings.get("quant_method") == "mxfp4":
            kept = self.qlora or (lora and quantised.stays_packed(settings, self.name, self.engine.ranks))
            return Packing(expert_bytes=MXFP4_BYTES * kept)
        if self.qlora:
            return Packing(four_bit_settings(config) or _NF4, NF4_BYTES, whole=True)
        if lora and quantised.in_fp8(settings) and self._may_keep_fp8() and not quantised.has_stacks(model):
            return Packing(settings)
        return Packing(four_bit_settings(config))

    def _may_keep_fp8(self) -> bool:
        is_lossy = isinstance(self.engine, Zero) and self.engine.config.lossy_for_pairs
        return bool(self.entry and self.entry.fp8 and not is_lossy)


def meta_model(name: str, lora_rank: int, job: PlannedJob) -> nn.Module:
    """Build the model on the meta device."""
    config = whole_config(name)
    if four_bit_settings(config) and not lora_rank:
        raise ValueError(f"{name} has 4-bit weights, which cannot be trained; add --lora")
    _split_heads(name, config.get_text_config(), job)
    kind, in_fp32 = saved_class(name, config), job.has_fp32_weights(bool(lora_rank))
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.float32 if in_fp32 else job.dtype)
        if job.experts > 1:
            check_experts(name, model, job.experts)
        if not lora_rank:
            return model
        try:
            from peft import LoraConfig
        except ImportError:
            raise ValueError('--lora needs peft; pip install "liger-dist[lora]"') from None
        lora = LoraConfig(r=lora_rank, **adapters.targets_for(model, (), dropout=0))
        return adapters.attach(model, lora, in_fp32=not isinstance(job.engine, Zero) and job.optimizer != "adamw-bf16")


def _outline(model: nn.Module, config: Config, job: PlannedJob, lora: bool) -> Outline:
    if type(job.engine) is not Engine or not job.has_fp32_weights(lora):
        # FSDP casts weights as it gathers them, and autocast does so with adapters.
        mixed, packing = not isinstance(job.engine, Zero), job.packing(model, lora)
        return planned_outline(model, config, job.dtype, mixed=mixed, packing=packing, expert_ranks=job.experts)
    return planned_outline(model, config, job.dtype, autocast=True)


def _split_heads(name: str, config: "PreTrainedConfig", job: PlannedJob) -> None:
    """Make it the config of one tensor-parallel rank's part of the model."""
    if (ranks := job.sequence * job.tensor) == 1:
        return
    if (heads := getattr(config, "num_attention_heads", 0)) % ranks or not heads:
        raise ValueError(f"the {heads} attention heads of {name} cannot be split among {ranks} ranks; use fewer")
    if job.tensor > 1:
        config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size"):
            if isinstance(whole := getattr(config, key, None), int):
                setattr(config, key, -(-whole // job.tensor))


def _remarks(job: PlannedJob, model: nn.Module, parameters: Parameters, lora: bool) -> Iterator[str]:
    packing = job.packing(model, lora)
    in_four_bits = packing.linear is not None and not packing.in_fp8
    if parameters.packed_bytes:
        yield f"Each rank holds all the 4-bit weights, which take {size(parameters.packed_bytes)}."
    elif (settings := quantised.settings_of(model.config)) and packing.linear is None:
        yield f"Its weights are stored in {quantised.format_name(settings)}, and are counted dequantised."
    elif settings:
        yield f"Its linear layers are counted in {'FP8' if packing.in_fp8 else '4 bits'}, and all else at full size."
    sharded = job.engine.ranks > 1 and job.name in ("zero3", "fsdp1", "fsdp2")
    if in_four_bits and sharded and not job.qlora:
        yield (
            'The 4-bit weights are counted as sharded, which needs a "bnb_4bit_quant_storage" of floats. '
            "`liger-dist train` keeps them whole on each rank, and under ZeRO-3 dequantises them."
        )
    if job.sequence > 1:
        yield f"{job.sequence} sequence-parallel ranks share each sequence. Lengths are those of the whole."
    if job.experts > 1:
        yield f"{job.experts} ranks split each layer's experts. Each is taken to get an even share of the tokens."
    if job.tensor > 1:
        yield f"Parameters are those of one of {job.tensor} tensor-parallel ranks, with the whole head and embedding."
    if isinstance(job.engine, Fsdp) and job.accumulating and job.engine.ranks > 1:
        more = replace(job.engine, no_sync=True).footprint(parameters).growth - job.engine.footprint(parameters).growth
        extra = size(int(more * parameters.trained))
        yield f"Under no_sync, as Trainer accumulates, whole gradients take {extra} more."


class _Priced:
    """A model, in jobs that may differ from the first in their rows and ranks."""

    def __init__(self, name: str, lora_rank: int, job: PlannedJob, padded: bool) -> None:
        config, self._lora, self._padded = job.entry or Config(), bool(lora_rank), padded
        self.model = meta_model(name, lora_rank, job)
        self._optimizer = optimizer_for(job.optimizer, job.engine, self.model)
        self._running = replace(config, attention=False, mlp_tile_tokens=2**40) if job.tensor > 1 else config
        self.outline = _outline(self.model, config, job, self._lora)

    def held(self, job: PlannedJob) -> Footprint:
        engine, parameters = replace(job.engine, optimizer=self._optimizer), self.outline.parameters
        if runs_plain(job.name, engine.ranks, self._lora):
            engine = Engine(optimizer=self._optimizer)
        elif isinstance(engine, Fsdp) and engine.version == 1 and self._lora:
            return engine.footprint_with_whole_adapters(parameters)
        return engine.footprint(parameters)

    def estimate(self, job: PlannedJob, length: int) -> Estimate:
        documents = self._running.attention and bool(self._running.unpad or not self._padded)
        batch = BatchShape(job.rows, -(-length // job.sequence), self._padded, documents, job.sequence)
        call = StackCall(self.outline.main, batch, job.accumulating, constant=self._lora)
        return Estimate(self.outline, self.held(job), self._running, call)


def _changes(
    name: str, lora_rank: int, job: PlannedJob, padded: bool, priced: _Priced
) -> Iterator[tuple[str, _Priced, PlannedJob]]:
    """Changes to the job, the cheapest first: what alters nothing, what alters the result a little, more hardware."""
    fewer = {
        f"--micro-batch-size {rows} --accumulate": replace(job, rows=rows, accumulating=True)
        for rows in range(job.rows - 1, 0, -1)
        if job.rows % rows == 0
    }
    yield from ((flags, priced, it) for flags, it in fewer.items())
    optimizers = {"": priced}
    if not lora_rank and not job.against_compact(lora=False):
        compact = optimizers[" --compact-optimizer"] = _Priced(name, 0, replace(job, optimizer="compact"), padded)
        yield from ((f"--compact-optimizer {flags}".strip(), compact, it) for flags, it in ({"": job} | fewer).items())
    if type(job.engine) is not Engine:
        for ranks in (job.engine.ranks << power for power in range(1, 5)):
            more = replace(job, engine=replace(job.engine, ranks=ranks))
            yield from ((f"--gpus {ranks * job.tensor}{flag}", it, more) for flag, it in optimizers.items())


def report(name: str, lora_rank: int, job: PlannedJob, length: int, padded: bool, memory: int) -> tuple[str, bool]:
    """The text, and whether the batch fits."""
    config = job.entry or Config()
    if not config.enabled:
        raise ValueError(f'the config turns "{ENTRY}" off, so no level would apply; turn it on, or drop the entry')
    priced, budget = _Priced(name, lora_rank, job, padded), usable(memory)
    model, parameters, at = priced.model, priced.outline.parameters, partial(priced.estimate, job)
    held = priced.held(job)

    def uniform(level: str, length: int) -> Moment:
        return (estimate := at(length)).peak(estimate.uniform(level))

    estimate = at(length)
    columns = {level: estimate.uniform(level) for level in LEVELS}
    lengths = {level: longest(lambda n, level=level: uniform(level, n).total <= budget) for level in LEVELS}  # type: ignore[misc]
    most = longest(lambda n: least_budget([at(n)], CHOICES) <= budget)
    if levels := fastest([estimate], CHOICES, budget):
        columns["fit"], lengths["fit"] = levels, most
    trained = parameters.trained + parameters.trained_elsewhere
    lines = [
        f"{name}: {sum(it.numel() for it in model.parameters()):,} parameters, {trained:,} trained",
        f"Engine {job.name} on {job.engine.ranks * job.tensor} x {size(memory)}, "
        f"of which tensors may take {size(budget)}; {job.rows} x {-(-length // job.sequence)} tokens on each rank",
        *_remarks(job, model, parameters, bool(lora_rank)),
        "",
        *_table(estimate, columns, lengths, budget),
        "",
    ]
    offloaded = sum(estimate.cost(i, level).lingering for i, level in enumerate(levels or ()))
    if held.host + offloaded:
        lines.append(f"Each rank also needs {size(held.host + offloaded)} of host memory.")
    if most:
        lines.append(f"The longest sequence that fits has {most} tokens.")
    if levels is None:
        needed = least_budget([estimate], CHOICES)
        lines.append(f"Nothing fits: the least is {size(needed)}, {size(needed - budget)} too much.")
        for flags, other, changed in _changes(name, lora_rank, job, padded, priced):
            if least_budget([other.estimate(changed, length)], CHOICES) <= budget:
                lines.append(f"The cheapest change that fits is {flags}.")
                break
        return "\n".join([*lines, _remedy(job, lora_rank, shorter=bool(most))]), False
    entry = entry_for(config)
    entry.pop("memory_budget", None)
    entry |= {"compact_optimizer": True} if job.optimizer == "compact" else {}
    entry["activations"] = "lean" if set(levels) == {"lean"} else "fit"
    lines += [f"The fastest levels that fit: {summary(levels)}. The entry:", "", f'"{ENTRY}": {json.dumps(entry)}']
    return "\n".join(lines), True


def _remedy(job: PlannedJob, lora_rank: int, shorter: bool) -> str:
    """Only what this job does not do yet."""
    zero = job.engine.config.zero if isinstance(job.engine, Zero) else None
    stage = int(zero.stage) if zero else 0
    offloaded = [it and it.device != "none" for it in (zero.offload_optimizer, zero.offload_param)] if zero else [0, 0]
    sharded = isinstance(job.engine, Fsdp) or stage == 3
    ways = {
        "lower --seq-len": shorter,
        "lower --micro-batch-size": shorter and job.rows > 1,
        "offload the optimizer in a DeepSpeed --config": not (shorter or lora_rank or offloaded[0]),
        "offload the weights in a ZeRO-3 --config": not (shorter or offloaded[1]) and (lora_rank or offloaded[0]),
        "use --lora": not (shorter or lora_rank),
        "use --qlora": not (shorter or job.qlora) and lora_rank and stage < 3,
        "use more GPUs" if sharded else "shard the weights among several GPUs with ZeRO-3 or FSDP": True,
    }
    advice = ", ".join(way for way, open_to_it in ways.items() if open_to_it) + ", or use larger GPUs."
    return advice[0].upper() + advice[1:] if shorter else f"No shorter batch would help: {advice}"


def _table(estimate: Estimate, columns: dict[str, list[str]], lengths: dict[str, int], budget: int) -> list[str]:
    """`columns` has the level of each layer. Graphs take only spare memory, so they never decide what fits."""
    moments = [*map(estimate.peak, columns.values())]
    pools = [graph_bytes(estimate, it) * (name != "fit" or set(it) == {"lean"}) for name, it in columns.items()]
    totals = (m.total + pool for m, pool in zip(moments, pools, strict=True))
    rows = [
        ["GiB on each rank", *columns],
        *([part, *(f"{m.parts[index] / 2**30:.2f}" for m in moments)] for index, part in enumerate(_PARTS)),
        ["peak", *(f"{m.total / 2**30:.2f}" for m in moments)],
        ["with CUDA graphs", *(f"{it / 2**30:.2f}" if any(pools) and it <= budget else "-" for it in totals)],
        ["reached at", *(m.name for m in moments)],
        ["fits", *("yes" if m.total <= budget else "no" for m in moments)],
        ["longest sequence", *map(str, lengths.values())],
    ]
    return [f"{row[0]:<17}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows]
