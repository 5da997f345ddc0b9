"""Write the trained model so that it serves wherever the original did."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from liger_dist.commands.train import models, pretrained
from liger_dist.commands.train.job import Job
from liger_dist.report import say


def export(job: Job, config: Any, weights: dict[str, Tensor], path: Path) -> None:
    """Save through a fresh, stock model: the trained one is sharded, and FSDP2 has renamed its class.

    With --qlora, `weights` are the adapters alone. They are merged into the stored weights, not the 4-bit ones.
    """
    options, dtype = job.options, job.recipe.dtype
    if options.qlora:
        model = models.load(replace(job, options=replace(options, qlora=False, lora=True)), dtype)
    else:
        model = models.outline(job.origin, config, dtype)
    model = models.with_adapters(options, job.origin, model, in_fp32=False)
    if unexpected := model.load_state_dict(weights, strict=not options.qlora, assign=True).unexpected_keys:
        raise RuntimeError(f"the model has no place for the trained {unexpected[0]}")
    model.tie_weights()
    if options.adapted:
        model.save_pretrained(path / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    for parameter in model.parameters():
        if job.recipe.engine == "fsdp2" and parameter.is_floating_point():  # it hands over its master weights
            parameter.data = parameter.data.to(dtype)
    model.save_pretrained(path)
    if not options.random_init and not hasattr(AutoConfig.from_pretrained(options.model), "quantization_config"):
        _add_unloaded(options.model, model, path)
    _write_generation_config(job, config, path)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = job.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(path)
    for file in pretrained.companions(options.model):
        if not (path / file.name).exists() and not (job.chat_template and file.stem == "chat_template"):
            shutil.copyfile(file, path / file.name)


def _write_generation_config(job: Job, config: Any, path: Path) -> None:
    generation = pretrained.generation_config(job.options.model, config)
    stops = pretrained.stop_ids(generation)
    if new := [token for token in job.data.stops if token not in stops]:
        generation.eos_token_id = stops + new
    # Written as it came. `save_pretrained` refuses some that `from_pretrained` accepts, which would lose the run.
    generation.to_json_file(path / "generation_config.json", use_diff=True)


def _add_unloaded(name: str, model: Any, path: Path) -> None:
    """Copy the stored tensors that transformers does not load, such as a head that predicts several tokens."""
    stored, saved = _names(pretrained.weight_files(name)), _names(pretrained.weight_files(str(path)))

    def bare(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.")

    # A stale copy of a tied weight would be loaded in place of the trained one, under whatever prefix it stands.
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    endings = tuple(".".join(key.split(".")[-2:]) for key in tied)
    known = set(map(bare, [*saved, *model.state_dict()]))
    if not (absent := [key for key in stored if bare(key) not in known and not key.endswith(endings)]):
        return
    if set(map(bare, saved)) - set(map(bare, stored)):
        say(f"note: transformers saves some tensors of {name} under other names, or not at all, such as {absent[0]}")
        return
    tensors = {}
    for key in absent:
        with safe_open(stored[key], "pt") as file:
            tensors[key] = file.get_tensor(key)
    added = path / "model-unchanged.safetensors"
    if (whole := path / "model.safetensors").exists():
        save_file(load_file(whole) | tensors, added, {"format": "pt"})
        added.replace(whole)
        return
    save_file(tensors, added, {"format": "pt"})
    index = json.loads((index_file := path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, added.name)
    index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
    index_file.write_text(json.dumps(index, indent=2))


def _names(files: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                found |= dict.fromkeys(file.keys(), path)
    return found
