"""The `check` command."""

from typing import Annotated

import typer


def check(
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")],
    config: Annotated[str | None, typer.Option(help='A DeepSpeed JSON with a "liger_dist" entry.')] = None,
    seq_len: Annotated[int, typer.Option(help="Tokens in each of the batch's two sequences.", min=4)] = 256,
) -> None:
    """Compare loss, gradients, memory and time with the stock model's on one batch. Exits with 1 on a mismatch."""
    # Imported late, so that --help and a bad config don't wait for transformers.
    from liger_dist.commands.check.settings import read_settings

    settings = read_settings(config)
    from liger_dist.commands.check.verdict import compare

    raise typer.Exit(0 if compare(model, *settings, seq_len) else 1)
