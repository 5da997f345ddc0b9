"""MoE experts as `ops.experts`, with PEFT's adapters on their weights at low rank. The router runs its own code."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from liger_dist._internals.autograd import keeps_order
from liger_dist._internals.modes import unseen_by_selective_checkpoint
from liger_dist._internals.modules import children, own_tensor
from liger_dist._internals.peft import LORA_ON_PARAMETER, acts_on_columns, kind_name
from liger_dist._internals.transformers import GATE, chosen_experts
from liger_dist.blocks.lora import Adapter
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.modules.gate import GatedExperts
from liger_dist.modules.projection import adapters_of
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._experts import Form, begin, check, compute_dtype
from liger_dist.ops._layer import ORDINARY
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.patch import Patch, patch_of
from liger_dist.probe.experts import WEIGHTS, recognise_experts
from liger_dist.report import Declined

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")


class FusedExperts(GatedExperts):
    part = "experts"

    def __init__(self, module: nn.Module, form: Form) -> None:
        super().__init__(module, list(children(module)))
        self.form = form

    @classmethod
    def of(cls, module: nn.Module) -> "FusedExperts | None":
        form = recognise_experts(module)
        return None if form is None else cls(module, form)

    def recognised(self) -> object:
        return self.form

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self.applies():
                return self.run(args, kwargs)
        except Declined as reason:
            self.decline(reason)
        return self.stock(*args, **kwargs)

    def decline(self, reason: Declined) -> None:
        if torch.is_grad_enabled():
            self.fall_short("experts", 'runs its own code, so "experts" has no effect', str(reason), reason.remedy)

    def check_choice(self) -> None:
        if (name := chosen_experts(self.module)) is not None:
            raise Declined(f'you chose the implementation "{name}", which stays', "drop experts_implementation")

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], wrappers: Sequence[Any] = ()) -> Tensor:
        """Raises `Declined` before anything has run. `wrappers` are PEFT's, from the outermost."""
        module, given = self.module, [*args, *(kwargs[name] for name in _ARGUMENTS[len(args) :] if name in kwargs)]
        self.check_choice()
        if is_parametrized(module) or GATE in vars(module) or not keeps_order():
            raise Declined("their weights are parametrized, or their gate has been replaced")
        weights: list[Any] = [
            own_tensor(module, name) if index < 2 or module.has_bias else None for index, name in enumerate(WEIGHTS)
        ]
        plain = all(it is None or type(it) in ORDINARY for it in (*given, *weights))
        if not plain or not len(given) == len(args) + len(kwargs) == 3 or weights[0].dtype not in KERNEL_DTYPES:
            raise Declined("they have other inputs than usual, or tensors of a class or type that the op does not take")
        (x, chosen, scores), policy = given, current_policy() or CheckpointPolicy("keep", 0)
        keeps = policy.level in ("keep", "lean")
        form = replace(self.form, dtype=compute_dtype(x, weights[0]), keeps=keeps)
        try:
            check(form, chosen, x, scores, *weights)
        except (TypeError, ValueError) as error:
            raise Declined(str(error).split(";")[0]) from None
        adapters = [(it, adapter) for it in wrappers for adapter in adapters_of(it, WEIGHTS.index(it.parameter_name))]
        factors = [factor for it, adapter in adapters for factor in _factors(it, adapter, form, len(weights[0]))]
        form = replace(form, adapted=tuple(adapter.output for _, adapter in adapters))
        if not keeps:
            policy.reach("mlp")
        with policy.no_attention(), unseen_by_selective_checkpoint():
            policy.before_save()
            out, finish = begin(form, chosen, x, scores, *weights, *factors)
            policy.after_save()
            if not policy.restore(out):
                finish()
                policy.record(out)
        return out

    def cost_of(self, width: int, inner: int, choices: int, precision: Precision) -> Part:
        """Beside the input, which the router keeps too."""
        size = precision.compute
        # In backward: the gradient's rows, and the gradients of the product and of its two factors.
        working = choices * (width + 3 * inner) * size + (0 if precision.kernels else 8 * width)
        kept = choices * (2 * inner * size + 18 + precision.stream)
        return Part(kept, 0, working, multiplied=choices * 2 * inner * width, tiles="experts")


def _factors(wrapper: nn.Module, adapter: Adapter, form: Form, experts: int) -> tuple[Tensor, Tensor]:
    """(experts, inputs, rank) and (experts, rank, outputs), with a rank that grouped GEMMs take."""
    a, b = (adapter.a, adapter.b) if adapter.fetch is None else adapter.fetch(False)
    spare = -(len(a) // experts) % 8 * a.is_cuda
    a = F.pad(a.view(experts, -1, a.shape[1]).to(form.dtype), (0, 0, 0, spare))
    b = F.pad(
        (b * adapter.scale).view(len(b), -1, experts).permute(2, 1, 0).to(form.dtype), (0, 0, 0, spare)
    ).contiguous()
    return (a.mT, b) if acts_on_columns(wrapper) != form.transposed else (b.mT, a)


class AdaptedExperts(Patch):
    """The outermost of PEFT's wrappers round experts, which would add a whole stack of deltas to their weights."""

    _wraps_anything = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrappers, inner = list[Any](), self.module
        while kind_name(inner) == LORA_ON_PARAMETER:
            wrappers.append(inner)
            inner = children(inner)["base_layer"]
        patch = patch_of(inner, FusedExperts)
        if patch is not None and not self.removed and patch.applies():
            try:
                for module in wrappers[1:]:
                    check_bypass(module)
                check_bypass(inner, patch.entry if patch.ensure_installed() else None)
                if any(wrapper.parameter_name not in WEIGHTS[:2] for wrapper in wrappers):
                    raise Declined("an adapter is on another of their parameters than the two weights")
                return patch.run(args, kwargs, wrappers)
            except Declined as reason:
                patch.decline(reason)
        return self.stock(*args, **kwargs)


def cover_adapters(module: nn.Module, beside: Patch) -> None:
    """`module` stands where experts stood at `apply`. Adapters may come at any time."""
    if kind_name(module) == LORA_ON_PARAMETER and patch_of(module, AdaptedExperts) is None:
        AdaptedExperts(module).install(beside.fusion)
