"""A stored model's weights, and what they show that its config does not. Few of their values are read."""

import copy
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import ADAPTER_CONFIG_NAME, cached_file

from liger_dist._internals.conversions import adopt_names


def adapter_settings(name: str) -> dict[str, object] | None:
    """The `adapter_config.json` of a folder or a repository that has one."""
    try:
        path = Path(cached_file(name, ADAPTER_CONFIG_NAME))
    except (OSError, ValueError):
        return None
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); restore it") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold one object, {{...}}; restore it")
    return settings


def whole_config(name: str) -> PreTrainedConfig:
    """Read a model's config, for the commands that take a whole model and no adapter."""
    if (settings := adapter_settings(name)) is not None:
        base = settings.get("base_model_name_or_path") or "the model that it was trained on"
        raise ValueError(f"--model {name} is an adapter; name its base model, {base}")
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def weight_files(name: str) -> list[Path]:
    """The files that `from_pretrained` reads. They are downloaded if need be."""
    causes = []
    for whole in ("model.safetensors", "pytorch_model.bin"):
        try:
            return [Path(cached_file(name, whole))]
        except OSError as error:
            causes.append(error)
        try:
            index = json.loads(Path(cached_file(name, f"{whole}.index.json")).read_bytes())
        except OSError:
            continue
        return [Path(cached_file(name, shard)) for shard in sorted(set(index["weight_map"].values()))]
    raise OSError(f"cannot find the weights of {name}: {causes[0]}")


def tensors(name: str) -> dict[str, Tensor]:
    """The stored tensors by their stored names, on the meta device."""
    found: dict[str, Tensor] = {}
    for path in weight_files(name):
        try:
            found |= load_state_dict(str(path), map_location="meta")
        except Exception as error:  # safetensors', pickle's and torch's own kinds
            raise OSError(f"cannot read {path} ({error}); restore it, or download it again") from error
    return found


def values(name: str, keys: Collection[str]) -> dict[str, Tensor]:
    """Some of those tensors, mapped into memory from their files."""
    found: dict[str, Tensor] = {}
    for path in weight_files(name) if keys else ():
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                found |= {key: file.get_tensor(key) for key in set(file.keys()).intersection(keys)}
        else:
            found |= {key: tensor for key, tensor in load_state_dict(str(path)).items() if key in keys}
    return found


def has_own_copies(name: str, outline: PreTrainedModel, stored: Iterable[str]) -> bool:
    """Whether two weights that the config ties are both stored, and differ, as merging tools leave a head.

    `from_pretrained` then keeps them apart, but not under ZeRO-3, and a model that is built from the config never does.
    """
    ties = outline.get_expanded_tied_weights_keys(all_submodels=True)
    keys = {own: key for key, own in adopt_names(outline, stored).items()} if ties else {}
    pairs = [(keys[first], keys[second]) for first, second in ties.items() if first in keys and second in keys]
    found = values(name, {key for pair in pairs for key in pair})
    return not all(torch.equal(found[first], found[second].to(found[first].dtype)) for first, second in pairs)


def dry_load(
    outline: PreTrainedModel, config: PreTrainedConfig, stored: dict[str, Tensor], dtype: torch.dtype
) -> tuple[PreTrainedModel, list[str]]:
    """The weightless model that `from_pretrained` makes of tensors on `meta`, and the names for which it finds none."""
    with _quiet():
        model, found = type(outline).from_pretrained(
            None,
            config=copy.deepcopy(config),
            state_dict=dict(stored),
            dtype=dtype,
            device_map="meta",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    for name, shape, expected in sorted(found["mismatched_keys"]):
        raise ValueError(
            f"{name} is stored with the shape {tuple(shape)}, and config.json gives it {tuple(expected)}; "
            "correct the sizes in config.json"
        )
    return model, sorted(found["missing_keys"])


@contextmanager
def _quiet() -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
