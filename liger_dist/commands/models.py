"""Which of transformers' classes builds the language model that a config describes."""

from typing import Any

import transformers


def auto_class(name: str, config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise ValueError(f"{name} is a {config.model_type}, which is no causal language model")
