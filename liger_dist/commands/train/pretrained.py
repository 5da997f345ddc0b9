"""A stored model, in a folder or on the Hub: its config, its tokenizer and its files."""

import json
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from liger_dist.commands import quantised, stored
from liger_dist.commands.models import AutoClass, language_class, text_path, untie
from liger_dist.commands.train import saved_adapter
from liger_dist.commands.train.files import checksums
from liger_dist.commands.train.job import Stored

_SIDE_FILES = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt", "*.yaml", "LICENSE*", "NOTICE*")
_OF_THE_WEIGHTS = ("config.json", "*.index.json", ADAPTER_CONFIG_NAME, "trainer_state.json", "checkpoint.json")
_OF_QUANTISATION = ("*quant*.json", "recipe.yaml")  # a server would take these to describe the final model


def open_model(flag: str, name: str, weights: bool) -> tuple[Stored, PreTrainedTokenizerBase]:
    """The model as far as its config tells, and its tokenizer. `name` may be an adapter's."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"{flag} {name}: no such folder")
    model = Stored(name)
    if (settings := stored.adapter_settings(name)) is not None:
        if find_spec("peft") is None:
            raise ValueError(f"{flag} {name} is an adapter, which needs peft: pip install 'liger-dist[lora]'")
        if any(Path(name).glob("model*.safetensors")):
            raise ValueError(f"{flag} {name} holds a model and an adapter; move the adapter_* files to another folder")
        model = Stored(saved_adapter.base_of(flag, name, settings), adapter=name)
        name = f"{name}, an adapter for {model.base}"
    folder = Path(model.base)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise ValueError(f"{flag} {name}: this folder has no config.json; name the folder that save_pretrained wrote")
    if folder.is_dir() and weights and not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        remedy = "; --random-init starts from new ones" if flag == "--model" and not model.adapter else ""
        raise ValueError(f"{flag} {name}: this folder has no weights{remedy}")
    try:
        config, tokenizer = stored_config(model), tokenizer_of(model)
    except Exception as error:  # the Hub's, the tokenizer library's and the config validator's own kinds
        raise ValueError(f"{flag} {name}: cannot read its config and tokenizer: {error}") from error
    if language_class(config) is None:
        raise ValueError(f"{flag} {name}: transformers has no causal language model of type {config.model_type}")
    # Given no files, transformers builds a tokenizer of the model's class that knows only its special tokens.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{flag} {name}: it has no tokenizer; save one beside its config.json")
    return model, tokenizer


def with_file_facts(flag: str, model: Stored, outline: PreTrainedModel) -> Stored:
    """Add to `model` what its stored weights show. `outline` is built from its base model's config."""
    tensors, config = stored.tensors(model.base), stored_config(model)
    model = replace(model, untied=stored.has_own_copies(model.base, outline, tensors))
    if quantised.settings_of(config):  # its tensors have other names and shapes. Loading it shows what is missing.
        return model
    try:
        absent = stored.dry_load(outline, stored_config(model), tensors, outline.dtype)[1]
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{flag} {model.base}: {error}") from error
    return replace(model, absent=absent)


def missing_weights(model: Stored, built: PreTrainedModel) -> list[str]:
    """The parameters that text reaches and the files do not have, which `from_pretrained` draws at random."""
    reached = set(text_path(built).parameters())
    return [name for name, parameter in built.named_parameters() if name in model.absent and parameter in reached]


def stored_config(model: Stored) -> PreTrainedConfig:
    """The config with which the base model's files are loaded."""
    config = AutoConfig.from_pretrained(model.base, trust_remote_code=False)
    if model.untied:
        untie(config)
    return config


def quantisation_of(model: Stored) -> quantised.Settings:
    """The `quantization_config` of the stored files. It is empty if they are not quantised."""
    return quantised.settings_of(stored_config(model)) or {}


def config_of(model: Stored) -> PreTrainedConfig:
    """The config of the model as it is loaded, and as it is exported."""
    config = quantised.without_quantisation(stored_config(model))
    if model.embeddings:
        config.get_text_config().vocab_size = model.embeddings
    return config


def auto_class(config: PreTrainedConfig) -> AutoClass:
    kind = language_class(config)
    assert kind is not None  # `open_model` has refused any other
    return kind


def source_of(model: Stored, file: str) -> str:
    """The adapter if it has this file, and otherwise its base model."""
    with suppress(OSError):
        if model.adapter and cached_file(model.adapter, file):
            return model.adapter
    return model.base


def tokenizer_of(model: Stored) -> PreTrainedTokenizerBase:
    config = AutoConfig.from_pretrained(model.base, trust_remote_code=False)
    return AutoTokenizer.from_pretrained(
        source_of(model, "tokenizer_config.json"), config=config, trust_remote_code=False
    )


def generation_config(model: Stored) -> GenerationConfig:
    with suppress(OSError):
        return GenerationConfig.from_pretrained(source_of(model, "generation_config.json"))
    return GenerationConfig.from_model_config(config_of(model))


def stop_ids(generation: GenerationConfig) -> list[int]:
    ids = generation.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def fingerprint(model: Stored, weights: bool) -> str:
    """A hash of what the model computes, which does not depend on where it is kept."""
    settings = json.loads(Path(cached_file(model.base, "config.json")).read_bytes())
    for key in ("transformers_version", "_name_or_path"):
        settings.pop(key, None)
    parts = [settings, checksums(stored.weight_files(model.base)) if weights else None]
    parts += [saved_adapter.fingerprint(model.adapter)] if model.adapter else []
    content = json.dumps(parts, sort_keys=True)
    return f"(config{' and weights' * weights} with digest {sha256(content.encode()).hexdigest()[:16]})"


def side_files(model: Stored) -> list[Path]:
    """The small files beside the base model's weights, such as a processor's settings."""
    folder = Path(model.base)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(cached_file(model.base, "config.json")).parent
        with suppress(OSError):  # with no network, those that the cache has
            snapshot_download(model.base, revision=folder.name, allow_patterns=list(_SIDE_FILES), ignore_patterns="*/*")
    stale = _OF_THE_WEIGHTS + _OF_QUANTISATION * bool(quantisation_of(model))
    found = {path for pattern in _SIDE_FILES for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in found if not any(map(path.match, stale)))
