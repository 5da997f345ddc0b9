"""The layer kernels beside eager PyTorch, torch.compile and Liger: bf16, forward plus backward, on one GPU.

python -m benchmarks.layers [--quick]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import interleaved, show
from liger_dist import ops

TOKENS = 65536
EPS = 1e-6
# Steps in one timing. They are queued ahead, since the host's time has a table of its own.
STEPS = 4
# We must reach this share of the better peer's speed, and take at most this share of Liger's host time.
SPEED_TARGET = 0.97
HOST_TARGET = 0.5


@dataclass(frozen=True)
class Case:
    name: str
    # The inputs for a number of tokens. Those that require a gradient get one.
    inputs: Callable[[int], list[Tensor]]
    # How often a tensor the size of the first input must be read or written, in forward and backward together.
    passes: float
    ours: Callable[..., Any]
    eager: Callable[..., Any]
    # Takes Liger's functional module first.
    liger: Callable[..., Any]
    # Left out of a quick run.
    extra: bool = False


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def _rope_inputs(tokens: int) -> list[Tensor]:
    length = min(tokens, 2048)
    heads = [x.detach().transpose(1, 2) for x in _random(*((tokens // length, length, n, 128) for n in (32, 8)))]
    angles = torch.randn(1, length, 64, device="cuda").repeat(1, 1, 2)
    return [*(x.requires_grad_() for x in heads), angles.cos().bfloat16(), angles.sin().bfloat16()]


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(x * cos[:, None] + torch.cat((-x[..., 64:], x[..., :64]), -1) * sin[:, None] for x in (q, k))


def _rms_case(width: int, heads: int = 1, extra: bool = False) -> Case:
    return Case(
        f"RMSNorm, {width}" if heads == 1 else f"RMSNorm, {heads} heads of {width}",
        lambda tokens: _random((tokens * heads, width), (width,)),
        5,
        partial(ops.rms_norm, eps=EPS),
        _rms_norm,
        lambda liger, x, weight: liger.liger_rms_norm(x, weight, EPS),
        extra,
    )


CASES = [
    _rms_case(4096),
    _rms_case(128, heads=32),
    Case(
        "LayerNorm, 4096",
        lambda tokens: _random((tokens, 4096), (4096,), (4096,)),
        5,
        partial(ops.layer_norm, eps=EPS),
        lambda x, weight, bias: F.layer_norm(x, (4096,), weight, bias, EPS),
        lambda liger, *inputs: liger.liger_layer_norm(*inputs, EPS),
    ),
    Case(
        "SwiGLU, 14336",
        lambda tokens: _random((tokens, 14336), (tokens, 14336)),
        8,
        ops.swiglu,
        lambda gate, up: F.silu(gate) * up,
        lambda liger, *inputs: liger.liger_swiglu(*inputs),
    ),
    Case(
        "RoPE, 32 + 8 heads of 128",
        _rope_inputs,
        4 * (32 + 8) / 32,
        ops.rope,
        _rope,
        lambda liger, *inputs: liger.liger_rope(*inputs),
    ),
    _rms_case(2304, extra=True),
    Case(
        "Add + RMSNorm, 4096",
        lambda tokens: _random((tokens, 4096), (tokens, 4096), (4096,)),
        8,
        partial(ops.add_rms_norm, eps=EPS),
        _add_rms_norm,
        lambda liger, *inputs: liger.liger_fused_add_rms_norm(*inputs, EPS),
        extra=True,
    ),
    Case(
        "GeGLU, 9216",
        lambda tokens: _random((tokens, 9216), (tokens, 9216)),
        8,
        ops.geglu,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        lambda liger, *inputs: liger.liger_geglu(*inputs),
        extra=True,
    ),
    Case(
        "DyT, 4096",
        lambda tokens: _random((tokens, 4096), (1,), (4096,), (4096,)),
        5,
        ops.dyt,
        lambda x, alpha, weight, bias: weight * torch.tanh(alpha * x) + bias,
        lambda liger, *inputs: liger.liger_dyt(*inputs),
        extra=True,
    ),
    Case(
        "GroupNorm, 512 channels of 1024 in 32 groups",
        lambda tokens: _random((max(tokens // 256, 1), 512, min(tokens, 1024)), (512,), (512,)),
        5,
        lambda x, weight, bias: ops.group_norm(x, 32, weight, bias, EPS),
        lambda x, weight, bias: F.group_norm(x, 32, weight, bias, EPS),
        lambda liger, *inputs: liger.liger_group_norm(*inputs, 512, 32, EPS),
        extra=True,
    ),
]


def _steps(
    function: Callable[..., Any], inputs: list[Tensor], count: int, together: bool = False
) -> Callable[[], None]:
    """Forward and backward, `count` times, on tensors of its own: Liger overwrites inputs and gradients.

    `together` gives them all one backward, as in a model, so that starting autograd's thread counts once. Each then
    has its own inputs, or autograd's sums of their gradients would count too.
    """
    sets = count if together else 1
    copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in range(sets)]
    wanted = [x for copy in copies for x in copy if x.requires_grad]
    results = function(*copies[0])
    grads = [torch.randn_like(out) for out in (results if isinstance(results, tuple) else (results,))]

    def steps() -> None:
        for _ in range(count):
            torch.autograd.grad(function(*copies[0]), wanted, grads)

    def in_one_graph() -> None:
        results = [function(*copy) for copy in copies]
        outputs = [out for result in results for out in (result if isinstance(result, tuple) else (result,))]
        torch.autograd.grad(outputs, wanted, grads * count)

    return in_one_graph if together else steps


class _Idle(torch.autograd.Function):
    """The floor of the host's time: a node that allocates its result and its gradients, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return tuple([torch.empty_like(x) if x.requires_grad else None for x in ctx.saved_tensors])


def _liger(case: Case, inputs: list[Tensor], count: int, together: bool = False) -> dict[str, Callable[[], None]]:
    """Liger as a candidate, if it is installed and runs this case."""
    if find_spec("liger_kernel") is None:
        return {}
    try:
        steps = _steps(
            partial(case.liger, import_module("liger_kernel.transformers.functional")), inputs, count, together
        )
        steps()
    except Exception as error:
        print(f"Liger failed on {case.name}: {error!r:.200}")
        return {}
    return {"Liger": steps}


def _bandwidth(case: Case) -> dict[str, Any]:
    inputs = case.inputs(TOKENS)
    functions = {"ours": case.ours, "eager": case.eager, "compile": torch.compile(case.eager, dynamic=False)}
    candidates: dict[str, Callable[[], object]] = {name: _steps(f, inputs, STEPS) for name, f in functions.items()}
    source = torch.randn(2**29, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    candidates |= _liger(case, inputs, STEPS)
    times = interleaved({**candidates, "copy": lambda: [target.copy_(source) for _ in range(STEPS)]}, head_start=True)
    floor = times.pop("copy") * case.passes * inputs[0].nbytes / (2 * source.nbytes)
    shares = {name: 100 * floor / ms for name, ms in times.items()}
    goal = SPEED_TARGET * max(shares["compile"], shares.get("Liger", 0))
    row = {"kernel": case.name, "measure": "% of copy", "ours, ms": times["ours"] / STEPS, **shares}
    return {**row, "target": goal, "result": "pass" if shares["ours"] >= goal else "miss"}


def _host(case: Case, together: bool, count: int = 50) -> dict[str, Any]:
    inputs = case.inputs(8)
    functions = {"ours": case.ours, "eager": case.eager, "idle node": _Idle.apply}
    candidates = {name: _steps(function, inputs, count, together) for name, function in functions.items()}
    candidates |= _liger(case, inputs, count, together)
    rounds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(16):
        for name, steps in candidates.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            steps()
            rounds[name].append((time.perf_counter() - start) * 1e6 / count)
    times = {name: statistics.median(found[1:]) for name, found in rounds.items()}
    row: dict[str, Any] = {"kernel": case.name, "measure": "µs, in a graph" if together else "µs, alone", **times}
    if "Liger" in times:
        goal = HOST_TARGET * times["Liger"]
        row |= {"target": goal, "result": "pass" if times["ours"] <= goal else "miss"}
    return row


def run(quick: bool) -> list[dict[str, Any]]:
    """Print both tables and return their rows. `quick` keeps to the five main kernels."""
    cases = [case for case in CASES if not (quick and case.extra)]
    bandwidth = [_bandwidth(case) for case in cases]
    show(f"Layer kernels: share of copy bandwidth, {TOKENS} tokens, {torch.cuda.get_device_name()}", bandwidth)
    host = [_host(case, together) for together in (False, True) for case in cases]
    show("Layer kernels: host time of forward plus backward on 8 tokens, autograd's own included", host)
    return bandwidth + host


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the five main kernels")
    run(parser.parse_args().quick)
