"""The forward of a recognised norm."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist import ops
from liger_dist.modules.guard import Guarded
from liger_dist.ops._layer import ORDINARY
from liger_dist.recognition.probe import DTYPES, RANKS, isolated
from liger_dist.recompute.scope import current


@dataclass(frozen=True)
class NormFormula:
    """A pure function of its tensors, autocast or not: `(x, weight, bias)`, and for DyT `(x, weight, bias, alpha)`.

    A norm that has no bias, or neither weight nor bias, leaves them out.
    """

    kind: Literal["rms", "layer", "group", "dyt"]
    eps: float = 0.0
    offset: float = 0.0
    cast: Literal["before", "after"] = "after"
    groups: int = 1
    dtype: torch.dtype | None = None  # of the result

    def __call__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, alpha: Tensor | None = None
    ) -> Tensor:
        if self.cast == "after" and self.dtype == torch.float32:
            x = x.float()  # as autocast does for PyTorch's own norms
        if self.kind == "rms":
            y = ops.rms_norm(x, weight, self.eps, offset=self.offset, cast=self.cast)
        elif self.kind == "layer":
            y = ops.layer_norm(x, weight, bias, self.eps)
        elif self.kind == "group":
            y = ops.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            assert alpha is not None and weight is not None
            y = ops.dyt(x, alpha, weight, bias)
        return y if self.dtype in (None, y.dtype) else y.to(self.dtype)


class FusedNorm(Guarded):
    """`names` are the attributes that hold the formula's parameters. `width` is None if the module takes any."""

    part = "norm"

    def __init__(self, module: nn.Module, formula: NormFormula, names: tuple[str, ...], width: int | None) -> None:
        super().__init__(module)
        self.formula = formula
        self.names = names
        self.width = width
        self._forms: dict[tuple[Any, ...], NormFormula | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies() or kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.stock(*args, **kwargs)
        parameters: list[Any] = [getattr(self.module, name, None) for name in self.names]
        formula = self.formula_for(x, parameters)
        if formula is None:
            return self.stock(x)
        output = formula(x, *parameters)
        if (scope := current()) is not None and x.dim() < 4:  # a per-head norm feeds RoPE, which saves nothing
            if scope.level != "layer" and dist.is_initialized():  # an engine may free the weights before the rebuild
                parameters = [parameter.detach().clone() for parameter in parameters]
            scope.rebuildable(output, formula, x, *parameters)
        return output

    def formula_for(self, x: Tensor, parameters: list[Any]) -> NormFormula | None:
        """The formula with stock's result type for these tensors, or None if stock has to run."""
        if any(type(parameter) not in ORDINARY for parameter in parameters):  # a DTensor, say
            return None
        device = x.device
        if device.type not in ("cuda", "cpu") or x.is_nested or not x.numel():
            return None
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        width = x.shape[1 if self.formula.kind == "group" else -1]
        form = (device, x.dtype, width, autocast, *[(p.device, p.dtype, p.shape) for p in parameters])
        if form not in self._forms:
            self._forms[form] = self._learn(x, width, parameters)
        return self._forms[form]

    def _learn(self, x: Tensor, width: int, parameters: list[Tensor]) -> NormFormula | None:
        if self.width not in (None, width) or any(parameter.shape != (width,) for parameter in parameters[:2]):
            return None
        if any(tensor.dtype not in DTYPES or tensor.device != x.device for tensor in (x, *parameters)):
            return None
        # Autocast's rules differ by device and by release, so stock is asked, on the device and on two rows.
        with isolated(), torch.no_grad():
            return replace(self.formula, dtype=self.stock(x.new_ones(2, width)).dtype)
