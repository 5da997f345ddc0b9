"""What the live optimizers of a model hold: measured once they have stepped, and told by their kind before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from liger_dist.engines.engine import COMPACT, Optimizer
from liger_dist.ops._adamw import FORMAT_KEY


def eight_bit(size: int) -> Optimizer:
    """8-bit Adam for weights of `size` bytes. Each moment takes a byte, and 256 of those share an fp32 scale."""
    return Optimizer(2 * (1 + 4 / 256) / size)


def adafactor(size: int, flat: bool, momentum: bool = False) -> Optimizer:
    """Its state is fp32: a row and a column of each matrix, but a whole copy of a flat tensor."""
    return Optimizer((flat + momentum) * 4 / size, "one by one", 4 * 4 / size)


def muon(share: float = 1) -> Optimizer:
    """`share` of the weights have its momentum, and the others Adam's two moments."""
    return Optimizer(2 - share, "one by one", 3)


def described(optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> Optimizer:
    """Describe them as one optimizer. With none, assume the default Adam, with state in the weights' dtype."""
    found, seen = [], set[int]()
    # Of those that step on the same weights, such as one that was dropped and its successor, the one in use counts.
    for optimizer in sorted(optimizers, key=lambda it: -len(it.state)):
        weights = {id(it): it for group in optimizer.param_groups for it in group["params"]}
        weights = weights or {id(it): it for it in optimizer.state}  # ZeRO-3 lists its own only while it steps
        if seen.isdisjoint(weights):
            seen.update(weights)
            found.append((max(sum(map(_bytes, weights.values())), 1), _one(optimizer, [*weights.values()], device)))
    if not found:
        return Optimizer(2, "all" if device.type == "cuda" else "one by one")
    main = max(found, key=lambda it: it[0])[1]
    slots = sum(size * it.slots for size, it in found) / sum(size for size, _ in found)
    return Optimizer(slots, main.temporaries, main.copies, main.compact)


def _one(optimizer: torch.optim.Optimizer, weights: list[Tensor], device: torch.device) -> Optimizer:
    expected = _expected(optimizer, max(weights, key=_bytes, default=None), device)
    ratios = [
        (sum(map(_bytes, state.values())) / size, size) for it, state in optimizer.state.items() if (size := _bytes(it))
    ]
    if expected.compact or not ratios:
        return expected
    # A few weights are gathered just now, and larger than their state was made for. So take the median, of those that
    # are not tiny: a norm's state tells nothing of a matrix's.
    least = sum(size for _, size in ratios) / len(ratios) / 16
    ordered = sorted(ratio for ratio, size in ratios if size >= least)
    return Optimizer(ordered[len(ordered) // 2], expected.temporaries, expected.copies)


def _expected(optimizer: torch.optim.Optimizer, largest: Tensor | None, device: torch.device) -> Optimizer:
    options, name = optimizer.defaults, type(optimizer).__name__.lower()
    size = 2 if largest is None else largest.element_size()
    if FORMAT_KEY in options:
        return COMPACT if size == 2 else Optimizer()
    if "adam" in name and ("8bit" in name or getattr(getattr(optimizer, "args", None), "optim_bits", None) == 8):
        return eight_bit(size)
    if name == "adafactor":
        return adafactor(size, largest is None or largest.ndim < 2, options.get("beta1") is not None)
    if name == "muon":
        return muon()
    if isinstance(optimizer, torch.optim.SGD):
        return Optimizer(bool(options["momentum"]))
    slots = 2 + bool(options.get("amsgrad"))
    if options.get("fused") or "foreach" not in options:
        return Optimizer(slots)
    together = options["foreach"] or (options["foreach"] is None and device.type == "cuda")
    return Optimizer(slots, "all" if together else "one by one")


def _bytes(value: object) -> int:
    """The size of a tensor. A step count, or any other value, counts as 0."""
    return value.numel() * value.element_size() if isinstance(value, Tensor) and value.ndim else 0
