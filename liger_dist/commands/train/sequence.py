"""`--sequence-parallel`: DeepSpeed's Ulysses, under ZeRO and FSDP alike. Unlike a ring, it keeps documents apart."""

import copy
import json
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

from liger_dist.commands.train.documents import Verdict
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.peers import join_deepspeed

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def check(options: Options, config: "PreTrainedConfig", verdict: Verdict) -> None:
    size, text = options.sequence_parallel, config.get_text_config()
    if size == 1:
        return
    refusal = f"--sequence-parallel {size} cannot split the sequences of {options.model}"
    if verdict.why_not_split:
        instead = ", and save memory with --activations offload" * (options.fuse is not False)
        raise ValueError(f"{refusal}: {verdict.why_not_split}; leave it out{instead}")
    heads, groups = text.num_attention_heads, getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    sizes = [it for it in range(1, heads + 1) if heads % it == 0 and not (groups % it and it % groups)]
    if size not in sizes:
        raise ValueError(
            f"{refusal}: ranks share out its {heads} heads and {groups} key-value heads; "
            f"give one of {', '.join(map(str, sizes))}"
        )
    rope = json.dumps(getattr(text, "rope_parameters", None), default=str)
    if '"dynamic"' in rope or '"longrope"' in rope:
        raise ValueError(
            f"{refusal}: its RoPE changes with the longest position, which a rank does not see; leave it out"
        )


def register(config: "PreTrainedConfig", size: int) -> ModuleType:
    """Put Ulysses in the place of SDPA, for batches of one row. Returns the groups of ranks, for DeepSpeed."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    join_deepspeed()
    text = copy.deepcopy(config.get_text_config())
    for name, usual in (
        ("head_dim", text.hidden_size // text.num_attention_heads),
        ("num_key_value_heads", text.num_attention_heads),
    ):
        if not getattr(text, name, None):
            setattr(text, name, usual)
    return UlyssesSPAttentionHF.register_with_transformers(SimpleNamespace(config=text), "sdpa", size, 1)
