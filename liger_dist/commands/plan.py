"""The `plan` command."""

from dataclasses import replace
from typing import Annotated, Literal

import typer

from liger_dist.commands.engines import EngineName, check_engine
from liger_dist.config import Config, parse_bytes


def plan(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder. Only its config is read.")],
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence.", min=1)],
    gpus: Annotated[int, typer.Option(help="Ranks that share the model.", min=1)] = 1,
    gpu_memory: Annotated[str, typer.Option(help="Of each GPU, with its unit.")] = "80GiB",
    engine: Annotated[
        EngineName | None,
        typer.Option(
            help="How the model is sharded.",
            show_default="none on one GPU, zero3 on more; fsdp2 with --qlora or --expert-parallel",
        ),
    ] = None,
    config: Annotated[str | None, typer.Option(help="A DeepSpeed JSON, in place of --engine.")] = None,
    micro_batch_size: Annotated[
        int | None, typer.Option(help="Sequences in one forward of one rank.", min=1, show_default="1")
    ] = None,
    sequence_parallel: Annotated[
        int | None, typer.Option(help="Ranks that share each sequence, through Ulysses.", min=1, show_default="1")
    ] = None,
    expert_parallel: Annotated[int, typer.Option(help="Ranks that split each layer's experts.", min=1)] = 1,
    accumulate: Annotated[bool, typer.Option("--accumulate", help="A step has more than one forward.")] = False,
    padded: Annotated[bool, typer.Option("--padded", help="Batches have padding, and so a mask.")] = False,
    lora: Annotated[bool, typer.Option("--lora", help="Train adapters on experts and linear layers.")] = False,
    qlora: Annotated[
        bool, typer.Option("--qlora", help="--lora, with the frozen layers and experts in 4 bits.")
    ] = False,
    lora_rank: Annotated[int | None, typer.Option(help="The adapters' rank.", min=1, show_default="16")] = None,
    optimizer: Annotated[
        Literal["adamw", "adamw-bf16", "adamw-8bit", "adafactor", "muon"] | None,
        typer.Option(help="The optimizer of your script.", show_default="that of --config, or adamw"),
    ] = None,
    compact_optimizer: Annotated[
        bool, typer.Option("--compact-optimizer", help="AdamW in 7 bytes a parameter.")
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="The layers' GEMMs run in FP8.")] = False,
) -> None:
    """Estimate the memory of a training step at each activation level, from a model's config and with no GPU."""
    try:
        memory = parse_bytes(gpu_memory)
    except ValueError as error:
        raise ValueError(f"--gpu-memory: {error}") from None
    if engine == "none" and gpus > 1:
        raise ValueError(f"--engine none runs on one GPU, not {gpus}; choose zero2, zero3, fsdp1 or fsdp2")
    lora = lora or qlora
    if lora_rank is not None and not lora:
        raise ValueError("--lora-rank does nothing without --lora; add that, or drop the rank")
    # Imported late, so that --help and a bad flag don't wait for transformers.
    from liger_dist.commands import plan_table as table

    engine = engine or ("fsdp2" if (qlora or expert_parallel > 1) and not config else None)
    job = table.PlannedJob.of(engine, config, gpus, micro_batch_size, accumulate, sequence_parallel)
    job = replace(job, qlora=qlora, experts=expert_parallel)
    check_engine(job.name, gpus, qlora, expert_parallel)
    job = job.with_optimizer(optimizer, compact_optimizer, lora)
    job = replace(job, entry=Config.parse(job.entry, fp8=True)) if fp8 else job
    text, fits = table.report(model, (lora_rank or 16) * lora, job, seq_len, padded, memory)
    print(text)
    raise typer.Exit(0 if fits else 1)
