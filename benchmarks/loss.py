"""The head and its cross-entropy, forward plus backward in bf16: time over the floor, scratch and gradient error.

python -m benchmarks.loss [--quick]
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import interleaved, peak_bytes, show
from liger_dist import ops
from liger_dist.ops._cross_entropy import Options, head_cross_entropy
from liger_dist.ops._head import Head
from liger_dist.ops._tokens import Labels

MOST_SCRATCH_MIB = 1.1 * 1024
MOST_ERROR = 4e-3, 4.5e-3  # of the gradients of the hidden states and of the weight


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    width: int
    vocabulary: int
    target: float | None = None  # time over floor
    ignored: float = 0.0
    frozen: bool = False
    softcap: float | None = None
    peers: bool = True


LLAMA = Case("Llama 3 8B", 8192, 4096, 128256, 1.10)
GEMMA = Case("Gemma 2 2B", 8192, 2304, 256000, 1.15)
CASES = [
    LLAMA,
    GEMMA,
    replace(GEMMA, name="Gemma 2 2B, softcap", softcap=30.0),
    Case("Qwen3 0.6B", 16384, 1024, 151936, 1.15),
    replace(LLAMA, name="Llama, half ignored", ignored=0.5, target=1.18),
    replace(LLAMA, name="Llama, head frozen", frozen=True, target=1.20),
    replace(LLAMA, name="Llama, one token added", vocabulary=128257, target=1.15),
    Case("Odd sizes", 5000, 2048, 50257, 1.20, ignored=0.2),
    # Nothing was tuned on the rest.
    replace(LLAMA, name="Llama, ten times the tokens", tokens=81920, target=None, peers=False),
    Case("GPT-2 XL", 8192, 1600, 50257),
    Case("Mistral 7B", 16384, 4096, 32768),
    Case("Qwen2.5 14B, short batch", 1000, 5120, 152064),
    Case("SmolLM2 135M", 4096, 576, 49152),
]


def inputs(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(case.tokens, case.width, device="cuda", dtype=torch.bfloat16)
    weight = 0.02 * torch.randn(case.vocabulary, case.width, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(case.vocabulary, (case.tokens,), device="cuda")
    target[torch.rand(case.tokens, device="cuda") < case.ignored] = -100
    return hidden.requires_grad_(), weight.requires_grad_(not case.frozen), target


def eager(hidden: Tensor, weight: Tensor, target: Tensor, softcap: float | None, reduction: str = "mean") -> Tensor:
    logits = hidden @ weight.T
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.float(), target, reduction=reduction)


def liger(hidden: Tensor, weight: Tensor, target: Tensor, softcap: float | None, memory: int | None = None) -> Tensor:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Function

    settings = None, None, -100, 0.0, 0.0, "mean", softcap, False, None, False, False, False, None, None
    return Function.apply(hidden, weight, target, *settings, *([memory] if memory else []))[0]


def floor(hidden: Tensor, weight: Tensor, target: Tensor) -> Callable[[], None]:
    """The bare GEMMs, unchunked, on the tokens that count and an aligned vocabulary. At most 16384 tokens a pass."""
    rows, aligned = hidden.detach()[target >= 0], weight.detach()[: len(weight) // 64 * 64]

    def run() -> None:
        for part in rows.split(16384):
            logits = part @ aligned.T
            logits @ aligned
            if weight.requires_grad:
                logits.T @ part

    return run


def as_in_a_model(hidden: Tensor, weight: Tensor, target: Tensor) -> Callable[..., Tensor]:
    """Our loss with its labels counted beforehand, so that it never waits for the card."""
    head = Head.checked(hidden, weight, None, target.shape)
    tokens = Labels(target, -100).tokens(head.vocabulary, hidden.device)
    return lambda *_, softcap: head_cross_entropy(head, tokens, Options(softcap=softcap), 1024)


def exact_gradients(case: Case, hidden: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    """In fp32, with TF32 products: they take the bf16 inputs exactly, and add 2e-4 at most."""
    wide = [tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in (hidden, weight)]
    torch.set_float32_matmul_precision("high")
    for start in range(0, case.tokens, 2048):
        rows = slice(start, start + 2048)
        (eager(wide[0][rows], wide[1], target[rows], case.softcap, "sum") / (target >= 0).sum()).backward()
    torch.set_float32_matmul_precision("highest")
    return [tensor.grad for tensor in wide if tensor.grad is not None]


def measure(case: Case, quick: bool) -> list[dict[str, Any]]:
    hidden, weight, target = inputs(case)
    trained = [tensor for tensor in (hidden, weight) if tensor.requires_grad]
    losses: dict[str, Callable[..., Tensor]] = {"liger-dist": ops.linear_cross_entropy}
    if case.peers and not quick:
        torch.compiler.reset()
        losses |= {"eager": eager, "torch.compile": torch.compile(eager, dynamic=False)}
        if find_spec("liger_kernel"):
            losses |= {"Liger": liger} | {f"Liger tuned ({n})": partial(liger, memory=n) for n in (8, 16)}

    def step(loss: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(hidden, weight, target, softcap=case.softcap), trained)

    steps = {name: partial(step, loss) for name, loss in losses.items()}
    gemms, repeats = floor(hidden, weight, target), 3 if case.tokens > 20000 else 7
    times = interleaved({"floor": gemms, **steps}, repeats)
    queued = {"floor": gemms, "ours": partial(step, as_in_a_model(hidden, weight, target))}
    ahead = interleaved(queued, repeats, head_start=True)
    exact, rows = exact_gradients(case, hidden, weight, target), []
    for name, run_step in steps.items():
        scratch = (peak_bytes(run_step) - sum(tensor.nbytes for tensor in trained)) / 2**20
        errors = [((a.float() - b).norm() / b.norm()).item() for a, b in zip(run_step(), exact, strict=True)]
        ratio = times[name] / times["floor"]
        row = {"case": case.name, "by": name, "ms": times[name], "÷ floor": ratio, "scratch MiB": scratch}
        row |= dict(zip(("hidden error", "weight error"), errors, strict=False))
        if name == "liger-dist":
            kept = scratch <= MOST_SCRATCH_MIB and all(e <= most for e, most in zip(errors, MOST_ERROR, strict=False))
            row |= {"within bounds": "yes" if kept else "NO", "host ahead": ahead["ours"] / ahead["floor"]}
            if case.target:
                row |= {"target": case.target, "met": "yes" if ratio <= case.target else "NO"}
        rows.append(row)
    return rows


def run(quick: bool) -> list[dict[str, Any]]:
    """`quick` leaves the peers out."""
    rows = [row for case in CASES for row in measure(case, quick)]
    show("Loss layer", rows)
    return rows


if __name__ == "__main__":
    run("--quick" in sys.argv)
