"""The engines that `train` runs and `plan` prices: what the two must agree on."""

from typing import Literal

EngineName = Literal["none", "zero2", "zero3", "fsdp1", "fsdp2"]  # a DeepSpeed JSON may also give zero0 and zero1
# DeepSpeed's default is ten times this: a standing buffer of 1 GB in bf16, whatever the model's size.
REDUCE_BUCKET = 50_000_000


def is_zero(engine: str) -> bool:
    return engine.startswith("zero")


def check_engine(engine: str, ranks: int, qlora: bool, expert_parallel: int) -> None:
    flag = f"--expert-parallel {expert_parallel}"
    if ranks % expert_parallel:
        raise ValueError(f"{flag} must divide the number of ranks, which is {ranks}; change one of the two")
    if expert_parallel > 1 and engine != "fsdp2":
        raise ValueError(f"{flag} runs under fsdp2, and the engine is {engine}; leave it out, or use --engine fsdp2")
    if expert_parallel > 1 and qlora:
        raise ValueError(f"{flag} splits experts at full size; leave it out, or give --lora in place of --qlora")
    if qlora and engine == "zero3":
        raise ValueError("ZeRO-3 cannot shard the 4-bit weights of --qlora; use --engine fsdp2, or ZeRO stage 2")


def runs_plain(engine: str, ranks: int, adapted: bool) -> bool:
    """Whether the model gets no wrapper. For adapters on one rank, FSDP's gathers would only keep the host busy."""
    return engine == "none" or (not is_zero(engine) and adapted and ranks == 1)
