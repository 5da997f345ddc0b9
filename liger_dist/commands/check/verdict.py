"""Hold the fused step against float64, with stock's own distance from that as the measure."""

import gc
import math
from dataclasses import dataclass
from statistics import median, quantiles

import torch
import transformers
from torch import Tensor

from liger_dist.commands.check.routing import Routing
from liger_dist.commands.check.step import batch_for, cost, gradients
from liger_dist.commands.check.subject import ROWS, Subject
from liger_dist.config import PARTS, Config
from liger_dist.fuse.apply import apply
from liger_dist.layers.linear.float8 import at_any_size
from liger_dist.report import describe_layers

MULTIPLE = 4  # of stock's rounding error, which ours may reach
_NOISE = 0.02  # an error that no rounding in fp32 explains


@dataclass(frozen=True)
class Error:
    """The error of one tensor, relative to its length in float64."""

    name: str
    stock: float
    fused: float
    allowed: float

    @property
    def excess(self) -> float:
        return math.inf if math.isnan(self.fused) else self.fused / self.allowed


def compare(name: str, config: Config, dtype: torch.dtype, length: int) -> bool:
    """Prints the comparison, and returns whether the two agree."""
    transformers.logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    subject = Subject(name, dtype, length, device)
    print(apply(subject.whole, config))
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU, without the Triton kernels"
    print(f"\nComparing {subject.description}, as a {type(subject.whole).__name__}.")
    print(f"One batch of {ROWS} x {subject.length} tokens, on {where}.", flush=True)
    batch, routing = batch_for(subject), Routing()
    with routing.recorded():
        exact = gradients(subject.build(torch.float64), batch)
    wrong: list[Error] = []
    # In fp32 too, where a fault shows that the rounding of 16 bits would cover.
    for each in dict.fromkeys((torch.float32, dtype)):
        gc.collect()
        model, rows, errors = subject.build(each), {}, {}
        for side in ("stock", "fused"):
            report = apply(model, config, enabled=side == "fused", fp8=False)
            with routing.replayed():
                found = gradients(model, batch)
            errors[side], rows[side] = _distances(found, exact), (found["loss"].item(), *cost(model, batch))
            model.zero_grad()
        judged = _judged(errors["stock"], errors["fused"], each)
        _print_table(each, rows, judged)
        wrong += [error for error in judged if error.excess > 1]
        if config.fp8 and each == dtype:
            report = apply(model, config)
            with routing.replayed(), at_any_size():
                _print_fp8(_distances(gradients(model, batch), exact), errors["fused"])
        del model
    lines = *describe_layers(report), *(f"note: {text}" for text in report.notes)
    print("\nAs it ran:", *lines, sep="\n  ")
    if config.loss and "loss" not in report.fused.values() and not (subject.scores_rows or subject.scores_tokens):
        print("\nThe loss is not fused, so the logits are built.")
    for error in sorted(wrong, key=lambda error: -error.excess)[:5]:
        print(f"  {error.name}: error {error.fused:.2e}, against stock's {error.stock:.2e}")
    if wrong:
        parts = ", ".join(f'"{part}"' for part in PARTS if getattr(config, part))
        print(f"\nMISMATCH in {len(wrong)} tensors. To find the part, turn each of {parts} off in turn in --config.")
    else:
        what = f"the loss and all {len(exact) - 1} gradients are within {MULTIPLE} times stock's rounding error"
        print(f"\nOK: {'without FP8, ' * config.fp8}{what}.")
    return not wrong


def _distances(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    """A gradient that is missing is one of zeros."""
    distances, zero = {}, torch.zeros(())
    for name in dict.fromkeys((*exact, *found)):
        right = exact.get(name, zero).double()
        distances[name] = (found.get(name, zero) - right).norm().item() / (right.norm().item() or 1)
    return distances


def _judged(stock: dict[str, float], fused: dict[str, float], dtype: torch.dtype) -> list[Error]:
    if not all(map(math.isfinite, stock.values())):
        remedy = 'enable "bf16" in its place in --config' if dtype == torch.float16 else "check its weights and config"
        raise ValueError(f"the stock model's own loss or gradients are not finite in {dtype}; {remedy}")
    if dtype == torch.float32 and median(stock.values()) > _NOISE:
        raise ValueError(
            "the stock model's own gradients in fp32 are far from those in float64, so no comparison would show a "
            "fault; if it draws random numbers in training, turn that off in its config.json"
        )
    # Stock can be lucky in a small tensor, and the loss is the smallest.
    epsilon = torch.finfo(dtype).eps
    usual, for_loss = max(quantiles(stock.values(), method="inclusive")[-1], epsilon), max(epsilon / 16, 1e-6)
    errors = []
    for name in dict.fromkeys((*stock, *fused)):
        own = stock.get(name, 0)
        errors.append(Error(name, own, fused.get(name, 0), MULTIPLE * max(own, for_loss if name == "loss" else usual)))
    return errors


def _print_fp8(errors: dict[str, float], without: dict[str, float]) -> None:
    """Print FP8's error with no verdict, since its result is meant to differ."""
    print(f"\n{'':<14}{'loss error':>12}{'median gradient error':>24}{'largest':>10}")
    for label, found in (("without FP8", without), ("with FP8", errors)):
        own = [it for name, it in found.items() if name != "loss"]
        print(f"  {label:<12}{found['loss']:>12.1e}{median(own):>24.1e}{max(own):>10.1e}", flush=True)


def _print_table(dtype: torch.dtype, rows: dict[str, tuple[float, int, float]], errors: list[Error]) -> None:
    worst = max(errors[1:], key=lambda error: error.excess)
    print(f"\n{str(dtype).removeprefix('torch.'):<9}{'loss':>11}{'loss error':>12}{'gradient error':>16}", end="")
    print(f"{'peak MiB':>11}{'ms':>10}")
    for side, (loss, peak, seconds) in rows.items():
        print(f"  {side:<7}{loss:>11.6f}{getattr(errors[0], side):>12.1e}{getattr(worst, side):>16.1e}", end="")
        print(f"{peak / 2**20:>11.1f}{seconds * 1000:>10.1f}")
    print(f"  The gradient is that of {worst.name}, the furthest out.", flush=True)
