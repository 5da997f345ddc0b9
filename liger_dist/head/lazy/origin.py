"""The call of a head that lazy logits come from: it holds the operands, and knows whether they can still be used."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from liger_dist._internals.autograd import Context, never_compiled, version
from liger_dist._internals.subclass import reaches_all_leaves
from liger_dist._internals.tracing import keeps_graph
from liger_dist.head.lazy.gradient import PORT, HeadGradient
from liger_dist.head.split import Split
from liger_dist.ops._head import Head
from liger_dist.ops._linear import linear_order
from liger_dist.ops._node import Node
from liger_dist.ops._sink import set_gradient_order

_MOST_WAITS = 8  # calls, which may all belong to one step
REMEDY = "pass skip_logits=False to the model"


@dataclass
class Uses:
    """What a script has turned out to do with one model's logits. Later calls are planned by it."""

    has_read: bool = False  # or has at least had the chance
    has_built: bool = False
    reads_padding: bool = False
    has_watched: bool = False  # a call has kept its padding, and the script has had the chance to read it
    trains_on_whole: bool = False  # a gradient has come back through logits that had to be built
    _values: "weakref.ref[object] | None" = None  # the first that were computed while a call watched
    _waits: int = 0

    def watch(self, values: object) -> None:
        self._values = self._values or weakref.ref(values)

    def spares_padding(self) -> bool:
        """For a new call. Values that the script still keeps, as for an epoch's metrics, may be read at any time."""
        is_kept = self._values is not None and self._values() is not None
        self._waits += is_kept
        if is_kept and self._waits == _MOST_WAITS:
            gc.collect()  # a compiler's garbage may hold them
        self.reads_padding |= self._waits > _MOST_WAITS
        return self.has_watched and not is_kept and not self.reads_padding


@dataclass(frozen=True)
class Padding:
    positions: Callable[[], Tensor]  # one flag for each row of the logits
    # The head's input from a second run, with or without a graph. None if the call has only watched its padding.
    again: Callable[[bool], Tensor] | None
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # that input, and what it has been sent

    def finish_backward(self) -> None:
        """An engine would take a backward through the second run for another step's."""
        if not self.gradients:
            return
        inputs, gradients = zip(*self.gradients, strict=True)
        self.gradients.clear()
        if dist.is_initialized() or torch.is_grad_enabled() or not reaches_all_leaves():
            raise RuntimeError(
                "the logits get a gradient at the padding, which the call has dropped; mask the loss there, or "
                f"{REMEDY}. Later calls keep their padding."
            )
        torch.autograd.backward(inputs, gradients, retain_graph=True)  # both runs may share the graph of an input


class OwnLoss(NamedTuple):
    """The loss that the head's call has computed, and what it was computed from."""

    value: Tensor
    arguments: object


class Origin:
    """Made inside the head's call, where an engine has gathered the weight. Holding that needs no other rank later.

    Autograd reaches the operands only through ports: empty tensors, whose gradient is a `HeadGradient`.
    """

    def __init__(
        self, head: Head, scratch_mib: float, is_read: bool, sharded: bool, borrowed: bool, split: Split | None
    ) -> None:
        """A `borrowed` weight lies in memory that FSDP will free.

        Logits that are expected to be read stay readable while they live, at the cost of a copy of the weight.
        """
        tensors = head.hidden, head.weight, head.bias, head.frozen
        self.scratch_mib, self.dtype, self.device = scratch_mib, head.dtype, head.hidden.device
        self.rows, self.classes, self._split = head.hidden.shape[:-1].numel(), head.classes, split
        self._loss: Tensor | None = None
        self.loss_arguments: object = None
        self.has_bias = head.bias is not None
        self.needs = [it is not None and it.requires_grad and torch.is_grad_enabled() for it in tensors[:3]]
        self.uses, self.on_build = Uses(), lambda use: None
        self.padding: Padding | None = None
        self.is_used = self.is_differentiated = False
        self._is_read, self._sharded, self._borrowed, self._is_copy = is_read, sharded, borrowed, False
        # An engine's own writes to the weight would count as changes.
        self._tensors: Any = [it if it is None else it.data if sharded else it.detach() for it in tensors]
        self._versions = self._read_versions()
        self._sample, self._is_stale = self._read_sample().clone(), False
        self._weights = {id(it) for it in tensors[1:] if it is not None and it.requires_grad}
        _live_origins().add(self)
        if is_read:
            self._hold()

    def first_port(self, head: Head, loss: OwnLoss | None) -> Tensor:
        if loss is not None:
            self._loss, self.loss_arguments = loss.value.detach(), loss.arguments
        port = _Enter.apply(self, head.hidden, head.weight, head.bias, None if loss is None else loss.value)
        set_gradient_order(linear_order(head.weight, head.bias, head.dtype), port)
        return port

    def head(self, port: Tensor | None, filled: bool = False) -> Head:
        """With one row a token. It is a constant if there is no port. `filled` has the true values at the padding."""
        self._hold()
        hidden, weight, bias = self._tensors[:3] if port is None else _Open.apply(port, self)
        hidden = hidden.reshape(self.rows, hidden.shape[-1])
        if filled and self.padding is not None and self.padding.again is not None:
            second = self.padding.again(torch.is_grad_enabled() and hidden.requires_grad)
            hidden = _Fill.apply(hidden, [second], self.padding)
        head = Head(hidden, weight, bias, self.dtype, self._tensors[3])
        return head if self._split is None else self._split.as_returned(head)

    def own_loss(self, port: Tensor | None) -> Tensor:
        """Its gradient goes back through the logits, so that it passes whatever an engine has put on those."""
        assert self._loss is not None
        self.is_differentiated |= port is not None
        return self._loss if port is None else _OpenLoss.apply(port, self._loss)

    def _hold(self) -> None:
        """Raises unless the operands are still those of the call."""
        weights = [] if self._tensors is None else [it for it in self._tensors[1:] if it is not None]
        if not weights or not all(it.untyped_storage().nbytes() for it in weights):
            raise RuntimeError(f"the logits are read when the head's weight is no longer gathered; {REMEDY}")
        if self._read_versions() != self._versions:
            raise RuntimeError(f"the logits are read after the head's weight or input has been changed; {REMEDY}")
        if self._borrowed:
            self._copy_weight()

    def _copy_weight(self) -> None:
        if not self._is_copy:
            self._tensors[1:] = [it if it is None else it.clone() for it in self._tensors[1:]]
            self._is_copy, self._versions = True, self._read_versions()

    def begin_use(self) -> None:
        if not self._is_stale:
            self._hold()
        if self._is_stale or not torch.allclose(self._read_sample(), self._sample, 0, 0, equal_nan=True):
            raise RuntimeError(
                "the logits are read after a step has changed the weights, and liger-dist has not built them before "
                f"it; read them earlier, or {REMEDY}"
            )
        self.is_used = True
        self._had_chance()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An engine's optimizer has other tensors than the model, so any of its steps may change this head."""
        stepped = (it for group in optimizer.param_groups for it in group["params"]) if self._weights else ()
        if self._sharded or any(id(it) in self._weights or type(it) is Tensor for it in stepped):
            if self._is_read and self._read_versions() == self._versions:
                self._copy_weight()
            self._is_stale = not self._is_copy

    def release(self) -> None:
        """In backward, from where on the engine would not hold the gathered weight."""
        if self._sharded and not self._is_read and not keeps_graph():
            self._tensors = None

    def watch(self, loss: Tensor) -> None:
        """For the backward of the model's own loss, which a script may keep for much longer than the logits."""
        reference = weakref.ref(self)

        def passed(_: Tensor) -> None:
            if (origin := reference()) is not None:
                origin._had_chance()
                if not origin.is_used:
                    origin.release()

        loss.register_hook(passed)

    def _had_chance(self) -> None:
        self.uses.has_read = True
        self.uses.has_watched |= self.padding is not None

    def _read_sample(self) -> Tensor:
        """One column of the weight. It shows a write through `.data`, which no version does."""
        return next(it for it in (self._tensors[3], self._tensors[1]) if it is not None)[:, 0]

    def _read_versions(self) -> list[int]:
        return [version(it) for it in self._tensors if it is not None and not it.is_inference()]


@cache
def _live_origins() -> "weakref.WeakSet[Origin]":
    origins = weakref.WeakSet[Origin]()

    @never_compiled
    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for origin in [*origins]:
            origin.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
    return origins


class _Enter(Node):
    @staticmethod
    def forward(ctx: Context, origin: Origin, *operands: Tensor | None) -> Tensor:
        ctx.origin, ctx.forms = origin, [it if it is None else (it.shape, it.dtype) for it in operands]
        ctx.set_materialize_grads(False)
        return torch.empty_like(PORT, device=origin.device)

    @staticmethod
    def backward(ctx: Context, grad: HeadGradient | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        origin, found = ctx.origin, list(grad.total())
        origin.release()
        if origin.padding is not None:
            origin.padding.finish_backward()
        for place, needed in enumerate(origin.needs):
            # The other ranks have a gradient, so this one needs one too. The call's own loss gives all three.
            if needed and found[place] is None and found[-1] is None:
                found[place] = torch.zeros(ctx.forms[place][0], dtype=ctx.forms[place][1], device=origin.device)
        return None, *found


class _Open(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, port: Tensor, origin: Origin) -> tuple[Tensor | None, ...]:
        operands = [it if it is None else it.detach() for it in origin._tensors[:3]]
        constants = (it for it, needed in zip(operands, origin.needs, strict=True) if it is not None and not needed)
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        ctx.device = port.device
        return tuple(operands)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> tuple[Tensor, None]:
        return HeadGradient.of(PORT, ctx.device, [(1.0, (*grads, None))]), None


class _OpenLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, port: Tensor, loss: Tensor) -> Tensor:
        ctx.device = port.device
        return loss.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return HeadGradient.of(PORT, ctx.device, [(1.0, (None, None, None, grad))]), None


class _Fill(Node):
    """Puts a second run's values at the padding. No edge can lead there, since its graph is newer than the logits'."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, second: list[Tensor], padding: Padding) -> Tensor:
        ctx.second, ctx.at, ctx.gradients = second[0], padding.positions()[:, None], padding.gradients
        return torch.where(ctx.at, ctx.second.reshape(hidden.shape), hidden)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        if (there := grad * ctx.at).any():
            ctx.gradients.append((ctx.second, there.view_as(ctx.second)))
        return grad * ~ctx.at, None, None
