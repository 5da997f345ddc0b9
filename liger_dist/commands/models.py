"""Which of transformers' classes builds the model that a config describes, and which of its parts text reaches."""

from typing import Protocol

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from liger_dist.layers.experts import is_stack


class AutoClass(Protocol):
    """One of transformers' `AutoModelFor...` classes."""

    def from_config(self, config: PreTrainedConfig, **options: object) -> PreTrainedModel: ...

    def from_pretrained(self, name: str | None, **options: object) -> PreTrainedModel: ...


_LANGUAGE = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}
_CLASSIFIERS = {
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def language_class(config: PreTrainedConfig) -> AutoClass | None:
    """The auto class that builds the saved architecture, if any. The causal one may build only the text model."""
    built = _built(config, _LANGUAGE)
    if config.is_encoder_decoder:
        built = {kind: name for kind, name in built.items() if kind is transformers.AutoModelForCausalLM}
    return next((kind for kind, name in built.items() if name in (config.architectures or ())), next(iter(built), None))


def saved_class(name: str, config: PreTrainedConfig) -> AutoClass:
    """The class of a language model or a classifier, such as a reward model. Any other architecture is refused."""
    saved, built = config.architectures or [], _built(config, _LANGUAGE | _CLASSIFIERS)
    kind = next((kind for kind, it in built.items() if it in saved), None)
    if kind is None and (not saved or saved[0].lower().endswith(("forcausallm", "lmheadmodel"))):
        kind = language_class(config)
    if kind is None:
        raise ValueError(
            f"{name} is a {saved[0] if saved else config.model_type}, which is neither a causal language model nor a "
            "classifier of transformers; name the language model that it was made from"
        )
    return kind


def _built(config: PreTrainedConfig, kinds: dict[str, str]) -> dict[AutoClass, str]:
    """The name of the class that each of these builds from the config."""
    mappings = {getattr(transformers, kind): getattr(transformers, mapping) for kind, mapping in kinds.items()}
    return {kind: it[type(config)].__name__ for kind, it in mappings.items() if type(config) in it}


def config_parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The config, and those inside it at any depth."""
    inner = (getattr(config, name, None) for name in getattr(config, "sub_configs", {}))
    return [config, *(part for each in inner if each is not None for part in config_parts(each))]


def check_experts(name: str, model: PreTrainedModel, parts: int) -> None:
    """Refuse a model whose experts transformers cannot split among so many ranks."""
    flag = f"--expert-parallel {parts}"
    stacks = [it for each in model.modules() for own, it in each.named_parameters(recurse=False) if is_stack(each, own)]
    if not stacks:
        raise ValueError(f"{flag}: {name} has no stacked experts; leave it out")
    if "ep_dispatch_experts" not in (getattr(model, "ep_plan", None) or {}).values():
        raise ValueError(
            f"{flag}: transformers has no plan that splits the experts of {name}; upgrade, or leave it out"
        )
    if uneven := [len(it) for it in stacks if len(it) % parts]:
        raise ValueError(f"{flag} must divide the {uneven[0]} experts of {name}; change it")


def untie(config: PreTrainedConfig) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def text_path(model: PreTrainedModel) -> nn.Module:
    """The modules that text passes through, which leaves out a vision or audio tower."""
    if model.config.get_text_config() is model.config:
        return model
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return nn.ModuleList(part for part in parts if part)
