"""The model that is compared: the user's own where it fits and has weights, and else a shrunken copy."""

import copy
import re
from collections.abc import Iterator

import psutil
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from liger_dist.commands import quantised, stored
from liger_dist.commands.models import config_parts, saved_class, untie

ROWS = 2
_CPU_PARAMETERS = 400_000_000  # beyond which float64 takes minutes
_RANDOM = re.compile(r"dropout|pdrop|layerdrop|jitter|drop_path|noise")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_INNER = ("intermediate_size", "moe_intermediate_size", "ffn_dim", "n_inner")


class Subject:
    """Builds the same model, with the same values, in any type."""

    def __init__(self, name: str, dtype: torch.dtype, length: int, device: torch.device) -> None:
        config, self.device = stored.whole_config(name), device
        self.config, self._kind = quantised.without_quantisation(config), saved_class(name, config)
        self.scores_rows = self._kind is transformers.AutoModelForSequenceClassification
        self.scores_tokens = self._kind is transformers.AutoModelForTokenClassification
        self.whole = self._outline(self.config)
        self.config = _without_dropout(self.config)
        text = self.config.get_text_config()
        self.length = min(length, getattr(text, "max_position_embeddings", None) or length)
        if self.scores_rows and text.pad_token_id is None:  # without one it takes no batch of two rows
            self.config.pad_token_id = text.pad_token_id = 0
        model, why = None, "it is too large to compare here"
        if quantised.settings_of(config):
            why = "its weights are quantised"
        elif self._fits():
            try:
                model = self._loaded(name, dtype)
            except OSError as error:
                why = f"its weights can't be read ({str(error).splitlines()[0].rstrip('.')})"
        self.description = "the model itself"
        if model is None:
            self._shrink()
            model = self._random(dtype)
            sizes = f"{text.num_hidden_layers} layers, width {text.hidden_size}, vocabulary {text.vocab_size}"
            self.description = f"a shrunken copy with random weights ({sizes}), because {why}"
        self._weights = model.state_dict()

    def build(self, dtype: torch.dtype) -> PreTrainedModel:
        # Grouped matrix products have no float64.
        plain = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
        with self.device:
            model = self._from_config(dtype, **plain)
        model.load_state_dict(self._weights)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):  # whose rate need not come from the config
                module.p = 0.0
        return model.train()

    def _loaded(self, name: str, dtype: torch.dtype) -> PreTrainedModel:
        tensors, outline = stored.tensors(name), self._outline(self.config)
        if stored.has_own_copies(name, outline, tensors):
            untie(self.config)
        parameters = dict(outline.named_parameters(remove_duplicate=False))
        for absent in filter(parameters.__contains__, stored.dry_load(outline, self.config, tensors, dtype)[1]):
            raise ValueError(
                f"the files of {name} have no {absent}, which a {type(outline).__name__} needs; "
                'correct "architectures" or "tie_word_embeddings" in its config.json'
            )
        return self._kind.from_pretrained(name, config=copy.deepcopy(self.config), dtype=dtype)

    def _random(self, dtype: torch.dtype) -> PreTrainedModel:
        torch.manual_seed(0)
        model = self._from_config(dtype)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms of all ones and biases of zero would hide a fault in their use
                parameter.data += 0.1 * torch.randn_like(parameter)
        return model

    def _from_config(self, dtype: torch.dtype, **options: str) -> PreTrainedModel:
        config = copy.deepcopy(self.config)
        config.dtype = dtype  # in transformers 5.5 a classifier's trunk goes by this alone
        return self._kind.from_config(config, dtype=dtype, **options)

    def _outline(self, config: PreTrainedConfig) -> PreTrainedModel:
        with torch.device("meta"):
            return self._kind.from_config(copy.deepcopy(config))

    def _fits(self) -> bool:
        """Whether a stock step in float64 fits in memory, with room to spare."""
        text = self.config.get_text_config()
        parameters = sum(parameter.numel() for parameter in self._outline(self.config).parameters())
        layer = 40 * text.hidden_size + 2 * getattr(text, "num_attention_heads", 0) * self.length
        activations = ROWS * self.length * (4 * text.vocab_size + text.num_hidden_layers * layer)
        needed, host = 8 * (2 * parameters + activations), psutil.virtual_memory().available
        if self.device.type == "cuda":
            return needed < 0.7 * torch.cuda.mem_get_info(self.device)[0] and 16 * parameters < 0.7 * host
        return needed + 8 * parameters < 0.7 * host and parameters <= _CPU_PARAMETERS

    def _shrink(self) -> None:
        for _ in _smaller(self.config):
            if self._fits():
                return
        raise ValueError(f"even a shrunken copy has no room for {self.length} tokens here; lower --seq-len")


def _without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    """Turn dropout off. Its masks differ from one dtype to the next, so nothing could be compared under them."""
    for part in config_parts(config):
        for key, value in list(vars(part).items()):
            if type(value) is float and _RANDOM.search(key):
                setattr(part, key, 0.0)
    return config


def _smaller(config: PreTrainedConfig) -> Iterator[None]:
    """Shrinks `config` step by step. Widths go last, because the kernels' settings depend on them."""
    for part in config_parts(config):
        _fewer_layers(part)
    yield
    text = config.get_text_config()
    experts = max(8, 2 * (getattr(text, "n_group", None) or 1), 2 * (getattr(text, "num_experts_per_tok", None) or 1))
    for keys, least in ((_EXPERTS, experts), (("vocab_size",), 16000), (_INNER, 1024)):
        while _halve(text, keys, least):
            _keep_tokens_inside(config)
            yield
    heads, groups = getattr(text, "num_attention_heads", 1), getattr(text, "num_key_value_heads", None)
    while heads % 2 == 0 and text.hidden_size % 16 == 0 and _halve(text, ("hidden_size",), 64):
        text.num_attention_heads = heads = heads // 2
        if groups:
            text.num_key_value_heads = groups = max(n for n in range(1, groups + 1) if heads % n == 0)
        yield


def _fewer_layers(config: PreTrainedConfig) -> None:
    """Keep two layers, or as many as it takes to have one of each kind."""
    count = getattr(config, "num_hidden_layers", None)
    if type(count) is not int:
        return
    lists = {key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == count}
    firsts = [value.index(item) for value in lists.values() for item in value if isinstance(item, str | int)]
    kept = min(count, max(1, getattr(config, "first_k_dense_replace", None) or 0, *firsts) + 1)
    if not getattr(config, "num_kv_shared_layers", None):  # these count from the end
        config.num_hidden_layers = kept
        vars(config).update({key: value[:kept] for key, value in lists.items()})


def _halve(config: PreTrainedConfig, keys: tuple[str, ...], least: int) -> bool:
    sizes = {key: size for key in keys if type(size := getattr(config, key, None)) is int and size >= 2 * least}
    for key, size in sizes.items():
        setattr(config, key, size // 16 * 8 if key in _INNER else size // 2)  # grouped products need aligned rows
    return bool(sizes)


def _keep_tokens_inside(config: PreTrainedConfig) -> None:
    vocabulary = config.get_text_config().vocab_size
    for part in config_parts(config):
        for key, value in list(vars(part).items()):
            ids = value if isinstance(value, list) else [value]
            if key.endswith("_token_id") and any(type(each) is int and each >= vocabulary for each in ids):
                setattr(part, key, 0)
