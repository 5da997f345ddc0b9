"""The `train` command."""

import inspect
from typing import Any

import typer

from liger_dist.commands.train.options import Options


def train(**flags: Any) -> None:
    """Fine-tune a causal language model under DeepSpeed, FSDP or no engine. Starts its own ranks."""
    options = Options(**flags)
    # Imported late, so that --help and a bad flag don't wait for transformers.
    from liger_dist.commands.train.launch import launch

    raise typer.Exit(launch(options))


# The flags are written once, as the fields of `Options`.
train.__signature__ = inspect.signature(Options)  # type: ignore[attr-defined]
train.__annotations__ = dict(Options.__annotations__)
