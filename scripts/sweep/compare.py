"""Hold one type, fused, against stock."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from threading import current_thread
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import liger_dist
from liger_dist.config import PARTS
from liger_dist.layers import experts
from liger_dist.layers.attention import documents, qkv
from liger_dist.layers.mixers import patch as mixers
from liger_dist.layers.mixers.rows import DocumentRows
from liger_dist.layers.mlp import Mlp
from liger_dist.layers.norm import Norm
from liger_dist.report import fused_layers
from liger_dist.tokens.layout import TokenLayout
from scripts.sweep.meter import Meter
from scripts.sweep.shrink import AFTER_A_PROMPT, APART, UNEVEN, evaluation, step, switch_dropout_off, tiny_model

TOLERANCE = 2e-4  # of each gradient's length, in fp32

# From the level that keeps most to the one that keeps least.
OPTIONS = ({"activations": "keep"}, {}, {"activations": "mlp", "mlp_tile_tokens": 16}, {"activations": "layer"})
OPTIONS += ({"activations": "offload"},)

_OPS = dict.fromkeys(("rms_norm", "layer_norm", "group_norm", "dyt"), "norm")
_OPS |= {"swiglu": "mlp", "geglu": "mlp", "rope": "rope"}
_BLOCKS: tuple[Any, ...] = ((Norm, "forward", "norm"), (Mlp, "start", "mlp"), (qkv, "rotate_into", "rope"))
_BLOCKS += ((TokenLayout, "unpadded", "unpad"), (documents, "attend", "attention"), (experts, "begin", "experts"))
_BLOCKS += ((mixers, "on_documents", "documents"), (DocumentRows, "joined", "documents"))


@dataclass
class Result:
    model_type: str
    status: str  # "same", "differs" or "untested"
    detail: str = ""
    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # reason by class
    whole: tuple[int, int] = (0, 0)  # the layers that ran none of their own code, and all
    uneven: list[str] = field(default_factory=list)  # the kinds whose padding was dropped, or that had no dense mask
    dense: str = ""  # why not


def difference(found: tuple[Tensor, dict[str, Tensor]], stock: tuple[Tensor, dict[str, Tensor]]) -> str | None:
    if not torch.allclose(found[0], stock[0], rtol=1e-5, atol=0):
        return f"the loss is {found[0].item()}, and stock's is {stock[0].item()}"
    if found[1].keys() != stock[1].keys():
        return f"only one of the two has a gradient for {sorted(found[1].keys() ^ stock[1].keys())[0]}"
    for name, expected in zip(found[1], stock[1], strict=True):
        if name != expected:
            return f"the gradient of {name} arrives in the turn of {expected}, which ZeRO would add it to"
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

    def spy_on(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def spied(*args: Any, **kwargs: Any) -> Any:
            if current_thread() is caller:
                parts.add(part)
            return method(*args, **kwargs)

        return spied

    caller = current_thread()  # the probes run in others
    with ExitStack() as stack:
        for name, part in _OPS.items():
            op = getattr(liger_dist.ops, name)
            stack.enter_context(mock.patch.object(liger_dist.ops, name, partial(spy, part, op)))
        for owner, name, part in _BLOCKS:
            stack.enter_context(mock.patch.object(owner, name, spy_on(part, getattr(owner, name))))
        yield parts


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@contextmanager
def as_one_of_two_ranks() -> Iterator[None]:
    """The order of the gradients is kept only where there are other ranks. Nothing here sends anything to them."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield
    finally:
        dist.destroy_process_group()


def kept_bytes(model: Any) -> int:
    ids = torch.arange(4, 52).view(2, 24)
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with Meter() as meter:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        kept = meter.live
    del loss
    for buffer, before in buffers:
        buffer.data = before
    return kept


def _stock_step(model: Any, kind: str | None) -> tuple[Tensor, dict[str, Tensor]] | None:
    """None if stock itself cannot train on such a batch."""
    try:
        loss, gradients = step(model, kind)
    except Exception:
        model.zero_grad()
        return None
    return (loss, gradients) if all(tensor.isfinite().all() for tensor in (loss, *gradients.values())) else None


def _wanted(model: Any, kinds: Iterable[str | None]) -> dict[Any, Any]:
    """Stock's steps. Where stock lets documents mix in recurrent layers and we do not, each is a row of its own."""
    liger_dist.remove(model)
    wanted = {kind: found for kind in kinds if (found := _stock_step(model, kind))}
    if "packed" in wanted:
        liger_dist.apply(model)
        with reached() as ran:
            step(model, "packed")
        liger_dist.remove(model)
        wanted["packed"] = step(model, APART) if "documents" in ran else wanted["packed"]
    return wanted


def _check_uneven(model: Any, level: str, kind: str, wanted: Any, result: Result) -> str | None:
    report, option = liger_dist.apply(model, activations=level), "attention" if kind == "packed" else "unpad"
    with reached() as ran, as_one_of_two_ranks():
        fault = difference(step(model, kind), wanted)
    notes = [
        text.split(": ", 1)[1].split(";")[0].rstrip(".")
        for text in report.notes
        if f'"{option}" has no effect' in text or "not kept apart" in text
    ]
    if kind == "left" and not fault and any("predicted from padding" in text for text in notes):
        liger_dist.remove(model)  # eager attention gives such a position the mean of all values
        return _check_uneven(model, level, AFTER_A_PROMPT, step(model, AFTER_A_PROMPT), result)
    if level == "lean":
        result.uneven += [kind.partition(",")[0]] * (option in ran or (kind == "packed" and "documents" in ran))
        result.dense = result.dense or (notes or [""])[0]
    return fault or ("its padding ran, with no note" if option == "unpad" and not (option in ran or notes) else None)


def _check_after_evaluation(model: Any, wanted: dict[Any, Any]) -> str | None:
    """What the first call has shown, with no logits and no gradients, must not decide for a training call."""
    liger_dist.remove(model)
    losses = {kind: evaluation(model, kind) for kind in wanted}
    apart, report = evaluation(model, APART), liger_dist.apply(model)
    for kind, right in losses.items():
        with reached() as ran:
            found = right and evaluation(
                model, kind, **{"skip_logits": True} if "loss" in report.fused.values() else {}
            )
        right = apart if kind == "packed" and "documents" in ran else right
        if right is not None and (found is None or not math.isclose(found, right, rel_tol=1e-5)):
            return f"the loss of an evaluation is {found}, and stock's is {right}, on a {kind or 'full'} batch"
    return _check_steps(model, wanted)


def _check_steps(model: Any, wanted: dict[Any, Any]) -> str | None:
    for kind, right in wanted.items():
        with as_one_of_two_ranks():
            if fault := difference(step(model, kind), right):
                return f"{fault}, on a {kind or 'full'} batch"
    return None


def _check_other_class(name: str, model: Any) -> Result:
    """Its layers are those of a causal LM, or of an encoder, so the levels are left out. It is given no images."""
    switch_dropout_off(model)
    result, wanted = Result(name, "same"), _wanted(model, (None, "right", "left"))
    for kind, right in wanted.items():
        liger_dist.apply(model)
        if fault := _check_uneven(model, "lean", kind, right, result) if kind else _check_steps(model, {None: right}):
            return Result(name, "differs", f"{fault}, on a {kind} batch" if kind else fault)
    return result


def check(model_type: str) -> Result:
    """One type against stock, at each level. A level must keep less than the one before, or say why it does not."""
    try:
        model = tiny_model(model_type)
    except Exception as error:
        return Result(model_type, "untested", _describe(error))
    wanted, keys, before = step(model), list(model.state_dict()), None
    result = Result(model_type, "same")
    try:
        if "/" in model_type:
            return _check_other_class(model_type, model)
        for options in OPTIONS:
            report = liger_dist.apply(model, options)
            model.eval().train()
            with reached() as ran, as_one_of_two_ranks():
                fault = difference(step(model), wanted)
            if list(model.state_dict()) != keys:
                fault = "the keys of state_dict differ"
            kept, level = kept_bytes(model), options.get("activations", "lean")
            if before is not None and kept >= before and not any(f'"{level}"' in text for text in report.notes):
                fault = fault or f"it keeps {kept} bytes against {before} at the level before, and has no note"
            if fault:
                return Result(model_type, "differs", f"{fault}, with options {options}")
            before = kept
            if not options:
                # The head leaves `fused` by itself when a step has not reached it.
                ran |= {"mlp"} if "experts" in ran else set()
                listed = {"mlp" if part == "experts" else part for part in report.fused.values()}
                result.fused = [part for part in PARTS if part in listed and part in {"loss", *ran}]
                result.fused += ["experts"] * ("experts" in ran)
                classes = {name: type(module).__name__ for name, module in model.named_modules()}
                result.skipped = {classes.get(name, name): reason for name, reason in report.skipped.items()}
                result.whole = fused_layers(report)
        switch_dropout_off(model)  # on the real tokens alone it draws other masks
        wanted = _wanted(model, (None, *UNEVEN))
        for level, kind in product(("layer", "lean"), filter(None, wanted)):
            if fault := _check_uneven(model, level, kind, wanted[kind], result):
                return Result(model_type, "differs", f"{fault}, on a {kind} batch at {level}")
        if fault := _check_after_evaluation(model, wanted):
            return Result(model_type, "differs", f"{fault}, after a first call in eval mode")
    except Exception as error:
        return Result(model_type, "differs", _describe(error))
    return result
