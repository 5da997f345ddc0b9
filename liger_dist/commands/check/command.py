"""The `check` command."""

from typing import Annotated

import torch
import typer

from liger_dist.config import Config
from liger_dist.engines.deepspeed_json import ENTRY, DeepSpeedJson


def check(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")],
    config: Annotated[str | None, typer.Option(help='A DeepSpeed JSON with a "liger_dist" entry.')] = None,
    seq_len: Annotated[int, typer.Option(help="Tokens in each of the batch's two sequences.", min=4)] = 256,
    fp8: Annotated[bool, typer.Option("--fp8", help="Also print the error that FP8 brings.")] = False,
) -> None:
    """Compare loss, gradients, memory and time with the stock model's on one batch. Exits with 1 on a mismatch."""
    entry, dtype = _settings(config)
    # Imported late, so that --help and a bad config don't wait for transformers.
    from liger_dist.commands.check.verdict import compare

    raise typer.Exit(0 if compare(model, Config.parse(entry, fp8=True) if fp8 else entry, dtype, seq_len) else 1)


def _settings(path: str | None) -> tuple[Config, torch.dtype]:
    """Our options, and the type in which the job computes."""
    if path is None:
        return Config(), torch.bfloat16 if torch.cuda.is_available() else torch.float32
    file = DeepSpeedJson(path)
    if file.entry is None or not file.entry.enabled:
        raise ValueError(f'{path} fuses nothing, so there is nothing to check; give it the entry "{ENTRY}": true')
    _ = file.zero  # which is checked as it is read
    return file.entry, file.dtype
