"""Build a tiny version of any model type, with weights that hide no fault."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, PretrainedConfig
from transformers.models.auto import modeling_auto as auto

transformers.logging.disable_progress_bar()

UNEVEN = ("right", "left", "packed")
AFTER_A_PROMPT = "left, with no label on a row's first token"
APART = "the documents of the packed rows, each as a row"
_DOCUMENTS = (9, 1, 14, 20, 4)
# By the end of a name in the sweep: the class that builds it, and the types that this class has.
CLASSES = {
    "": (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (auto.AutoModelForImageTextToText, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "classifier": (auto.AutoModelForSequenceClassification, auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
}
NAMES = [f"{kind}/{end}".rstrip("/") for end, (_, kinds) in CLASSES.items() for kind in sorted(kinds)]
MAX_PARAMETERS = 40_000_000
VOCABULARY = 160
LAYERS = 4
_LAYER_COUNTS = r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks|depth"
_SIZES = {
    VOCABULARY: r"(decoder_|unpadded_|pronunciation_|shape_)?vocab_size(_per_layer_input)?|.*_group_vocab",
    101: r"ngram_vocab_size_base",
    64: r"hidden_size|d_model|n_embd|(emb|embed|embedding|word_embed_proj|ple_embed)_dim|lru_width|.*embedding_size"
    r"|(out|backbone)_hidden_size",
    96: r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|feed_forward_size",
    4: r"(.*_)?attention_heads|n_heads?|num_(kv_)?heads|(linear|index|indexer)_(n|num)_(key_|value_)?heads"
    r"|num_query_groups",
    2: r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|n_group|topk_group|num_expert_group",
    8: r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num|rotary_dim|.*chunk_size|mamba_d_state"
    r"|(ssm_)?state_size",
    16: r"(swa_|v_|index_|indexer_|qk_nope_|qk_rope_|linear_|linear_key_|linear_value_)?head_dim|d_head|dim_head"
    r"|kv_channels|attention_head_size|.*_lora_rank|hc_lowrank|hidden_size_per_layer_input|adapter_rank",
}
# What the rules above get wrong, for the text part of a model.
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "distilbert": {"dim": 64, "hidden_dim": 96},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "n_recurrent_loops": 1}
    | {"initializer_range": 1.0},  # its scales are in this unit, and `randomise` would make scores too large for fp32
    "dots1": _EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "mobilebert": {"intra_bottleneck_size": 32},  # it has no norms, so wide layers make its states too large for fp32
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (4, 6), "attn_layers": ["local"] * 2}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},  # it seeds its dropout from the clock
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 1, "attn_layer_offset": 0, "layers_block_type": ["hybrid"] * 4},
}


def _shrunk(config: PretrainedConfig, exceptions: dict[str, Any], cut_lists: bool) -> dict[str, Any]:
    """The arguments that make a tiny config of the same class."""
    values = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    small: dict[str, Any] = {}
    for key, value in values.items():
        size = next((size for size, names in _SIZES.items() if re.fullmatch(names, key)), None)
        if isinstance(value, PretrainedConfig):
            inner = _shrunk(value, exceptions if key == "text_config" else {}, cut_lists)
            small[key] = inner | ({"model_type": value.model_type} if value.model_type else {})
        elif type(value) is int and re.fullmatch(_LAYER_COUNTS, key):
            small[key] = LAYERS
        elif type(value) is int and size is not None and value > 0:
            small[key] = min(value, size)
        elif type(value) is int and key.endswith("num_key_value_heads"):
            small[key] = 4 if value == values.get("num_attention_heads") else min(value, 2)
        elif re.search(r"(pad|bos|eos|sep|mask|start)_token_id$", key) and value is not None:
            small[key] = value if type(value) is int and value < 4 else 1
        elif isinstance(value, list) and size is not None and len(value) == layers:
            small[key] = [size] * LAYERS
        elif isinstance(value, list) and len(value) == layers and cut_lists:
            # Every kind of layer, and the last one last.
            kinds = list(dict.fromkeys(value))[: LAYERS - 1]
            small[key] = [*(kinds * LAYERS)[: LAYERS - 1], value[-1]]
    if "is_decoder" in values:
        small["is_decoder"] = True
    if "qk_rope_head_dim" in small and "qk_head_dim" in values:
        small.pop("head_dim", None)
    for key in ("first_k_dense_replace", "num_dense_layers"):
        if type(values.get(key)) is int:
            small[key] = min(values[key], 1)
    return small | ({} if "text_config" in small else exceptions)


def tiny_configs(model_type: str, **overrides: Any) -> Iterator[Callable[[], PretrainedConfig]]:
    """Ways to shrink a type, the most faithful first."""
    default = AutoConfig.for_model(model_type)
    config_class: Any = type(default)
    for cut_lists in (True, False):
        small = _shrunk(default, _EXCEPTIONS.get(model_type, {}), cut_lists) | overrides
        yield partial(config_class, **small)


def randomise(model: nn.Module) -> None:
    """Fresh weights hide faults: a norm's are all ones, gates are closed, and attention is nearly uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.dim() > 1:
                parameter.normal_(std=0.1)
            elif parameter.is_floating_point():
                parameter.nan_to_num_(0, 0, 0).clamp_(-10, 10).add_(torch.randn_like(parameter), alpha=0.2)


def loaded_back(model: Any) -> Any:
    """`model` as its users have it: saved, opened by `from_pretrained`, and put through `eval()` and `train()`."""
    with TemporaryDirectory() as scratch:
        with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 would write
            model.save_pretrained(scratch)
        options = {"config": deepcopy(model.config), "attn_implementation": model.config._attn_implementation}
        return type(model).from_pretrained(scratch, **options, dtype=model.dtype).eval().train()


def tiny_model(name: str, **overrides: Any) -> nn.Module:
    """A tiny model of one of the `NAMES`, in training mode, on which stock takes a step. Raises if there is none."""
    (model_type, _, end), errors = name.partition("/"), []
    from_config = CLASSES[end][0].from_config
    if end == "classifier" and vars(AutoConfig.for_model(model_type)).get("is_decoder") is False:
        overrides = {"is_decoder": False} | overrides  # or the first token, which is pooled, would see only itself
    for make_config in tiny_configs(model_type, **overrides):
        try:
            with torch.device("meta"):
                size = sum(p.numel() for p in from_config(make_config()).parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"{size:,} parameters remain")
            torch.manual_seed(0)
            model = from_config(make_config(), dtype=torch.float32).train()
            if end == "classifier" and getattr(text := model.config.get_text_config(), "pad_token_id", None) is None:
                text.pad_token_id = 0
            randomise(model)
            # One token of a row counts. If it saw next to nothing before it, a decay's gradient would be all rounding.
            for key, parameter in model.named_parameters() if end == "classifier" else ():
                parameter.data -= 3 * key.endswith("A_log")
            model = loaded_back(model)
            loss, gradients = step(model)
            if not all(tensor.isfinite().all() for tensor in (loss, *gradients.values())):
                raise ValueError("stock's loss or gradients are not finite")
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def uneven(kind: str, labels: Tensor) -> dict[str, Tensor]:
    """What makes two rows of 24 tokens one of `UNEVEN`. The last pad on the left predicts a label."""
    if kind == "packed":
        positions = torch.cat([torch.arange(length) for length in _DOCUMENTS]).view(2, 24)
        return {"position_ids": positions, "labels": labels.masked_fill(positions == 0, -100)}
    real = torch.arange(24) < torch.tensor([[21], [10]])
    real = real if kind == "right" else real.flip(1)
    counts = real & (real.cumsum(1) > 1) if kind == AFTER_A_PROMPT else real
    return {"attention_mask": real.long(), "labels": labels.masked_fill(~counts, -100)}


def _apart(inputs: dict[str, Any]) -> dict[str, Any]:
    """A packed batch with each document in a row of its own."""
    ids, labels = (inputs[name].flatten().split(_DOCUMENTS) for name in ("input_ids", "labels"))
    rows = {"input_ids": pad_sequence(ids, True, 4), "labels": pad_sequence(labels, True, -100)}
    return rows | {"attention_mask": pad_sequence([*map(torch.ones_like, ids)], True), "use_cache": False}


def _inputs(kind: str | None) -> dict[str, Any]:
    if kind == APART:
        return _apart(_inputs("packed"))
    torch.manual_seed(1)
    ids = torch.randint(4, VOCABULARY - 32, (2, 24))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    return {"input_ids": ids, "use_cache": False, **(uneven(kind, labels) if kind else {"labels": labels})}


def _inputs_for(model: Any, kind: str | None) -> dict[str, Any]:
    inputs = _inputs(kind)
    if "SequenceClassification" not in type(model).__name__:
        return inputs
    if "attention_mask" in inputs:
        inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, model.config.get_text_config().pad_token_id)
    return inputs | {"labels": torch.arange(len(inputs["input_ids"])) % 2}


def switch_dropout_off(model: nn.Module) -> bool:
    """In the modules and their configs. Returns whether any was on."""
    owners = [it for module in model.modules() for it in (module, vars(module).get("config")) if it is not None]
    rates = [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if type(value) is float and value and ("drop" in name or (name == "p" and isinstance(owner, nn.Dropout)))
    ]
    for owner, name in rates:
        setattr(owner, name, 0.0)
    return bool(rates)


def evaluation(model: nn.Module, kind: str | None, **options: Any) -> float | None:
    """The loss of `step` in eval mode, or None if there is no finite one. The model is left in training mode."""
    try:
        with torch.no_grad():
            loss = model.eval()(**_inputs_for(model, kind), **options).loss
    except Exception:
        return None
    finally:
        model.train()
    return loss.item() if loss.isfinite() else None


def step(model: nn.Module, kind: str | None = None) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on one fixed batch, with the same dropout each time, and the gradients in the order of their arrival."""
    inputs = _inputs_for(model, kind)
    # Some models keep statistics from step to step.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    gradients: dict[str, Any] = {}

    def arrive(name: str, parameter: Tensor) -> None:
        gradients[name] = parameter.grad

    with ExitStack() as hooks:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrive, name)))
        loss = model(**inputs).loss
        loss.backward()
    model.zero_grad()
    for buffer, before in buffers:
        buffer.data = before
    return loss.detach(), gradients
