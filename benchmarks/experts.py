"""The experts module, forward and backward, and steps of four layers.

The floor is the six `grouped_mm` products on rows that are already gathered. With skewed routing an expert's share
falls as one over its number.

python -m benchmarks.experts
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import liger_dist
from benchmarks.timing import interleaved, show
from benchmarks.works import Work, run_works
from liger_dist.ops._experts import Form, begin
from liger_dist.ops._routing import Gate

# Width, inner, experts, choices, and the targets: time as a multiple of the floor, and KiB kept for each token.
SHAPES = {
    "Qwen3 30B-A3B": (2048, 768, 128, 8, (1.35, 32)),
    "gpt-oss 20B": (2880, 2880, 32, 4, (1.35, 56)),
    "Mixtral 8x7B": (4096, 14336, 8, 2, None),
    "OLMoE": (2048, 1024, 64, 8, None),
    "Qwen3-Next": (2048, 512, 512, 10, None),
}
CASES = [(name, tokens, False) for name in list(SHAPES)[:2] for tokens in (8192, 32768)]
CASES += [(name, 8192, index < 2) for index, name in enumerate(SHAPES)]
OFF = "lean + no experts"
WORKS = [
    Work(model, rows, 2048, ("lean", OFF, "mlp", "stock"), (("lean", OFF, 1.2, None),))
    for model, rows in (("Qwen3 30B-A3B, 4 layers", 4), ("gpt-oss 20B, 4 layers", 2))
]


def _module(name: str, ranks: int) -> Any:
    (width, inner, count, *_), clamped = SHAPES[name], "gpt-oss" in name
    sizes = {"hidden_size": width, "intermediate_size": inner, "moe_intermediate_size": inner}
    config = AutoConfig.for_model("gpt_oss" if clamped else "qwen3_moe", **sizes, num_local_experts=count // ranks)
    config._experts_implementation = "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"
    with torch.device("cuda"):
        module = (GptOssExperts if clamped else Qwen3MoeExperts)(config).bfloat16()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return module


def _floor(module: Any, chosen: Tensor) -> Callable[[], object]:
    first, second = (it.data if module.is_transposed else it.data.mT for it in (module.gate_up_proj, module.down_proj))
    ends = chosen.flatten().bincount(minlength=len(first)).cumsum(0).int()
    x, projected, inner = (first.new_empty(chosen.numel(), n).normal_() for n in (*first.shape[1:], second.shape[1]))
    outer = [(x.T, projected), (inner.T, x)] if module.is_transposed else [(projected.T, x), (x.T, inner)]
    pairs = [(x, first), (inner, second), (x, second.mT), (projected, first.mT), *outer]
    return lambda: [F.grouped_mm(a, b, offs=ends).shape for a, b in pairs]


def _sorted(module: Any, chosen: Tensor, x: Tensor, grad: Tensor) -> Callable[[], object]:
    """As under DeepSpeed's AutoEP, which sorts the rows, holds gate and up apart, and has no biases."""
    first, down = (it.data.mT if module.is_transposed else it.data for it in (module.gate_up_proj, module.down_proj))
    gate, up, down = (it.contiguous().requires_grad_() for it in (*first.chunk(2, 1), down))
    form, chosen, ones = Form(Gate(), x.dtype, in_order=True), chosen.sort(0).values, x.new_ones(chosen.shape)

    def step() -> None:
        out, _ = begin(form, chosen, x.requires_grad_(), ones, gate, down, None, None, up)
        torch.autograd.grad(out, [x, gate, up, down], grad)

    return step


def measure(name: str, tokens: int, skewed: bool = False, ranks: int = 1) -> dict[str, Any]:
    """With several `ranks`, of one's experts. Each has `tokens`, and is sent a row for each choice of its experts."""
    (width, _, count, k, targets), stock, ours = SHAPES[name], _module(name, ranks), _module(name, ranks)
    if ranks > 1:
        count, tokens, k, targets = count // ranks, tokens * k, 1, (1.3, math.inf)
    liger_dist.apply(ours)
    shares = torch.arange(1, count + 1, device="cuda").float() ** -int(skewed)
    chosen = torch.multinomial(shares.expand(tokens, count), k)
    x, grad = (torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    scores = torch.rand_like(chosen, dtype=torch.bfloat16).requires_grad_(ranks == 1)

    def step(module: Any) -> None:
        trained = [it for it in (x.requires_grad_(), scores, *module.parameters()) if it.requires_grad]
        torch.autograd.grad(module(x, chosen, scores), trained, grad)

    candidates = {"floor": _floor(ours, chosen), "ours": partial(step, ours), "stock": partial(step, stock)}
    if ranks > 1:
        candidates["sorted"] = _sorted(ours, chosen, x, grad)
    times = interleaved(dict(candidates), head_start=True)
    before = torch.cuda.memory_allocated()
    out = ours(x, chosen, scores)
    kept = (torch.cuda.memory_allocated() - before - out.nbytes + x.nbytes) / tokens / 1024
    row = {"shape": name + ", skewed" * skewed, "tokens": tokens, **times, "÷ floor": times["ours"] / times["floor"]}
    row |= {"sorted ÷ floor": times["sorted"] / times["floor"]} if ranks > 1 else {}
    met = targets and not skewed and ("yes" if row["÷ floor"] <= targets[0] and kept <= targets[1] else "NO")  # type: ignore[operator]
    return row | {"KiB a token": kept, "met": met or ""}


def run(quick: bool) -> list[dict[str, Any]]:
    rows = [measure(*case) for case in CASES]
    show("The experts module: ms", rows)
    return rows + run_works(WORKS, quick)


if __name__ == "__main__":
    run(quick=False)
