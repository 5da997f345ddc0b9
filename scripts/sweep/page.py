"""The text of docs/models.md."""

from collections import Counter

import torch
import transformers

from liger_dist.config import PARTS
from scripts.sweep.compare import TOLERANCE, Result
from scripts.sweep.shrink import CLASSES, UNEVEN

_PARTS = (*PARTS, "experts")


def _row_of(end: str, results: list[Result]) -> str:
    tested = [result for result in results if result.status == "same"]
    sides = [sum(side in result.uneven for result in tested) for side in ("right", "left")]
    return f"| {end} | {len(results)} | {len(tested)} | {sides[0]} | {sides[1]} |"


def page(results: list[Result], counts: Counter[str], seconds: float) -> str:
    others = {end: [it for it in results if it.model_type.endswith(f"/{end}")] for end in CLASSES if end}
    results = [result for result in results if "/" not in result.model_type]
    tested = [result for result in results if result.status == "same"]
    untested = ", ".join(f"`{result.model_type}`" for result in results if result.status == "untested")
    rows = [
        f"| `{result.model_type}` | {' | '.join('yes' if part in result.fused else '' for part in _PARTS)} | "
        f"{'{} of {}'.format(*result.whole)} | {'; '.join(filter(None, (', '.join(result.uneven), result.dense)))} | "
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
        others="\n".join(_row_of(end, found) for end, found in others.items()),
        untested=untested or "None.",
        **{part: counts[part] for part in (*_PARTS, *UNEVEN)},
        whole=sum(0 < result.whole[0] == result.whole[1] for result in tested),
    )


_PAGE = """\
<!-- Written by scripts/sweep/page.py. Edit the text there. -->
# Models

liger-dist has no list of supported models. `apply` runs each module's own code on small stand-in tensors, and fuses it
if it computes a formula that we have. A model that is missing below, or one with remote code, is treated the same way:
`print(liger_dist.apply(model))` shows what was fused, and why the rest was not.

| Part | Fused | Left alone |
|---|---|---|
| `loss` | The head and its cross-entropy | A head that is no plain `nn.Linear`; logits that are needed whole |
| `norm` | RMSNorm, also in groups or with a gate; LayerNorm, GroupNorm, DyT | A weight with several dimensions |
| `mlp` | SwiGLU and GeGLU, also clamped; (quick) GELU, SiLU and squared ReLU with no gate | Multipliers, dropout |
| `experts` | Those behind transformers' experts interface, and Llama 4's | Any others, but for their gate |
| `rope` | Half-split, interleaved, partial, complex, multimodal | RoPE outside a function that attention calls |

A fused module runs its stock code when it no longer computes what it did at `apply` (call `apply` again), for
float64 and for tensor subclasses such as `DTensor`. Norms, MLPs and RoPE do so under `torch.compile` too, which fuses
them by itself.

## The sweep

`python -m scripts.sweep` shrinks every causal LM to four layers, randomises its weights, and takes one training
step in fp32 on the CPU, without liger-dist and at five levels. Then, with dropout off, it does so on right-padded,
left-padded and packed rows at two levels, and again after a first call in eval mode. Where recurrent layers keep the
documents of a packed row apart, the reference is stock with each document as a row. Where a label that is predicted
from the left padding keeps that padding, the row is tried again without that label.
Each model is saved and loaded with `from_pretrained`. With {versions}, {tested} of {total} types
shrink. All of those have stock's loss, stock's `state_dict` keys, and each gradient within {tolerance:g} of its length
and in stock's order.

| Types with a fused loss | a norm | an MLP | RoPE | experts | all layers whole | right padding | left | packed rows |
|---|---|---|---|---|---|---|---|---|
| {loss} | {norm} | {mlp} | {rope} | {experts} | {whole} | {right} | {left} | {packed} |

The other classes take steps on full and padded rows of text, and all that shrink equal stock. The tests add images.

| Class | Types | That shrink | Right padding dropped | Left |
|---|---|---|---|---|
{others}

On an 80-layer Llama on `meta`, `apply` took {seconds:.1f} s of one CPU core.

## By model type

"yes" means that the fused op ran. An empty cell with no reason beside it means that the model, in its default
configuration, has no such part or none that we recognise. "Whole" counts the layers that run none of their own code.
A router always does, so a layer with experts does not count. "Uneven rows" names the sides on which padding is dropped,
and packed rows if they need no dense mask; then why not the rest.

| Type | Loss | Norm | MLP | RoPE | Experts | Whole | Uneven rows | Left alone |
|---|---|---|---|---|---|---|---|---|
{rows}

## Not tested

The sweep builds no tiny version of these on which stock itself takes a step from `input_ids` and `labels`:

{untested}
"""
