"""The flags of `liger-dist train`, as the user gave them. None means "not given": a DeepSpeed JSON may supply it."""

import codecs
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import typer
from typer.models import OptionInfo

from liger_dist.commands.engines import EngineName, is_zero

LOSSES_ON_PAIRS = ("dpo", "orpo", "simpo", "cpo")
TRACKERS = ("wandb", "mlflow")


def _option(panel: str, text: str, *names: str, default: str | bool = True, **bounds: Any) -> OptionInfo:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default, **bounds)


def flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _listed(value: str | None) -> list[str]:
    return sorted({name.strip() for name in value.split(",")}) if value else []


_MODEL, _DATA, _STEPS, _MEMORY = "Model", "Data", "Optimisation", "Engine and memory"
_LOSS, _OUTPUT, _RANKS = "Loss", "Output", "Ranks"


@dataclass(frozen=True)
class Options:
    model: Annotated[str, _option(_MODEL, "A Hugging Face name or a folder, of a model or a LoRA adapter.")]
    random_init: Annotated[bool, _option(_MODEL, "Build the model from its config alone.", "--random-init")] = False
    lora: Annotated[bool, _option(_MODEL, "Train LoRA adapters on experts and linear layers.", "--lora")] = False
    qlora: Annotated[bool, _option(_MODEL, "--lora, with the frozen layers and experts in 4 bits.", "--qlora")] = False
    lora_rank: Annotated[int | None, _option(_MODEL, "The adapters' rank.", min=1, default="16")] = None
    lora_alpha: Annotated[
        float | None, _option(_MODEL, "Adapters are scaled by alpha / rank.", min=0, default="twice the rank")
    ] = None
    lora_dropout: Annotated[float | None, _option(_MODEL, "On the adapters' input.", min=0, default="0")] = None
    lora_targets: Annotated[
        str | None, _option(_MODEL, "The layers or weights to adapt, such as q_proj,v_proj.", default="all-linear")
    ] = None

    data: Annotated[
        str | None,
        _option(
            _DATA, "Text, JSON Lines, JSON, CSV, Parquet, a folder, or a Hub name.", default="Python's help topics"
        ),
    ] = None
    eval_data: Annotated[str | None, _option(_DATA, "Held-out data, in any of the same forms.")] = None
    eval_share: Annotated[float | None, _option(_DATA, "The share of --data to hold out, such as 0.05.")] = None
    seq_len: Annotated[int | None, _option(_DATA, "Most tokens in a sequence.", min=2, default="1024")] = None
    pack: Annotated[bool, _option(_DATA, "Fill each sequence with whole rows, which stay apart.", "--pack")] = False
    columns: Annotated[str | None, _option(_DATA, "The columns to use, such as prompt=question,completion=answer.")] = (
        None
    )
    encoding: Annotated[str | None, _option(_DATA, "For files that are not Unicode, such as cp1252.")] = None
    chat_template: Annotated[str | None, _option(_DATA, "A Jinja file, or a model whose template to use.")] = None
    dry_run: Annotated[bool, _option(_DATA, "Check, count and show the data, and stop.", "--dry-run")] = False
    preview: Annotated[
        int | None, _option(_DATA, "Show what is trained on in this many examples, and stop.", min=1)
    ] = None
    json: Annotated[bool, _option(_DATA, "Print the --preview as JSON Lines.", "--json")] = False

    steps: Annotated[int | None, _option(_STEPS, "Optimizer steps.", min=1, default="by --epochs")] = None
    epochs: Annotated[float | None, _option(_STEPS, "Passes over the data.", min=0, default="1")] = None
    batch_size: Annotated[
        int | None, _option(_STEPS, "Sequences (or pairs) in a step, over all ranks.", min=1, default="8")
    ] = None
    micro_batch_size: Annotated[
        int | None,
        _option(_STEPS, "Most in one forward of one rank; gradients accumulate.", min=1, default="the rank's share"),
    ] = None
    lr: Annotated[float | None, _option(_STEPS, "Peak learning rate.", min=0, default="2e-5; 2e-4 with --lora")] = None
    schedule: Annotated[
        Literal["cosine", "linear", "constant"] | None, _option(_STEPS, "The rate after warm-up.", default="cosine")
    ] = None
    warmup_steps: Annotated[int | None, _option(_STEPS, "Steps of linear warm-up.", min=0, default="0")] = None
    weight_decay: Annotated[float | None, _option(_STEPS, "AdamW's, on matrices.", min=0, default="0")] = None
    max_grad_norm: Annotated[float | None, _option(_STEPS, "Gradient clipping; 0 for none.", min=0, default="1")] = None
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        _option(_STEPS, "Of the computation. Master weights are fp32.", default="bf16 on GPUs, else fp32"),
    ] = None
    seed: Annotated[int, _option(_STEPS, "For the data's order, new weights and dropout.", min=0, max=2**32 - 1)] = 0

    engine: Annotated[
        EngineName | None,
        _option(
            _MEMORY,
            "How to shard.",
            default="zero3; fsdp2 with --qlora or --expert-parallel; "
            "on one rank, fsdp2 with --lora and none with --compact-optimizer",
        ),
    ] = None
    sequence_parallel: Annotated[int, _option(_MEMORY, "Ranks that share each sequence.", min=1)] = 1
    expert_parallel: Annotated[int, _option(_MEMORY, "Ranks that split each layer's experts, under fsdp2.", min=1)] = 1
    config: Annotated[str | None, _option(_MEMORY, "A DeepSpeed JSON. Flags that are given override it.")] = None
    fuse: Annotated[
        bool | None, _option(_MEMORY, "--no-fuse trains the stock model.", "--fuse/--no-fuse", default="fuse")
    ] = None
    activations: Annotated[
        str | None, _option(_MEMORY, "Kept for backward: keep, lean, mlp, layer, offload or fit.", default="lean")
    ] = None
    memory_budget: Annotated[str | None, _option(_MEMORY, "Such as 70GiB. Implies --activations fit.")] = None
    compact_optimizer: Annotated[
        bool, _option(_MEMORY, "AdamW in 7 bytes a parameter, from 16. It needs bf16.", "--compact-optimizer")
    ] = False
    fp8: Annotated[bool, _option(_MEMORY, "Run the layers' GEMMs in FP8, which changes the result.", "--fp8")] = False

    loss: Annotated[
        Literal["ce", "dpo", "orpo", "simpo", "cpo"], _option(_LOSS, "Cross-entropy, or a loss on preference pairs.")
    ] = "ce"
    teacher: Annotated[str | None, _option(_LOSS, "Distil from this model.")] = None
    beta: Annotated[
        float | None, _option(_LOSS, "The preference loss's or distillation's beta.", min=0, default="the loss's own")
    ] = None
    temperature: Annotated[float | None, _option(_LOSS, "Of distillation.", min=0, default="1")] = None
    hard_weight: Annotated[
        float | None, _option(_LOSS, "Cross-entropy's share in distillation.", min=0, max=1, default="0")
    ] = None

    output: Annotated[str, _option(_OUTPUT, "The run's folder.")] = "runs/train"
    save_every: Annotated[int | None, _option(_OUTPUT, "Steps between checkpoints.", min=1, default="never")] = None
    keep_checkpoints: Annotated[int, _option(_OUTPUT, "How many of the newest to keep.", min=1)] = 2
    eval_every: Annotated[int | None, _option(_OUTPUT, "Steps between evaluations.", min=1, default="at the end")] = (
        None
    )
    report_to: Annotated[str | None, _option(_OUTPUT, "Also log to wandb, mlflow or wandb,mlflow.")] = None
    resume: Annotated[bool, _option(_OUTPUT, "Go on from the newest checkpoint, if there is one.", "--resume")] = False
    overwrite: Annotated[bool, _option(_OUTPUT, "Delete the run that the folder holds.", "--overwrite")] = False

    nproc_per_node: Annotated[int | None, _option(_RANKS, "Ranks on each node.", min=1, default="one a GPU, or 1")] = (
        None
    )
    nnodes: Annotated[int, _option(_RANKS, "Nodes; each runs this command.", min=1)] = 1
    node_rank: Annotated[int, _option(_RANKS, "This node's number, from 0.", min=0)] = 0
    master_addr: Annotated[str | None, _option(_RANKS, "The address of node 0.")] = None
    master_port: Annotated[int, _option(_RANKS, "A free port on node 0.", min=1, max=65535)] = 29500

    @property
    def pairs(self) -> bool:
        return self.loss in LOSSES_ON_PAIRS

    @property
    def adapted(self) -> bool:
        return self.lora or self.qlora

    @property
    def lora_settings(self) -> dict[str, float]:
        """The rank, alpha and dropout of new adapters, by their flags, with the defaults filled in."""
        rank = self.lora_rank or 16
        return {"lora_rank": rank, "lora_alpha": self.lora_alpha or 2 * rank, "lora_dropout": self.lora_dropout or 0}

    @property
    def trackers(self) -> list[str]:
        return _listed(self.report_to)

    @property
    def targets(self) -> list[str]:
        """The names of the layers that get adapters. None named means every linear one."""
        return [] if self.lora_targets == "all-linear" else _listed(self.lora_targets)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value == "" or (isinstance(value, float) and not math.isfinite(value)):
                raise ValueError(f"{flag(field.name)} cannot be {value!r}")
            if field.name.startswith("lora_") and value is not None and not self.adapted:
                raise ValueError(f"{flag(field.name)} needs --lora or --qlora")
        distilling, held_out = self.teacher is not None, self.eval_data or self.eval_share
        for broken, complaint in (
            (self.resume and self.overwrite, "--resume keeps the run and --overwrite deletes it; give one"),
            (self.lora_alpha == 0, "--lora-alpha must be above 0"),
            ((self.lora_dropout or 0) >= 1, "--lora-dropout must be below 1"),
            (self.lora_dropout and self.pairs, f"--loss {self.loss} turns dropout off; leave out --lora-dropout"),
            (self.qlora and self.random_init, "--qlora quantises stored weights; leave out --random-init"),
            (self.eval_every and not held_out, "--eval-every needs --eval-data or --eval-share"),
            (self.eval_data and self.eval_share, "--eval-data and --eval-share both name held-out data; give one"),
            (self.eval_share is not None and not 0 < self.eval_share < 1, "--eval-share lies between 0 and 1"),
            (self.steps and self.epochs, "--steps and --epochs both set the run's length; give one"),
            (self.epochs == 0, "--epochs must be above 0"),
            (self.json and not self.preview, "--json needs --preview"),
            (set(self.trackers) - set(TRACKERS), f"--report-to takes {' and '.join(TRACKERS)}, not {self.report_to}"),
            (
                self.sequence_parallel > 1 and (self.pairs or distilling),
                "--sequence-parallel splits cross-entropy only; leave it out with --teacher or a preference --loss",
            ),
            (self.pairs and not self.data, f"--loss {self.loss} needs --data with prompt, chosen and rejected"),
            (self.pairs and distilling, f"--teacher and --loss {self.loss} are different losses; give one"),
            (self.beta is not None and not (self.pairs or distilling), "--beta needs --teacher or a preference --loss"),
            (distilling and (self.beta or 0) > 1, "with --teacher, --beta lies between 0 and 1"),
            (self.pairs and self.beta == 0, f"with --loss {self.loss}, --beta must be above 0"),
            (self.temperature is not None and not distilling, "--temperature needs --teacher"),
            (self.temperature == 0, "--temperature must be above 0"),
            (self.hard_weight is not None and not distilling, "--hard-weight needs --teacher"),
            (
                self.config and self.engine and not is_zero(self.engine),
                f"--config is a DeepSpeed file; leave it out with --engine {self.engine}",
            ),
            (self.memory_budget and self.activations not in (None, "fit"), "--memory-budget needs --activations fit"),
            (
                self.fuse is False and (self.activations or self.memory_budget),
                "--no-fuse trains the stock model; leave out --activations and --memory-budget",
            ),
            (self.node_rank >= self.nnodes, f"--node-rank counts from 0, and must be below --nnodes {self.nnodes}"),
            (self.nnodes > 1 and not self.master_addr, "--nnodes needs --master-addr, the address of node 0"),
        ):
            if broken:
                raise ValueError(complaint)
        try:
            codecs.lookup(self.encoding or "utf-8").name.encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding} is unknown; examples are cp1252, gbk and shift_jis") from None
