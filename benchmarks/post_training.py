"""Distillation, GRPO and DPO at the head of Llama 3 8B, in bf16: `python -m benchmarks.post_training [--quick]`.

The floor is the bare GEMMs that the result needs: three for the model that trains, and one for a teacher or for DPO's
reference. GRPO is given its reference's log-probabilities. `--quick` leaves Liger out, and with it torch.compile.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.timing import interleaved, peak_bytes, show
from liger_dist import losses, ops

SEQUENCES, LENGTH, WIDTH, VOCABULARY = 8, 1024, 4096, 128256
DEVICE = "cuda"
MOST_SCRATCH_MIB = 1.1 * 1024

Loss = Callable[[], Tensor]


@dataclass
class Case:
    name: str
    gemms: int
    target: float | None
    exact: Callable[[Tensor, Tensor], Tensor]  # of the hidden states and the weight, in fp32
    ours: Loss
    peers: dict[str, Loss] = field(default_factory=dict)


class Problem:
    def __init__(self) -> None:
        torch.manual_seed(0)
        normal = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
        self.hidden = normal(SEQUENCES, LENGTH, WIDTH).requires_grad_()
        self.weight = (normal(VOCABULARY, WIDTH) * (2 / WIDTH**0.5)).requires_grad_()
        self.teacher = normal(SEQUENCES, LENGTH, WIDTH), normal(VOCABULARY, WIDTH) * (2 / WIDTH**0.5)
        self.target = torch.randint(VOCABULARY, (SEQUENCES, LENGTH), device=DEVICE)
        self.mask = torch.ones_like(self.target, dtype=torch.bool)

    def floor(self, gemms: int) -> None:
        hidden, weight = self.hidden.detach().flatten(0, 1), self.weight.detach()
        if gemms == 4:
            torch.mm(self.teacher[0].flatten(0, 1), self.teacher[1].T)
        logits = hidden @ weight.T
        torch.mm(logits, weight)
        torch.mm(logits.T, hidden)

    def gradients(self, loss: Loss) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss(), (self.hidden, self.weight))

    def logprobs(self) -> Tensor:
        return ops.linear_logprobs(self.hidden, self.weight, self.target)

    def exact_logprobs(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return by_sequence(lambda x, t: -F.cross_entropy(x @ weight.T, t, reduction="none"), hidden, self.target)


def by_sequence(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    return torch.stack([checkpoint(function, *row, use_reentrant=False) for row in zip(*tensors, strict=True)])


def liger(module: str, name: str, *arguments: Any, **options: Any) -> Loss:
    def loss() -> Tensor:
        result = getattr(import_module(f"liger_kernel.{module}"), name)(**options)(*arguments)
        return result[0] if isinstance(result, tuple) else result

    return loss


def distillation(p: Problem, beta: float) -> Case:
    def exact(hidden: Tensor, weight: Tensor) -> Tensor:
        teacher_weight = p.teacher[1].float()

        def divergence(x: Tensor, teacher_x: Tensor) -> Tensor:
            log_p, log_q = (x @ weight.T).log_softmax(1), (teacher_x.float() @ teacher_weight.T).log_softmax(1)
            kl = partial(F.kl_div, reduction="batchmean", log_target=True)
            if beta in (0, 1):
                return kl(log_q, log_p) if beta else kl(log_p, log_q)
            log_m = torch.lerp(log_p.exp(), log_q.exp(), beta).log()
            return beta * kl(log_m, log_q) + (1 - beta) * kl(log_m, log_p)

        return by_sequence(divergence, hidden, p.teacher[0]).mean()

    flat = p.hidden.flatten(0, 1), p.weight, p.teacher[0].flatten(0, 1), p.teacher[1], p.target.flatten()
    peers = {"Liger fused": liger("transformers", "LigerFusedLinearJSD", *flat, jsd_beta=beta)}
    if beta == 0.5:  # each beta would be compiled anew
        weights = {"weight_hard_loss": 0.0, "weight_soft_loss": 1.0}
        peers["Liger chunked"] = liger("chunked_loss", "LigerFusedLinearJSDLoss", *flat, beta=beta, **weights)
    ours = partial(ops.linear_distillation, p.hidden, p.weight, *p.teacher, p.target, beta=beta)
    return Case(f"distillation, beta {beta}", 4, 1.30, exact, ours, peers)


def grpo(p: Problem) -> Case:
    with torch.no_grad():
        now = p.logprobs()
    advantages, reference = torch.randn(SEQUENCES, device=DEVICE), now + 0.3 * torch.randn_like(now)

    def loss(logprobs: Tensor) -> Tensor:
        return losses.grpo(logprobs, advantages, p.mask, reference=reference, beta=0.04)[0]

    arguments = p.hidden, p.weight, p.target, p.mask.float(), advantages, None, reference
    peers = {"Liger chunked": liger("chunked_loss", "LigerFusedLinearGRPOLoss", *arguments, loss_type="grpo")}
    return Case("GRPO", 3, 1.50, lambda *t: loss(p.exact_logprobs(*t)), lambda: loss(p.logprobs()), peers)


def dpo(p: Problem) -> Case:
    beta = 0.01  # the two models are unrelated, and a larger one would saturate the sigmoid

    def exact(hidden: Tensor, weight: Tensor) -> Tensor:
        reference = p.exact_logprobs(*(tensor.float() for tensor in p.teacher))
        return losses.dpo(p.exact_logprobs(hidden, weight), reference, p.mask, beta=beta)[0]

    def ours() -> Tensor:
        return losses.dpo(p.logprobs(), ops.linear_logprobs(*p.teacher, p.target), p.mask, beta=beta)[0]

    arguments = p.weight, p.hidden, p.target, None, *p.teacher
    peers = {"Liger chunked": liger("chunked_loss", "LigerFusedLinearDPOLoss", *arguments, beta=beta)}
    return Case("DPO", 4, None, exact, ours, peers)


def measure(p: Problem, case: Case, quick: bool) -> list[dict[str, Any]]:
    wide = [tensor.detach().float().requires_grad_() for tensor in (p.hidden, p.weight)]
    right = torch.autograd.grad(case.exact(*wide), wide)
    del wide
    rows: dict[str, dict[str, Any]] = {}
    timed: dict[str, Callable[[], object]] = {"floor": partial(p.floor, case.gemms)}
    for who, loss in ({"liger-dist": case.ours} | ({} if quick else case.peers)).items():
        step = partial(p.gradients, loss)
        rows[who] = {"loss": case.name, "by": who}
        try:
            errors = [
                ((found - exact).norm() / exact.norm()).item() for found, exact in zip(step(), right, strict=True)
            ]
        except Exception as error:
            if who not in case.peers:
                raise
            rows[who]["result"] = f"failed: {type(error).__name__}: {' '.join(str(error).split())[:60]}"
            continue
        scratch = (peak_bytes(step) - p.hidden.nbytes - p.weight.nbytes) / 2**20
        rows[who] |= {"ms": None, "x floor": None, "scratch MiB": scratch, "gradient error": max(errors)}
        timed[who] = step
    times = interleaved(timed, repeats=3)
    for who in timed.keys() - {"floor"}:
        rows[who] |= {"ms": times[who], "x floor": times[who] / times["floor"]}
    if case.target is not None:
        ours = rows["liger-dist"]
        met = ours["x floor"] <= case.target and ours["scratch MiB"] <= MOST_SCRATCH_MIB
        ours |= {"target": case.target, "result": "pass" if met else "miss"}
    return list(rows.values())


def run(quick: bool) -> list[dict[str, Any]]:
    p = Problem()
    cases = [*(distillation(p, beta) for beta in (0, 0.5, 1)), grpo(p), dpo(p)]
    rows = [row for case in cases for row in measure(p, case, quick)]
    show(f"Post-training losses, {SEQUENCES * LENGTH} x {WIDTH} x {VOCABULARY}, forward and backward", rows)
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="without Liger")
    run(parser.parse_args().quick)
