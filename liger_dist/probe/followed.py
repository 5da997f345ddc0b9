"""Follow tokens through a clone further than its results show: into backward, and into whatever it keeps of them.

A router's balancing loss counts the padding, and it may be added in backward or be stored for the script to add.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._internals.autograd import DISPATCH_MODE, Operator
from liger_dist._internals.modules import contents
from liger_dist._types import Args, Kwargs
from liger_dist.probe.branches import NoBranches
from liger_dist.probe.samples import sample
from liger_dist.probe.trace import TorchFunction
from liger_dist.report import Declined

_KEEPS = "something is kept of all tokens together, such as a loss or a count"
_Mode: Any = DISPATCH_MODE.value


class _NoCollectives(_Mode):
    """A clone must start no collective: the other ranks would take it for one of the real step."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if "c10d" in operator.namespace:
            raise Declined("it talks to other ranks")
        return operator(*args, **(kwargs or {}))


class Followed(TorchFunctionMode):
    """A context for one call of the clone `copy`. It stops at a loss, before that can join those of the real step."""

    expects_loss = False

    def __init__(self, copy: nn.Module, foreign: bool, attends: bool = False) -> None:
        """`foreign` says whether any of the code is a user's. If it `attends`, no model's code may branch either."""
        super().__init__()
        self._copy, self._others = copy, ExitStack()
        self._branches = NoBranches(attends) if foreign or attends else nullcontext()

    def __enter__(self) -> Self:
        self._others.enter_context(_NoCollectives() if DISPATCH_MODE else nullcontext())
        self._others.enter_context(self._branches)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._others.close()

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.expects_loss and isinstance(result, Tensor) and result.requires_grad and not result.ndim:
            raise Declined(_KEEPS)
        return result

    def start(self, x: Tensor) -> Tensor:
        """Return the tensor that the clone must be given in place of `x`."""
        self._state, self._buffers = contents(self._copy), [it.clone() for it in self._copy.buffers()]
        self._leaf = x.detach().requires_grad_()
        with torch.enable_grad():
            given: Any = self._leaf.clone()
        self._graph = weakref.ref(given.grad_fn.metadata.setdefault("marker", set()))
        return given

    def finish(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Return the results, detached, and after them the gradient of `x`."""
        reached = [it for it in results if it.requires_grad]
        gradient = torch.autograd.grad(reached, self._leaf, [sample(it.shape, 1).detach() for it in reached])[0]
        return [*(it.detach() for it in results), gradient]

    def check(self) -> None:
        """Raises `Declined` if the clone has kept anything. First let go of every tensor that has a history."""
        same = [*map(id, contents(self._copy))] == [*map(id, self._state)] and all(
            map(torch.equal, self._buffers, self._copy.buffers())
        )
        if not same or self._graph() is not None:
            raise Declined(_KEEPS)
