"""Hold `liger_dist.apply` against stock on a tiny version of every causal LM of the installed transformers.

    python scripts/sweep_models.py --jobs 4     # all types: checks the counts, and writes docs/models.md
    python scripts/sweep_models.py llama phi3   # these types alone

Exits with 1 if a model differs from stock, or if the whole sweep fuses fewer types than `FLOORS`.
"""

import argparse
import multiprocessing
import re
import resource
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import liger_dist
from liger_dist.config import PARTS
from liger_dist.patch import block

FLOORS = {"loss": 130, "norm": 150, "mlp": 80, "rope": 100}
APPLY_SECONDS = 2.0
TOLERANCE = 2e-4  # of each gradient's length, in fp32
WORKER_SECONDS = 300
WORKER_BYTES = 6 << 30
MAX_PARAMETERS = 40_000_000
DOCS = Path(__file__).resolve().parents[1] / "docs" / "models.md"

_OPS = dict.fromkeys(("rms_norm", "layer_norm", "group_norm", "dyt"), "norm")
_OPS |= {"swiglu": "mlp", "geglu": "mlp", "rope": "rope"}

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
    "dots1": _EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": (32, 32), "axial_pos_shape": (4, 6), "attn_layers": ["local"] * 2}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},  # it seeds its dropout from the clock
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 1, "attn_layer_offset": 0, "layers_block_type": ["hybrid"] * 4},
}


@dataclass
class Result:
    model_type: str
    status: str  # "same", "differs" or "untested"
    detail: str = ""
    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # reason by class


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


def tiny_model(model_type: str, **overrides: Any) -> nn.Module:
    """A tiny causal LM, in training mode, on which stock takes a step. Raises if there is none."""
    errors = []
    for make_config in tiny_configs(model_type, **overrides):
        try:
            with torch.device("meta"):
                size = sum(p.numel() for p in AutoModelForCausalLM.from_config(make_config()).parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"{size:,} parameters remain")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(make_config(), dtype=torch.float32).train()
            randomise(model)
            loss, gradients = step(model)
            if not all(tensor.isfinite().all() for tensor in (loss, *gradients.values())):
                raise ValueError("stock's loss or gradients are not finite")
            return model
        except Exception as error:
            errors.append(error)
    raise errors[0]


def step(model: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and the gradients on one fixed batch, with the same dropout each time."""
    torch.manual_seed(1)
    ids = torch.randint(4, VOCABULARY - 32, (2, 24))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    # Some models keep statistics from step to step.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    loss = model(input_ids=ids, labels=labels, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    for buffer, before in buffers:
        buffer.data = before
    return loss.detach(), gradients


def difference(found: tuple[Tensor, dict[str, Tensor]], stock: tuple[Tensor, dict[str, Tensor]]) -> str | None:
    if not torch.allclose(found[0], stock[0], rtol=1e-5, atol=0):
        return f"the loss is {found[0].item()}, and stock's is {stock[0].item()}"
    if found[1].keys() != stock[1].keys():
        return f"only one of the two has a gradient for {sorted(found[1].keys() ^ stock[1].keys())[0]}"
    # A gradient that is zero on paper, such as that of a key's bias, is all rounding error.
    floor = 1e-7 * max(gradient.norm() for gradient in stock[1].values())
    for name, wanted in stock[1].items():
        if not (distance := (found[1][name] - wanted).norm()) <= TOLERANCE * wanted.norm() + floor:
            return f"the gradient of {name} is off by {distance / wanted.norm():.1e} of its length"
    return None


@contextmanager
def reached() -> Iterator[set[str]]:
    """The parts whose ops really run. The probes call them too, but in float64."""
    parts: set[str] = set()

    def spy(part: str, op: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype != torch.float64:
            parts.add(part)
        return op(x, *args, **kwargs)

    def spy_on_layer(first_node: Callable[..., Any], *args: Any) -> Any:
        parts.update(_OPS.values())
        return first_node(*args)

    with ExitStack() as stack:
        for name, part in _OPS.items():
            op = getattr(liger_dist.ops, name)
            stack.enter_context(mock.patch.object(liger_dist.ops, name, partial(spy, part, op)))
        stack.enter_context(mock.patch.object(block, "before_attention", partial(spy_on_layer, block.before_attention)))
        yield parts


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def check(model_type: str) -> Result:
    """One type against stock: with the default options, and with every activation kept."""
    try:
        stock = tiny_model(model_type)
    except Exception as error:
        return Result(model_type, "untested", _describe(error))
    wanted = step(stock)
    try:
        for options in ({}, {"activations": "keep"}):
            model = tiny_model(model_type)
            report = liger_dist.apply(model, options)
            with reached() as ran:
                fault = difference(step(model), wanted)
            if list(model.state_dict()) != list(stock.state_dict()):
                fault = "the keys of state_dict differ"
            if fault:
                return Result(model_type, "differs", f"{fault}, with options {options}")
    except Exception as error:
        return Result(model_type, "differs", _describe(error))
    # The head leaves `fused` by itself when a step has not reached it.
    fused = [part for part in PARTS if part in report.fused.values() and part in {"loss", *ran}]
    classes = {name: type(module).__name__ for name, module in model.named_modules()}
    skipped = {classes.get(name, name): reason for name, reason in report.skipped.items()}
    return Result(model_type, "same", fused=fused, skipped=skipped)


def _work(task: Callable[[], Any], pipe: Connection) -> None:
    limit = psutil.Process().memory_info().vms + WORKER_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    pipe.send(task())


def sweep(model_types: list[str], jobs: int) -> Iterator[Result]:
    """Each type in a process of its own. One that dies or hangs counts as different: nothing says that it isn't."""
    context = multiprocessing.get_context("fork")
    waiting = model_types[::-1]
    running: dict[Any, tuple[str, Any, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(partial(check, waiting[-1]), writer), daemon=True)
            process.start()
            writer.close()
            running[reader] = waiting.pop(), process, time.monotonic() + WORKER_SECONDS
        ready = wait(list(running), timeout=1)
        for reader, (model_type, process, deadline) in list(running.items()):
            if reader not in ready and time.monotonic() < deadline:
                continue
            result = Result(model_type, "differs", "its process died, or ran out of time")
            if reader in ready:
                with suppress(EOFError):
                    result = reader.recv()
            process.kill()
            process.join()
            reader.close()
            del running[reader]
            yield result


def apply_seconds() -> float:
    """The processor time of the first `apply` of this process, on the 80 layers of Llama 3 70B on `meta`."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=80, **sizes))
    start = time.process_time()
    liger_dist.apply(model)
    return time.process_time() - start


def page(results: list[Result], counts: Counter[str], seconds: float) -> str:
    tested = [result for result in results if result.status == "same"]
    untested = ", ".join(f"`{result.model_type}`" for result in results if result.status == "untested")
    rows = [
        f"| `{result.model_type}` | {' | '.join('yes' if part in result.fused else '' for part in PARTS)} | "
        f"{'; '.join(f'`{name}`: {reason}' for name, reason in result.skipped.items())} |"
        for result in tested
    ]
    return _PAGE.format(
        versions=f"transformers {transformers.__version__} and torch {torch.__version__}",
        total=len(results),
        tested=len(tested),
        tolerance=TOLERANCE,
        seconds=seconds,
        rows="\n".join(rows),
        untested=untested or "None.",
        **{part: counts[part] for part in PARTS},
    )


_PAGE = """\
<!-- Written by scripts/sweep_models.py. Edit the text there. -->
# Models

liger-dist has no list of supported models. `apply` runs each module's own code on small stand-in tensors, and fuses it
if it computes a formula that we have. A model that is missing below, or one with remote code, is treated the same way:
`print(liger_dist.apply(model))` shows what was fused, and why the rest was not.

| Part | Fused | Left alone |
|---|---|---|
| `loss` | The head and its cross-entropy | A head that is no plain `nn.Linear`; logits that are needed whole |
| `norm` | RMSNorm, LayerNorm, GroupNorm, DyT | A norm with a gate, groups, or a weight for each head |
| `mlp` | SwiGLU and GeGLU, with LoRA too, and the gate of MoE experts | Clamps, multipliers, dropout, no gate |
| `rope` | Half-split, interleaved, partial, complex, multimodal | RoPE outside a function that attention calls |

A fused module runs its stock code when a setting that it reads has changed since `apply` (call `apply` again), for
float64 and for tensor subclasses such as `DTensor`. Norms, MLPs and RoPE do so under `torch.compile` too, which fuses
them by itself.

## The sweep

`python scripts/sweep_models.py` shrinks every causal LM to four layers, randomises its weights, and takes one training
step in fp32 on the CPU, with and without liger-dist. With {versions}, {tested} of {total} types
shrink. All of those have stock's loss, stock's `state_dict` keys, and each gradient within {tolerance:g} of its length.

| Types with the loss fused | a norm | an MLP | RoPE |
|---|---|---|---|
| {loss} | {norm} | {mlp} | {rope} |

On an 80-layer Llama on `meta`, `apply` took {seconds:.1f} s of one CPU core.

## By model type

"yes" means that the fused op ran. An empty cell with no reason beside it means that the model, in its default
configuration, has no such part or none that we recognise.

| Type | Loss | Norm | MLP | RoPE | Left alone |
|---|---|---|---|---|---|
{rows}

## Not tested

The sweep builds no tiny version of these on which stock itself takes a step from `input_ids` and `labels`:

{untested}
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="model types; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers {transformers.__version__} has no causal LM of type {', '.join(sorted(unknown))}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    seconds = apply_seconds()  # this also imports, once, what all workers need
    print(f"apply on 80 layers on meta: {seconds:.2f} s", flush=True)

    results = []
    for result in sweep(arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), arguments.jobs):
        print(f"{result.model_type:<28}{result.status:<10}{result.detail or ' '.join(result.fused)}", flush=True)
        results.append(result)
    results.sort(key=lambda result: result.model_type)
    counts = Counter(part for result in results for part in result.fused)
    print(dict(Counter(result.status for result in results)), dict(counts))

    faults = [f"{result.model_type}: {result.detail}" for result in results if result.status == "differs"]
    if arguments.types:
        faults += [f"{result.model_type} was not tested" for result in results if result.status == "untested"]
    else:
        if not faults:
            DOCS.write_text(page(results, counts, seconds))
        faults += [f"{part}: {counts[part]} types, not {n}" for part, n in FLOORS.items() if counts[part] < n]
        faults += [f"apply took {seconds:.1f} s, not under {APPLY_SECONDS:g}"] if seconds >= APPLY_SECONDS else []
    for fault in faults:
        print(f"FAILED {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
