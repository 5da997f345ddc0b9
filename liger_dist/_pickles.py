"""Open a pickled fused model, which is the stock model and its options. Pickles name `reopen`, so it must stay here."""

from typing import Any

from torch import nn

from liger_dist.config import Config
from liger_dist.fuse.apply import apply


def reopen(model: nn.Module, stored: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """`stored` is the model's state, and what `Fusion.options` gave."""
    state, options = stored
    if options["format"] != 1:
        raise ValueError(
            f"this model was pickled in format {options['format']}, by a later liger-dist; upgrade to that"
        )
    model.__setstate__(state)
    config = Config.parse(options["options"])
    if options["liger_flags"] is None:
        apply(model, config)
    else:
        from liger_dist.compat._models import apply_flags

        apply_flags(model, options["liger_flags"], config)
