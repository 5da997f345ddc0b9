"""Whether a model can take rows as the documents of one sequence.

A narrow copy with random weights shows this before a rank starts. The answer can also depend on the card, the precision
and the loaded model, so the ranks check again that joined rows need no dense mask.
"""

import copy
import io
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import liger_dist
from liger_dist._internals.transformers import supports_sdpa
from liger_dist.commands.profiling import quiet_profile
from liger_dist.commands.train import models, noise
from liger_dist.commands.train.job import Origin, TrainingRecipe
from liger_dist.commands.train.options import Options
from liger_dist.config import JsonObject
from liger_dist.fuse.apply import report_of
from liger_dist.fuse.document_rows import AS_ROWS
from liger_dist.fuse.trunk import DOCUMENTS_MIX
from liger_dist.report import say

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_VOCABULARY, _LENGTHS, _MOST_PARAMETERS = 128, (6, 13), 100_000_000
_CARRIES = "it carries state from one document into the next"
_WIDTHS = re.compile(r"intermediate_size|ffn_dim|n_inner")
_TOWERS = re.compile(r"(out_)?hidden_size|intermediate_size")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts")
_RECURRENT_HEADS = re.compile(r"linear_num_(key_|value_)?heads|mamba_num_heads|n_groups")
# Windows and the like have no effect on a short sequence, so they are made smaller than the sample.
_REACHES = re.compile(r"sliding_window|window_size|attention_chunk_size|floor_scale|index_topk")


class Verdict(NamedTuple):
    """Why rows cannot be joined as documents, for three rising demands. None means that they can."""

    why_not_exact: str | None  # a document must give the result of that row alone
    why_not_fast: str | None  # attention must also cost no more than it does on the rows
    why_not_split: str | None  # for sequence parallelism, the loss must follow `shift_labels` and attention be SDPA


def note_layout(name: str, reason: str, packs: bool) -> None:
    if packs:
        say(f"note: each pack is a row with a mask of its own, since {name} attends within no documents: {reason}")
    else:
        say(f"note: rows are padded, since {name} cannot take them as documents of one sequence: {reason}")


def builds_dense_mask(forward: Callable[[], object], tokens: int) -> bool:
    """Whether a forward on one row of so many tokens uses a mask or scores of `tokens` by `tokens`.

    The profiler sees that, and unlike a hook or a dispatch mode it changes nothing about which code runs.
    """
    forward()  # the first call probes the model, on tensors of other kinds
    with quiet_profile(record_shapes=True) as profile:
        forward()
    return any(shape[-2:] == [tokens, tokens] for it in profile.kineto_results.events() for shape in it.shapes())


def why_dense(model: nn.Module) -> str:
    """Why attention builds a dense mask, in the words of the model's report if that gives a reason."""
    notes = report.notes if (report := report_of(model)) else []
    reasons = (note.partition("has no effect: ")[2] for note in notes if '"attention" has no effect' in note)
    return next((it.partition("; ")[0] for it in reasons if it), "attention would need a mask of all tokens squared")


def is_recurrent(model: nn.Module) -> bool:
    """Whether its language model has a convolution along the tokens, as each recurrent layer has."""
    outermost: Any = next(it for it in model.modules() if hasattr(type(it), "config_class"))
    return any(isinstance(module, nn.Conv1d) for module in outermost.get_decoder().modules())


def why_mixed(model: nn.Module) -> str | None:
    """Why the documents of its last call have not been kept apart within one sequence, if they have not."""
    notes = report.notes if (report := report_of(model)) else []
    found = (note for note in notes if note.startswith((DOCUMENTS_MIX, AS_ROWS)))
    return next((note.partition(": ")[2].partition("; ")[0].rstrip(".") for note in found), None)


def _fusion_of(recipe: TrainingRecipe) -> JsonObject:
    return {key: it for key, it in recipe.fusion.items() if key not in ("activations", "memory_budget", "strict")}


def examine(options: Options, origin: Origin, config: "PreTrainedConfig", recipe: TrainingRecipe) -> Verdict:
    try:
        with torch.random.fork_rng([]), redirect_stderr(io.StringIO()):  # the copy's notes are not the run's
            torch.manual_seed(0)
            if not is_recurrent(models.outline(origin, config, torch.float32)):
                return _examine(_narrow_copy(origin, config), options, recipe)
            # Only our own code keeps its documents apart, and then in one sequence. No rank can take a part of that.
            liger_dist.apply(model := _narrow_copy(origin, config), _fusion_of(recipe))
            reason = _examine(model, options, recipe).why_not_fast or why_mixed(model)
            return Verdict(reason, reason, "it carries state along the sequence")
    except Exception as error:  # an unusual model may fail in any way, and can still be trained on padded rows
        return Verdict(
            *[f"a small copy of it fails on them ({type(error).__name__}: {' '.join(str(error).split())[:80]})"] * 3
        )


def _examine(model: "PreTrainedModel", options: Options, recipe: TrainingRecipe) -> Verdict:
    tokens = torch.arange(3, 3 + sum(_LENGTHS))[None]
    positions = torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    first, inputs = _LENGTHS[0], {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    logits = model.eval()(**inputs).logits
    alone = model(input_ids=tokens[:, first:], use_cache=False).logits
    # However weak a leak is, it gives the first document's embeddings a gradient that is not zero.
    (gradient,) = torch.autograd.grad(logits[:, first:].square().sum(), model.get_input_embeddings().weight)
    if gradient[tokens[0, :first]].any():
        return Verdict(*[_CARRIES] * 3)
    if (logits[:, first:] - alone).norm() > 1e-4 * alone.norm():
        return Verdict(*["it treats a document differently further into a sequence"] * 3)

    # Any labels that are not the next tokens will do.
    targets = tokens.flip(1)
    loss = model(**inputs, labels=targets, shift_labels=targets, num_items_in_batch=5).loss
    shifted = None
    if not torch.allclose(5 * loss, F.cross_entropy(logits[0], targets[0], reduction="sum"), rtol=1e-4):
        shifted = "its loss is more than a sum over `shift_labels`"
    elif not supports_sdpa(model):
        shifted = "it does not attend through SDPA"

    fast, fusion = None, _fusion_of(recipe)
    if not all(fusion.get(key, True) for key in ("enabled", "attention", "unpad")):
        fast = 'fusing, "attention" or "unpad" is off'
    else:
        liger_dist.apply(model.train(), fusion)
        if options.pairs:
            noise.disable_noise(model, lambda: model(**inputs).logits)
        if builds_dense_mask(lambda: model(**inputs, labels=tokens), sum(_LENGTHS)):
            fast = why_dense(model)
    return Verdict(None, fast, fast or shifted)


def _narrow_copy(origin: Origin, config: "PreTrainedConfig") -> "PreTrainedModel":
    """Build a narrow copy of the model, which keeps all its layers and the size of its heads."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    heads, full_width = text.num_attention_heads, text.hidden_size
    width = 2 * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    if getattr(text, "num_key_value_heads", None):
        text.num_key_value_heads = 2 if text.num_key_value_heads == heads else 1
    text.num_attention_heads, text.hidden_size, text.initializer_range = 2, width, width**-0.5
    if getattr(text, "mamba_n_heads", None) and not getattr(text, "mamba_d_ssm", None):  # they make up its width
        text.mamba_n_heads = text.mamba_n_heads * width // full_width
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        for key, value in list(vars(part or config).items()):
            if (smaller := _smaller(key, value, part is text)) is not None:
                setattr(part, key, smaller)
    if "llama_4_scaling_beta" in (getattr(text, "rope_parameters", None) or ()):
        text.rope_parameters["original_max_position_embeddings"] = 4
    if sum(it.numel() for it in models.outline(origin, config, torch.float32).parameters()) > _MOST_PARAMETERS:
        raise ValueError("it cannot be made small")
    return origin.rules.auto_class(config).from_config(config, dtype=torch.float32)


def _smaller(key: str, value: Any, of_text: bool) -> Any:
    if key == "tie_word_embeddings":
        return False
    if type(value) is not int or value <= 0:
        return None
    if key.endswith(("_token_id", "_token_index")):
        return _VOCABULARY - 1
    if key.startswith("vocab_size"):
        return _VOCABULARY
    if not of_text:
        return (
            1
            if key in ("num_hidden_layers", "depth")
            else value // 8
            if _TOWERS.fullmatch(key) and value > 512
            else None
        )
    if _RECURRENT_HEADS.fullmatch(key):
        return min(value, 2)
    if _EXPERTS.fullmatch(key):
        return min(value, 32)
    return 16 if _WIDTHS.search(key) else 4 if _REACHES.fullmatch(key) else None
