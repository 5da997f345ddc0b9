"""The text of docs/models.md."""

from collections import Counter

import torch
import transformers

from liger_dist.config import PARTS
from scripts.sweep.compare import TOLERANCE, Result
from scripts.sweep.shrink import CLASSES, UNEVEN

# The families that we think are tuned most, by model type. What each gets comes from the sweep.
FAMILIES = {
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 MoE",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "qwen2": "Qwen2 and 2.5",
    "gemma4": "Gemma 4",
    "gemma3": "Gemma 3",
    "gemma2": "Gemma 2",
    "llama4": "Llama 4",
    "llama": "Llama 2 and 3",
    "ministral3": "Ministral 3",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "DeepSeek V3 and R1",
    "glm4_moe": "GLM-4.5",
    "phi3": "Phi-3 and 4",
    "nemotron_h": "Nemotron-H",
    "granite": "Granite 3",
    "olmo3": "OLMo 3",
}


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _family_row(model_type: str, result: Result | None) -> str:
    family = FAMILIES[model_type]
    if result is None:
        return _row(family, f"`{model_type}`", "not tested", "", "", "")
    whole, layers = result.whole
    padding = " and ".join(side for side in ("right", "left") if side in result.uneven) or "no"
    caveat = " ([with limits](#by-model-type))" if result.dense or result.skipped else ""
    return _row(
        family + caveat,
        f"`{model_type}`",
        ", ".join(result.fused),
        "none" if not whole else "all" if whole == layers else "some",
        padding,
        "yes" if "packed" in result.uneven else "no",
    )


def _type_row(result: Result) -> str:
    return _row(
        f"`{result.model_type}`",
        ", ".join(result.fused),
        "{} of {}".format(*result.whole),
        "; ".join(filter(None, (", ".join(result.uneven), result.dense))),
        "; ".join(f"`{name}`: {reason}" for name, reason in result.skipped.items()),
    )


def _class_row(end: str, results: list[Result]) -> str:
    tested = [result for result in results if result.status == "same"]
    sides = [sum(side in result.uneven for result in tested) for side in ("right", "left")]
    return _row(end, len(results), len(tested), *sides)


def page(results: list[Result], counts: Counter[str], seconds: float) -> str:
    others = {end: [it for it in results if it.model_type.endswith(f"/{end}")] for end in CLASSES if end}
    results = [result for result in results if "/" not in result.model_type]
    tested = {result.model_type: result for result in results if result.status == "same"}
    untested = ", ".join(f"`{result.model_type}`" for result in results if result.status == "untested")
    return _PAGE.format(
        versions=f"transformers {transformers.__version__} and torch {torch.__version__}",
        total=len(results),
        tested=len(tested),
        tolerance=TOLERANCE,
        seconds=seconds,
        families="\n".join(_family_row(model_type, tested.get(model_type)) for model_type in FAMILIES),
        rows="\n".join(map(_type_row, tested.values())),
        others="\n".join(_class_row(end, found) for end, found in others.items()),
        untested=untested or "None.",
        **{part: counts[part] for part in (*PARTS, "experts", *UNEVEN)},
        whole=sum(0 < result.whole[0] == result.whole[1] for result in tested.values()),
    )


_PAGE = """\
<!-- Written by scripts/sweep/page.py. Edit the text there. -->
# Models

These are the twenty families that we think people tune most. The choice is ours, and rests on no usage figures.
Each row is what [the sweep](#the-sweep) found on a tiny model of that type.

| Family | Type | Fused parts | Whole layers | Padding dropped | Packed rows |
|---|---|---|---|---|---|
{families}

- **Whole layers** run none of transformers' code. Any other layer still has its parts fused, and runs the model's own
  code between them. A router is always the model's own code, so a layer with experts is never whole.
- **Padding dropped** names the sides on which a batch may be padded and still run on its real tokens alone.
- **Packed rows** says whether a row of several documents runs without a dense mask.
- **With limits** means that some part of the model does not get all of that. The last table gives the reason.

[Benchmarks](benchmarks.md#todays-models) has the speeds that have been measured.

## Any other model

liger-dist has no list of supported models. `apply` runs each module's code on small sample tensors, and fuses the
module if it computes a formula that we have a kernel for. That holds for a model with remote code too.
`print(liger_dist.apply(model))` shows what was fused, and why the rest was not.

| Part | Fused | Left alone |
|---|---|---|
| `loss` | The head and its cross-entropy | A head that is not a plain `nn.Linear`; logits that are needed whole |
| `norm` | RMSNorm, also in groups or with a gate; LayerNorm, GroupNorm, DyT | A weight with several dimensions |
| `mlp` | SwiGLU and GeGLU, also clamped; (quick) GELU, SiLU and squared ReLU with no gate | Multipliers, dropout |
| `experts` | Those behind transformers' experts interface, and Llama 4's | Any others, though their gate is fused |
| `rope` | Half-split, interleaved, partial, complex, multimodal | RoPE outside a function that attention calls |

A fused module goes back to its stock code in these cases:

- It has been changed, and no longer computes what it did at `apply`. Call `apply` again.
- It is given float64, or a tensor subclass such as `DTensor`.
- It is a norm, an MLP or RoPE under `torch.compile`, which fuses those by itself.

## The sweep

`python -m scripts.sweep` writes this page. It shrinks every causal LM in transformers to four layers, randomises the
weights, and loads the model through `from_pretrained`. It then compares training steps with stock's, in fp32 on a CPU:

1. Full rows, at each of the five activation levels.
2. Right-padded, left-padded and packed rows, at two levels and with dropout off.
3. The same rows again, after a first call in eval mode.

Stock lets the documents of a packed row mix in recurrent layers, so there the reference has each document as a row.
If a label that is predicted from the left padding stops us from dropping it, the row is tried again without that label.

With {versions}, {tested} of {total} types can be shrunk. All of those have stock's loss
and `state_dict` keys. Each gradient arrives in stock's order, with a relative error of at most {tolerance:g}.

| Types with a fused loss | a norm | an MLP | RoPE | experts | all layers whole | right padding | left | packed rows |
|---|---|---|---|---|---|---|---|---|
| {loss} | {norm} | {mlp} | {rope} | {experts} | {whole} | {right} | {left} | {packed} |

Image-text models and classifiers take steps on full and padded rows of text. All that can be shrunk agree with stock.
The sweep gives them no images; the test suite does.

| Class | Types | That can be shrunk | Right padding dropped | Left |
|---|---|---|---|---|
{others}

On an 80-layer Llama on `meta`, `apply` takes {seconds:.1f} s of one CPU core.

## By model type

"Fused parts" names the ops that ran. If a part is missing with no reason beside it, the type's default config has no
such part, or none that we recognise. "Uneven rows" names the sides on which padding is dropped, and says "packed" if
packed rows need no dense mask. Any text after that is the reason for what is missing or limited.

| Type | Fused parts | Whole layers | Uneven rows | Left alone |
|---|---|---|---|---|
{rows}

## Not tested

For these types, the sweep cannot build a tiny model on which stock itself takes a step from `input_ids` and `labels`:

{untested}
"""
