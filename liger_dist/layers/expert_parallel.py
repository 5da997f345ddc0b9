"""One rank's share of experts that an engine has split among ranks. The engine sends the tokens, and our op runs here.

The exchange is a collective, which a recompute repeats. So nothing here decides whether it runs.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.expert_parallel import OWN_FORWARD, dispatchers, has_own_gemms, is_autoep_experts
from liger_dist._internals.modules import own_tensor
from liger_dist._shadow import shadowed
from liger_dist._types import Args, Kwargs
from liger_dist.layers.experts import FusedExperts, Ready, recognise_experts
from liger_dist.layers.linear.lora import LoraLayer
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._experts import Form
from liger_dist.ops._routing import Gate
from liger_dist.patches.patch import Fusion, is_bound_stock, patch_of
from liger_dist.report import Declined

_thread = threading.local()  # its `wrappers` are PEFT's, round the experts whose tokens are on their way


class _Share(FusedExperts):
    def complete(self, policy: CheckpointPolicy, out: Tensor, finish: Callable[[], None]) -> None:
        """The result has a row for each choice of each token, which is too much to keep for a recompute."""
        finish()


class DispatchedExperts(_Share):
    """Under transformers' `ep_size` the module's forward is the exchange, and the patch stands behind that."""

    slot = "_liger_dist_own_forward"

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        return bool(dispatchers(module))

    @classmethod
    def of(cls, module: nn.Module) -> "DispatchedExperts | None":
        form = recognise_experts(module) if cls.takes(module) else None
        return None if form is None else cls(module, form)

    def install(self, fusion: Fusion | None = None, name: str = "") -> "DispatchedExperts":
        for dispatcher in dispatchers(self.module):
            if is_bound_stock(self.module, forward := getattr(dispatcher, OWN_FORWARD)):
                setattr(dispatcher, OWN_FORWARD, partial(_own_forward, self.module))
            elif getattr(forward, "func", None) is not _own_forward:
                raise Declined(self.unreached, "undo that")
        return super().install(fusion, name)

    def adapted(self, args: Args, kwargs: Kwargs, wrappers: Sequence[LoraLayer]) -> Ready:
        """Each rank has the adapters of all experts, and gives the others' a gradient of zero."""
        if dispatchers(self.module)[0].tp_mesh.size() > 1:
            raise Declined("they have adapters, and tensor-parallel ranks share their batch")
        return partial(shadowed(_thread, "wrappers", wrappers)(self.module.__call__), *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (wrappers := getattr(_thread, "wrappers", ())):
            return super().__call__(*args, **kwargs)
        try:
            ready = self.prepare(args, kwargs, wrappers)
        except Declined as reason:  # their own code would leave the adapters out
            raise RuntimeError(f"experts that are split among ranks cannot run with their adapters: {reason}") from None
        return ready()

    def share(self) -> tuple[int, int]:
        mesh = dispatchers(self.module)[0].ep_mesh
        return mesh.get_local_rank(), mesh.size()


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A dispatcher keeps this after `remove`, and it then runs the class's code."""
    patch = patch_of(module, DispatchedExperts)
    return type(module).forward(module, *args, **kwargs) if patch is None else patch(*args, **kwargs)


class SortedExperts(_Share):
    """AutoEP's, which get their rows in the order of the experts, with a count for each, and hold gate and up apart."""

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        return is_autoep_experts(module)

    @classmethod
    def of(cls, module: Any) -> "SortedExperts | None":
        if not cls.takes(module):
            return None
        limit, alpha = getattr(module, "activation_limit", None), getattr(module, "activation_alpha", 1.0)
        gates = {  # DeepSpeed lets nobody give these names another meaning
            "swiglu": Gate(),
            "geglu_tanh": Gate("gelu_tanh"),
            "swiglu_clamped": Gate(limit=limit),
            "swiglu_oai": Gate(limit=limit, alpha=alpha, up_offset=1.0),
        }
        if (gate := gates.get(getattr(module, "activation", "swiglu"))) is None or has_own_gemms(module):
            raise Declined("they have an activation or a GEMM of their own")
        return cls(module, Form(gate, torch.float32, in_order=True))

    def prepare(self, args: Args, kwargs: Kwargs, wrappers: Sequence[LoraLayer] = ()) -> Ready:
        if len(args) != 2 or any(it is not None for it in kwargs.values()):
            raise Declined("DeepSpeed defers their gradients, or weights their rows", "turn that off in its config")
        x, counts = args
        gate, down, up = (own_tensor(self.module, name) for name in ("w1", "w2", "w3"))
        chosen = torch.searchsorted(counts.cumsum(0), torch.arange(len(x), device=x.device), right=True)[:, None]
        form = replace(self.form, dtype=x.dtype)  # as theirs, which autocast leaves alone
        return self.checked(form, chosen, x, x.new_ones(chosen.shape), gate, down, None, None, up)
