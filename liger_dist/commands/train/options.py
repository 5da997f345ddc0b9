"""The flags of `liger-dist train`, as the user gave them. None means "not given": a DeepSpeed JSON may supply it."""

import codecs
import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import typer

LOSSES_ON_PAIRS = ("dpo", "orpo", "simpo", "cpo")


def _flag(panel: str, text: str, *names: str, default: str | bool = True, **bounds: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=default, **bounds)


_MODEL, _DATA, _STEPS, _MEMORY = "Model", "Data", "Optimisation", "Engine and memory"
_LOSS, _OUTPUT, _RANKS = "Loss", "Output", "Ranks"


@dataclass(frozen=True)
class Options:
    model: Annotated[str, _flag(_MODEL, "A Hugging Face name or a folder.")]
    random_init: Annotated[bool, _flag(_MODEL, "Build the model from its config alone.", "--random-init")] = False
    lora: Annotated[bool, _flag(_MODEL, "Train LoRA adapters on every linear layer but the head.", "--lora")] = False
    lora_rank: Annotated[int | None, _flag(_MODEL, "The adapters' rank; alpha is twice it.", min=1, default="16")] = (
        None
    )

    data: Annotated[
        str | None,
        _flag(_DATA, "Text, JSON Lines, JSON, CSV, Parquet, a folder, or a Hub name.", default="Python's help topics"),
    ] = None
    eval_data: Annotated[str | None, _flag(_DATA, "Held-out data, in any of the same forms.")] = None
    seq_len: Annotated[int | None, _flag(_DATA, "Most tokens in a sequence.", min=2, default="1024")] = None
    columns: Annotated[str | None, _flag(_DATA, "The columns to use, such as prompt=question,completion=answer.")] = (
        None
    )
    encoding: Annotated[str | None, _flag(_DATA, "For files that are not Unicode, such as cp1252.")] = None
    chat_template: Annotated[str | None, _flag(_DATA, "A Jinja file, or a model whose template to use.")] = None
    dry_run: Annotated[bool, _flag(_DATA, "Check, count and show the data, and stop.", "--dry-run")] = False

    steps: Annotated[int | None, _flag(_STEPS, "Optimizer steps.", min=1, default="one pass over the data")] = None
    batch_size: Annotated[
        int | None, _flag(_STEPS, "Sequences (or pairs) in a step, over all ranks.", min=1, default="8")
    ] = None
    micro_batch_size: Annotated[
        int | None,
        _flag(_STEPS, "Most in one forward of one rank; gradients accumulate.", min=1, default="the rank's share"),
    ] = None
    lr: Annotated[float | None, _flag(_STEPS, "Peak learning rate.", min=0, default="2e-5; 2e-4 with --lora")] = None
    schedule: Annotated[
        Literal["cosine", "linear", "constant"] | None, _flag(_STEPS, "The rate after warm-up.", default="cosine")
    ] = None
    warmup_steps: Annotated[int | None, _flag(_STEPS, "Steps of linear warm-up.", min=0, default="0")] = None
    weight_decay: Annotated[float | None, _flag(_STEPS, "AdamW's, on matrices.", min=0, default="0")] = None
    max_grad_norm: Annotated[float | None, _flag(_STEPS, "Gradient clipping; 0 for none.", min=0, default="1")] = None
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        _flag(_STEPS, "Of the computation. Master weights are fp32.", default="bf16 on GPUs, else fp32"),
    ] = None
    seed: Annotated[int, _flag(_STEPS, "For the data's order, new weights and dropout.", min=0, max=2**32 - 1)] = 0

    engine: Annotated[Literal["zero2", "zero3", "fsdp2"] | None, _flag(_MEMORY, "How to shard.", default="zero3")] = (
        None
    )
    config: Annotated[str | None, _flag(_MEMORY, "A DeepSpeed JSON. Flags that are given override it.")] = None
    fuse: Annotated[
        bool | None, _flag(_MEMORY, "--no-fuse trains the stock model.", "--fuse/--no-fuse", default="fuse")
    ] = None
    activations: Annotated[
        str | None, _flag(_MEMORY, "Kept for backward: keep, lean, mlp, layer, offload or fit.", default="lean")
    ] = None
    memory_budget: Annotated[str | None, _flag(_MEMORY, "Such as 70GiB. Implies --activations fit.")] = None

    loss: Annotated[
        Literal["ce", "dpo", "orpo", "simpo", "cpo"], _flag(_LOSS, "Cross-entropy, or a loss on preference pairs.")
    ] = "ce"
    teacher: Annotated[str | None, _flag(_LOSS, "Distil from this model.")] = None
    beta: Annotated[
        float | None, _flag(_LOSS, "The preference loss's or distillation's beta.", min=0, default="the loss's own")
    ] = None
    temperature: Annotated[float | None, _flag(_LOSS, "Of distillation.", min=0, default="1")] = None
    hard_weight: Annotated[
        float | None, _flag(_LOSS, "Cross-entropy's share in distillation.", min=0, max=1, default="0")
    ] = None

    output: Annotated[str, _flag(_OUTPUT, "The run's folder.")] = "runs/train"
    save_every: Annotated[int | None, _flag(_OUTPUT, "Steps between checkpoints.", min=1, default="never")] = None
    keep_checkpoints: Annotated[int, _flag(_OUTPUT, "How many of the newest to keep.", min=1)] = 2
    eval_every: Annotated[int | None, _flag(_OUTPUT, "Steps between evaluations.", min=1, default="at the end")] = None
    resume: Annotated[bool, _flag(_OUTPUT, "Go on from the newest checkpoint, if there is one.", "--resume")] = False
    overwrite: Annotated[bool, _flag(_OUTPUT, "Delete the run that the folder holds.", "--overwrite")] = False

    nproc_per_node: Annotated[int | None, _flag(_RANKS, "Ranks on each node.", min=1, default="one a GPU, or 1")] = None
    nnodes: Annotated[int, _flag(_RANKS, "Nodes; each runs this command.", min=1)] = 1
    node_rank: Annotated[int, _flag(_RANKS, "This node's number, from 0.", min=0)] = 0
    master_addr: Annotated[str | None, _flag(_RANKS, "The address of node 0.")] = None
    master_port: Annotated[int, _flag(_RANKS, "A free port on node 0.", min=1, max=65535)] = 29500

    @property
    def pairs(self) -> bool:
        return self.loss in LOSSES_ON_PAIRS

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value == "" or (isinstance(value, float) and not math.isfinite(value)):
                raise ValueError(f"--{field.name.replace('_', '-')} cannot be {value!r}")
        distilling = self.teacher is not None
        for broken, complaint in (
            (self.resume and self.overwrite, "--resume keeps the run and --overwrite deletes it; give one"),
            (self.lora_rank and not self.lora, "--lora-rank needs --lora"),
            (self.eval_every and not self.eval_data, "--eval-every needs --eval-data"),
            (self.pairs and not self.data, f"--loss {self.loss} needs --data with prompt, chosen and rejected"),
            (self.pairs and distilling, f"--teacher and --loss {self.loss} are different losses; give one"),
            (self.beta is not None and not (self.pairs or distilling), "--beta needs --teacher or a preference --loss"),
            (distilling and (self.beta or 0) > 1, "with --teacher, --beta lies between 0 and 1"),
            (self.pairs and self.beta == 0, f"with --loss {self.loss}, --beta must be above 0"),
            (self.temperature is not None and not distilling, "--temperature needs --teacher"),
            (self.temperature == 0, "--temperature must be above 0"),
            (self.hard_weight is not None and not distilling, "--hard-weight needs --teacher"),
            (self.config and self.engine == "fsdp2", "--config is a DeepSpeed file; leave it out with --engine fsdp2"),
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
