"""A stored model, in a folder or on the Hub: its config, its tokenizer and its files."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from liger_dist.commands.train.files import checksums

_KINDS = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt", "*.yaml", "LICENSE*", "NOTICE*")
_OF_THE_WEIGHTS = ("*.index.json", "adapter_config.json", "trainer_state.json")


def open_model(flag: str, name: str, weights: bool) -> tuple[Any, Any]:
    """The config and the tokenizer."""
    folder = Path(name)
    if name.startswith((".", "/", "~")) and not folder.is_dir():
        raise ValueError(f"{flag} {name}: no such folder")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise ValueError(f"{flag} {name}: this folder has no config.json; name the folder that save_pretrained wrote")
    if folder.is_dir() and weights and not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        remedy = "; --random-init starts from new ones" if flag == "--model" else ""
        raise ValueError(f"{flag} {name}: this folder has no weights{remedy}")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub's, the tokenizer library's and the config validator's own kinds
        raise ValueError(f"{flag} {name}: cannot read its config and tokenizer: {error}") from error
    if not _kinds(config):
        raise ValueError(f"{flag} {name}: transformers has no causal language model of type {config.model_type}")
    # Given no files, transformers builds a tokenizer of the model's class that knows only its special tokens.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{flag} {name}: it has no tokenizer; save one beside its config.json")
    return config, tokenizer


def _kinds(config: Any) -> list[str]:
    kinds = list(_KINDS)[: 1 if config.is_encoder_decoder else None]
    return [kind for kind in kinds if type(config) in getattr(transformers, _KINDS[kind], ())]


def auto_class(config: Any) -> Any:
    """The one that builds the class which was saved. The causal one may build only the part that reads text."""
    kinds, saved = _kinds(config), config.architectures or ()
    built = {kind: getattr(transformers, _KINDS[kind])[type(config)].__name__ for kind in kinds}
    return getattr(transformers, next((kind for kind in kinds if built[kind] in saved), kinds[0]))


def generation_config(name: str, config: Any) -> Any:
    with suppress(OSError):
        return GenerationConfig.from_pretrained(name)
    return GenerationConfig.from_model_config(config)


def stop_ids(generation: Any) -> list[int]:
    ids = generation.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def weight_files(name: str) -> list[Path]:
    """Those that `from_pretrained` reads. They are downloaded if need be."""
    causes = []
    for whole in ("model.safetensors", "pytorch_model.bin"):
        try:
            return [Path(cached_file(name, whole))]
        except OSError as error:
            causes.append(error)
        try:
            index = json.loads(Path(cached_file(name, f"{whole}.index.json")).read_text())
        except OSError:
            continue
        return [Path(cached_file(name, shard)) for shard in sorted(set(index["weight_map"].values()))]
    raise ValueError(f"cannot find the weights of {name}: {causes[0]}")


def fingerprint(name: str, weights: bool) -> str:
    """Of what the model computes, wherever it is kept."""
    settings = json.loads(Path(cached_file(name, "config.json")).read_text())
    for key in ("transformers_version", "_name_or_path"):
        settings.pop(key, None)
    content = json.dumps([settings, checksums(weight_files(name)) if weights else None], sort_keys=True)
    return f"(config{' and weights' * weights} with digest {sha256(content.encode()).hexdigest()[:16]})"


def companions(name: str) -> list[Path]:
    """The small files beside the weights, such as a processor's settings."""
    folder = Path(name)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(cached_file(name, "config.json")).parent
        with suppress(OSError):  # with no network, those that the cache has
            snapshot_download(name, revision=folder.name, allow_patterns=list(_COMPANIONS), ignore_patterns="*/*")
    found = {path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in found if not any(map(path.match, _OF_THE_WEIGHTS)))
