"""The forward of a recognised norm."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.autograd import keeps_order
from liger_dist._internals.modules import own_tensor
from liger_dist.blocks.norm import Norm, norm_cost
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.ops._layer import ORDINARY
from liger_dist.patches.fused import FusedModule, fused_patch
from liger_dist.probe.norm import NormFormula, recognise_norm
from liger_dist.probe.samples import RANKS, isolated
from liger_dist.report import Declined


class FusedNorm(FusedModule):
    """`names` are the attributes that hold the formula's parameters. `width` is None if the module takes any."""

    part = "norm"

    def __init__(self, module: nn.Module, formula: NormFormula, names: tuple[str, ...], width: int | None) -> None:
        super().__init__(module)
        self.formula, self.names, self.width = formula, names, width
        self._forms: dict[tuple[Any, ...], NormFormula | None] = {}

    @classmethod
    def of(cls, module: nn.Module) -> "FusedNorm | None":
        found = recognise_norm(module)
        return None if found is None else cls(module, *found)

    def recognised(self) -> object:
        return self.formula, self.names, self.width

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies() or (self.formula.kind == "dyt" and not keeps_order()):
            return self.stock(*args, **kwargs)
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.unusual(*args, **kwargs)
        parameters: list[Any] = [getattr(self.module, name, None) for name in self.names]
        formula = self.formula_for(x, parameters)
        if formula is None:
            return self.unusual(x) if x.numel() else self.stock(x)
        output = formula(x, *parameters)
        if (policy := current_policy()) is not None and x.dim() < 4:  # a per-head norm feeds RoPE, which saves nothing
            if policy.level != "layer" and dist.is_initialized():  # an engine may free the weights before the rebuild
                parameters = [parameter.detach().clone() for parameter in parameters]
            policy.rebuildable(output, formula, x, *parameters)
        return output

    def formula_for(self, x: Tensor, parameters: list[Any]) -> NormFormula | None:
        """The formula with stock's result type for these tensors, or None if stock has to run."""
        if any(type(parameter) not in ORDINARY for parameter in parameters):  # a DTensor, say
            return None
        if not (x.is_cuda or x.is_cpu) or x.is_nested or not x.numel():
            return None
        width = x.shape[1 if self.formula.kind == "group" else -1]
        form = (x.device, x.dtype, width, autocast_dtype(x), *[(p.device, p.dtype, p.shape) for p in parameters])
        if form not in self._forms:
            self._forms[form] = isolated(self._learn, x, width, parameters, form[3])
        return self._forms[form]

    def _learn(
        self, x: Tensor, width: int, parameters: list[Tensor], autocast: torch.dtype | None
    ) -> NormFormula | None:
        if self.width not in (None, width) or any(parameter.shape != (width,) for parameter in parameters[:2]):
            return None
        if any(tensor.dtype not in KERNEL_DTYPES or tensor.device != x.device for tensor in (x, *parameters)):
            return None
        # Autocast's rules differ by device and by release, so stock is asked, on the device and on two rows.
        with torch.no_grad(), torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            return replace(self.formula, dtype=type(self.module).forward(self.module, x.new_ones(2, width)).dtype)

    def cost(self, width: int, precision: Precision) -> Part:
        return norm_cost(width, precision.stream, width * precision.stream, precision, self.formula.kind == "layer")


def norm_of(module: nn.Module) -> Norm:
    """Raises `Declined` unless calling `module` would do just what the block does."""
    patch = fused_patch(module, FusedNorm)
    formula = patch.formula
    if formula.kind not in ("rms", "layer"):
        raise Declined("a norm is neither RMSNorm nor LayerNorm")
    weight, bias, *_ = *[own_tensor(module, name) for name in patch.names], None, None
    if patch.names and weight is None:
        raise Declined("a norm has lost its weight since `apply`", "call `apply` again")
    return Norm(
        weight, bias, (formula.eps, formula.offset, formula.kind == "layer", formula.cast == "before"), patch.width
    )
