"""Turn the trained weights into a stock model that serves wherever the original did."""

import copy
import shutil
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from liger_dist._internals.conversions import adopt_names, as_stored
from liger_dist.commands import quantised, stored
from liger_dist.commands.models import untie
from liger_dist.commands.train import models, pretrained
from liger_dist.commands.train.job import Job
from liger_dist.ops._packed import Packed
from liger_dist.report import say

Weights = dict[str, Tensor]  # by the names of the trained model. Tied ones are one object.


class Export:
    """Made before the first step. It takes from the model's folder all that it can now, since that may change or go.

    The trained model is sharded, and FSDP2 has renamed its class, so the weights are saved through an outline.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._files = job, Path(job.scratch, "export")
        self._dtypes: dict[str, torch.dtype] = {}  # that `from_pretrained` gives the parameters
        source = {} if job.options.random_init else stored.tensors(job.model.base)
        self._stamps, self._tried = self._stamp(), False
        self._settings = pretrained.quantisation_of(job.model)
        self._kept = models.keeps_stored_form(job)
        model = models.outline(job.origin, pretrained.config_of(job.model), job.recipe.dtype)
        self._unloaded = stored.values(job.model.base, self._unloaded_keys(model, source))
        # A vision tower that the files lack stays random. Saved, it would pass for a trained one.
        self._omitted = set(job.model.absent) & dict(model.named_parameters()).keys()
        self._omitted -= set(pretrained.missing_weights(job.model, model))
        self._outline = models.with_adapters(job.options, job.origin, model, False, job.model)
        shutil.rmtree(self._files, ignore_errors=True)
        self._write_small_files()

    def try_without_weights(self, adapter: Weights, weights: Weights) -> int:
        """Go through the export with weights on `meta`, and load the result back. Returns the bytes that it takes."""
        folder, size = self._files / "trial", 0

        def tokens(tensors: Weights) -> Weights:
            nonlocal size
            size += sum(tensor.nbytes for tensor in tensors.values())
            return {name: torch.zeros(1, 1) for name in tensors}

        if self._job.options.adapted:
            self.write_adapter(tokens(adapter), folder / "adapter")
        model, tensors = self.merged(weights)
        self.write_model(model, tokens(tensors), folder)
        config = type(model.config).from_pretrained(folder)
        tensors = {name: torch.empty_like(it, device="meta") for name, it in tensors.items()}
        loaded, absent = stored.dry_load(model, config, tensors, self._job.recipe.dtype)
        if lost := set(absent) - self._omitted:
            raise ValueError(f"transformers would not find {min(lost)} in it")
        shutil.rmtree(folder)
        self._dtypes = {name: it.dtype for name, it in loaded.named_parameters(remove_duplicate=False)}
        self._tried = True
        return size

    def dtype_of(self, name: str) -> torch.dtype | None:
        """The dtype in which to gather a weight, if it is known. FSDP hands over its master weights."""
        return self._dtypes.get(name)

    def write_adapter(self, weights: Weights, path: Path) -> None:
        job, model = self._job, self._outline
        base = str(Path(job.model.base).resolve()) if Path(job.model.base).is_dir() else job.model.base
        # Weights that were drawn for the run are in no folder. PEFT would fill in None.
        model.active_peft_config.base_model_name_or_path = "" if job.options.random_init else base
        model.save_pretrained(path, state_dict=weights, save_embedding_layers=bool(job.model.embeddings))
        shutil.copytree(self._files / "tokenizer", path, dirs_exist_ok=True)

    def write_model(self, model: PreTrainedModel, tensors: Weights, path: Path) -> None:
        # `save_pretrained` refuses some generation configs that `from_pretrained` accepts. Ours is a small file.
        model.generation_config = GenerationConfig()
        model.save_pretrained(path, state_dict=dict(tensors), save_original_format=False)
        for folder in ("side-files", "tokenizer"):
            shutil.copytree(self._files / folder, path, dirs_exist_ok=True)

    def merged(self, weights: Weights) -> tuple[PreTrainedModel, Weights]:
        """The arguments of `write_model`. This empties `weights`, so that the host does not hold two copies."""
        model = copy.deepcopy(self._outline)
        if differing := weights.keys() ^ model.state_dict().keys():
            raise ValueError(f"the model that was loaded and its config disagree on {min(differing)}")
        _assign(model, weights, self._unpacker(model, weights))
        weights.clear()
        if self._job.options.adapted:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")
                model = model.merge_and_unload()
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self._dtypes.get(name, self._job.recipe.dtype))
        tensors = {name: it.detach() for name, it in _untied_weights(model).items() if name not in self._omitted}
        tensors = as_stored(model, tensors)
        model.to("meta")
        for name, tensor in tensors.items():  # `save_pretrained` would copy the parts of a stack all at once
            tensors[name] = tensor.clone() if tensor.nbytes < tensor.untyped_storage().nbytes() else tensor
        return model, self._unloaded | tensors

    def _unpacker(self, model: PreTrainedModel, weights: Weights) -> Callable[[str, Tensor], Tensor]:
        """Weights that --qlora has rounded to 4 bits are exported as they were stored, and others as they ran."""
        job, source = self._job, {}
        packed = [it for it in weights.values() if quantised.is_packed(it)]
        if self._kept:  # bitsandbytes stores experts at full size
            packed = [it for it in packed if isinstance(it, Packed) and self._settings.get("load_in_4bit")]
        rounded = self._tried and bool(packed)
        if rounded and self._stamp() == self._stamps:
            source = models.at_full_size(job.origin, job.model, job.recipe.dtype, use_kernels=False).state_dict()
        elif rounded:
            say(f"note: the files of {job.model.base} have changed, so the adapter is merged into their 4-bit copy")

        def unpacked(name: str, weight: Tensor) -> Tensor:
            if not quantised.is_packed(weight):
                return weight
            if not self._tried:
                return torch.empty_like(model.get_parameter(name))
            if (original := source.get(name.removeprefix("base_model.model.").replace(".base_layer", ""))) is not None:
                return original
            return quantised.full_size(weight, model.get_submodule(name.rpartition(".")[0])).cpu()

        return unpacked

    def _stamp(self) -> list[tuple[int, int]] | None:
        try:
            files = stored.weight_files(self._job.model.base) if self._job.options.qlora else []
            return [(it.st_size, it.st_mtime_ns) for it in map(Path.stat, files)]
        except OSError:
            return None

    def _unloaded_keys(self, model: PreTrainedModel, source: Weights) -> list[str]:
        """The names of the stored tensors that transformers skips, such as a multi-token prediction head's."""
        known, modules = model.state_dict().keys(), dict(model.named_modules())

        def is_weight_metadata(name: str) -> bool:
            """Whether the key is a weight's metadata, such as the scales of a quantised weight."""
            if name.removeprefix(f"{model.base_model_prefix}.") == name and name.partition(".")[0] not in modules:
                name = f"{model.base_model_prefix}.{name}"
            while name and name not in modules:
                name = name.rpartition(".")[0]
            return any(it.ndim > 1 for it in modules[name].parameters(recurse=False))

        names = adopt_names(model, source) if source else {}
        return [key for key, it in names.items() if it not in known and not (self._settings and is_weight_metadata(it))]

    def _write_small_files(self) -> None:
        job, folder = self._job, self._files / "tokenizer"
        tokenizer = pretrained.tokenizer_of(job.model)
        tokenizer.chat_template = job.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        generation = pretrained.generation_config(job.model)
        stops = pretrained.stop_ids(generation)
        if new := [token for token in job.data.stops if token not in stops]:
            generation.eos_token_id = stops + new
        generation.to_json_file(folder / "generation_config.json", use_diff=True)
        replaced = job.chat_template or pretrained.source_of(job.model, "tokenizer_config.json") != job.model.base
        (self._files / "side-files").mkdir()
        for file in pretrained.side_files(job.model):
            if not (replaced and file.stem == "chat_template"):
                shutil.copyfile(file, self._files / "side-files" / file.name)


def _assign(model: nn.Module, weights: Weights, unpacked: Callable[[str, Tensor], Tensor]) -> None:
    """Weights are tied as they were in training. One under an adapter gets a copy, which the merge will change."""
    uses, parameters = Counter(map(id, weights.values())), dict[int, nn.Parameter]()
    for name, place in model.state_dict(keep_vars=True).items():
        (path, _, own), tensor = name.rpartition("."), unpacked(name, weights[name])
        if tensor.shape != place.shape:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, and the config gives {tuple(place.shape)}")
        if isinstance(place, nn.Parameter) and ".base_layer." in name:
            tensor = nn.Parameter(tensor.clone() if uses[id(weights[name])] > 1 else tensor, requires_grad=False)
        elif isinstance(place, nn.Parameter):
            tensor = parameters.setdefault(id(weights[name]), nn.Parameter(tensor, requires_grad=False))
        setattr(model.get_submodule(path), own, tensor)


def _untied_weights(model: PreTrainedModel) -> Weights:
    """The state dict without the weights that loading will tie. The config ties none, unless all of them are tied."""
    entries, ties = model.state_dict(keep_vars=True), model.get_expanded_tied_weights_keys(all_submodels=True)
    if any(entries[name] is not entries[source] for name, source in ties.items()):
        untie(model.config)
        ties = {}
    weights, seen = {}, set()
    for name, tensor in entries.items():
        if name not in ties:
            weights[name] = tensor.clone() if id(tensor) in seen else tensor
            seen.add(id(tensor))
    return weights
