"""The engines that `train` runs and `plan` prices: what the two must agree on."""

from typing import Literal

EngineName = Literal["none", "zero2", "zero3", "fsdp1", "fsdp2"]  # a DeepSpeed JSON may also give zero0 and zero1
# DeepSpeed's default is ten times this: a standing buffer of 1 GB in bf16, whatever the model's size.
REDUCE_BUCKET = 50_000_000


def is_zero(engine: str) -> bool:
    return engine.startswith("zero")


def check_engine(engine: str, qlora: bool) -> None:
    if qlora and engine == "zero3":
        raise ValueError("ZeRO-3 cannot shard the 4-bit weights of --qlora; use --engine fsdp2, or ZeRO stage 2")


def runs_plain(engine: str, ranks: int, adapted: bool) -> bool:
    """Whether the model gets no wrapper. For adapters on one rank, FSDP's gathers would only keep the host busy."""
    return engine == "none" or (not is_zero(engine) and adapted and ranks == 1)
