"""A LoRA adapter that PEFT has saved, as the `--model` of a run or as its `--teacher`."""

import re
import warnings
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel

from liger_dist.commands import adapters
from liger_dist.commands.stored import adapter_settings
from liger_dist.commands.train.options import Options, flag
from liger_dist.config import JsonObject

if TYPE_CHECKING:
    from peft import PeftModel

_MERGE = "merge it with PEFT's `merge_and_unload`, and name the result"
_OWN_WEIGHT = r"(?<!lora_[AB])\.weight$"
_HARMLESS = (True, False, "gaussian", "eva", "orthogonal")  # ways to start an adapter that leave its base model alone


def base_of(given: str, name: str, settings: JsonObject) -> str:
    """The base model of the adapter `name`, which the flag `given` names. Refuses an adapter that cannot be used."""
    if settings.get("peft_type") != "LORA":
        raise ValueError(f"{given} {name} is an adapter of type {settings.get('peft_type')}, and not LoRA; {_MERGE}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise ValueError(f"{given} {name} is an adapter for {settings['task_type']}; name one of a language model")
    if (start := settings.get("init_lora_weights", True)) not in _HARMLESS:
        raise ValueError(f'{given} {name} began with "{start}", which rewrites its base model; {_MERGE}')
    base, remedy = (
        settings.get("base_model_name_or_path"),
        f'set "base_model_name_or_path" in {name}/adapter_config.json',
    )
    if not base or not isinstance(base, str):
        raise ValueError(f"{given} {name} is an adapter that names no base model; {remedy}")
    if base.startswith((".", "/", "~")) and not Path(base).is_dir():
        raise ValueError(f"{given} {name} is an adapter for {base}, and there is no such folder; {remedy}")
    if adapter_settings(base) is not None:
        raise ValueError(f"{given} {name} is an adapter for {base}, which is an adapter too; {remedy}")
    if settings.get("revision") and not Path(base).is_dir():
        from huggingface_hub import snapshot_download

        return snapshot_download(base, revision=settings["revision"], ignore_patterns="*/*")
    return base


def resolved(options: Options) -> Options:
    """The flags of a run that goes on from the adapter `--model`. Its shape is its own, whatever the defaults are."""
    settings: Any = adapter_settings(options.model)
    if options.random_init:
        raise ValueError(f"--model {options.model} is an adapter for stored weights; leave out --random-init")
    targets = settings.get("target_modules") or []
    own = {
        "lora_rank": (options.lora_rank, settings.get("r")),
        "lora_alpha": (options.lora_alpha, settings.get("lora_alpha")),
        "lora_targets": (options.targets or None, [targets] if isinstance(targets, str) else sorted(targets)),
    }
    for name, (given, saved) in own.items():
        if given not in (None, saved):
            raise ValueError(
                f"the adapter {options.model} has {flag(name)} {saved}, not {given}; leave that flag out to go on with "
                "it, or name the merged model to start a new adapter"
            )
    return replace(options, lora=True, lora_rank=None, lora_alpha=None, lora_targets=None)


def tensors(name: str) -> dict[str, Tensor]:
    from peft import load_peft_weights

    try:
        return load_peft_weights(name, device="cpu")
    except Exception as error:  # the Hub's, safetensors' and pickle's own kinds
        raise ValueError(f"cannot read the weights of the adapter {name} ({error}); restore them") from error


def embedding_rows(name: str, model: PreTrainedModel) -> int | None:
    """The rows of the adapter's own embedding or head, if it has one. PEFT saves those when tokens were added."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = tuple(f"base_model.model.{path}." for path, module in model.named_modules() if module in ends)
    held = (it for key, it in tensors(name).items() if key.startswith(paths) and re.search(_OWN_WEIGHT, key))
    return next(map(len, held), None)


def fingerprint(name: str) -> list[object]:
    settings = adapter_settings(name) or {}
    places = ("base_model_name_or_path", "revision", "peft_version")
    digest = sha256(save({key: it.contiguous().clone() for key, it in tensors(name).items()})).hexdigest()
    return [{key: it for key, it in settings.items() if key not in places}, digest]


def needs_whole_weights(name: str) -> bool:
    """Whether it has more than low-rank factors: whole layers or biases to put in place, or DoRA's magnitudes."""
    return not all(re.search(r"\.lora_(embedding_)?[AB]", key) for key in tensors(name))


def attach(model: PreTrainedModel, name: str, in_fp32: bool, dropout: float | None) -> "PeftModel":
    """To be trained further. On an outline this only checks that it fits."""
    from peft import LoraConfig, set_peft_model_state_dict

    settings = (adapter_settings(name) or {}) | ({} if dropout is None else {"lora_dropout": dropout})
    settings |= {"inference_mode": False, "task_type": "CAUSAL_LM", "init_lora_weights": True}
    try:
        adapted = adapters.attach(model, LoraConfig.from_peft_type(**settings), in_fp32)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            found = set_peft_model_state_dict(adapted, tensors(name))
        # PEFT saves a layer that is trained whole a second time if it is an embedding, and never reads that.
        for key in (key for key in found.unexpected_keys if ".modules_to_save." not in key):
            raise ValueError(f"that has no place for {key}")
        for key in (key for key in found.missing_keys if "lora_" in key):
            raise ValueError(f"it lacks {key}")
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"the adapter {name} does not fit its base model: {cause}; check its adapter_config.json, and the base "
            "model that this names"
        ) from error
    return adapted
