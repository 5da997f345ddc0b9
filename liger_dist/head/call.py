"""Find a model's head, and call it with a fused op in place of its linear map."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._shadow import shadowed
from liger_dist.head.lazy_logits import LazyLogits, Recipe, SkippedLogits, Source
from liger_dist.modules.swap import foreign_hook, is_sharding_unit, unwrapped
from liger_dist.ops._cross_entropy import Options, head_cross_entropy
from liger_dist.ops._head import Head
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_is_plain
from liger_dist.ops._tokens import Labels


def path_to_head(model: nn.Module) -> tuple[str, ...] | None:
    """The attribute names from `model` to its output layer, if it has one."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # a composite model that asks a part without one
        return None
    name = next((name for name, module in model.named_modules() if module is head), "")
    return tuple(part for part in name.split(".") if not part.endswith("_wrapped_module")) if name else None


def modules_along(model: nn.Module, path: tuple[str, ...]) -> list[nn.Module]:
    """`model`, and each module down to the head, as they are now: adapters and engines may have replaced some."""
    modules = [model]
    for name in path:
        modules.append(getattr(unwrapped(modules[-1]), name))
    return modules


def obstacle(modules: list[nn.Module]) -> str | None:
    """Why the head at the end of `modules` cannot be fused."""
    head = modules[-1]
    linear = getattr(head, "_fsdp_wrapped_module", head)
    if type(linear).forward is not nn.Linear.forward or type(linear).__call__ is not nn.Module.__call__:
        kind = f"{type(linear).__module__}.{type(linear).__name__}"
        return f"the head is a {kind} and no plain nn.Linear, and the fused loss would bypass it"
    if not linear_is_plain():
        return "nn.Linear.forward or F.linear has been replaced, and the fused loss would bypass that"
    own = linear.__dict__.get(_forward_slot(linear))
    if own is not None and getattr(own, "__func__", None) is not nn.Linear.forward:
        return "the head's forward has been replaced"
    if hook := foreign_hook(head) or foreign_hook(linear):
        return f"the hook {hook} on the head would see no logits"
    for module in modules[1:-1]:
        if module is not unwrapped(module) or is_sharding_unit(module):
            return "the head is wrapped inside a module that returns before the loss is computed"
        if hook := foreign_hook(module):
            return f"the hook {hook} on a module round the head would see no logits"
    return None


def _forward_slot(linear: nn.Module) -> str:
    # Accelerate's `device_map` hook moves inputs and offloaded weights, and then calls `_old_forward`.
    return "_old_forward" if "_hf_hook" in linear.__dict__ else "forward"


class DeferredHead(Source):
    """A call of the head that the model has asked for and that has not happened yet."""

    def __init__(self, head: nn.Module, hidden: Tensor, scratch_mib: float, on_build: Callable[[str], None]) -> None:
        super().__init__()
        self._head, self._linear, self._hidden = head, unwrapped(head), hidden
        self._version = None if hidden.is_inference() else hidden._version
        self._on_build = on_build
        kind = hidden.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._grad_mode = torch.is_grad_enabled()
        # `out_features` can be stale after a resize. A weight that FSDP1 has flattened has only it to go by.
        # Not read as an attribute: ZeRO-3 would gather it, and from then on hold it whole through every step.
        weight = self._linear._parameters.get("weight", vars(self._linear).get("weight"))
        shape: Any = getattr(weight, "ds_shape", None) or getattr(weight, "shape", ())
        self.vocabulary = shape[0] if len(shape) == 2 else self._linear.out_features  # type: ignore[assignment]
        self.scratch_mib = scratch_mib
        self.fused = self.closed = False

    def handle(self) -> LazyLogits:
        _, dtype, autocast = self._autocast
        hidden = self._hidden
        dtype = dtype if autocast and hidden.dtype != torch.float64 else hidden.dtype
        return LazyLogits(self, Recipe(hidden, dtype, hidden.device))

    def build(self, use: str) -> Tensor:
        if self.closed:
            SkippedLogits()._refuse()
        if self._grad_mode and not torch._C._is_fwd_grad_enabled():
            raise RuntimeError(
                "the model hands its logits to an autograd function of its own, which the fused loss cannot follow; "
                'set "loss": false'
            )
        self._on_build(f"the model uses its logits in a way that needs them whole ({use})")
        return self._call(self._hidden)

    def _call(self, hidden: Tensor) -> Tensor:
        if self._version not in (None, None if self._hidden.is_inference() else self._hidden._version):
            raise RuntimeError('the model changes its hidden states in place after the head; set "loss": false')
        with torch.autocast(*self._autocast), torch.set_grad_enabled(self._grad_mode):
            return self._head(hidden)

    def fuse(self, logits: LazyLogits, op: Callable[[Head], Tensor]) -> Tensor | None:
        """`op` on the head and the handle's hidden states. None if the weight turns out to be of a special kind."""
        linear, results, kinds = self._linear, [], []

        def forward(hidden: Tensor) -> Tensor:
            weight, bias = linear.weight, linear.bias
            kinds.append(type(weight).__name__)
            if type(weight) not in ORDINARY or type(hidden) is not Tensor:
                return nn.Linear.forward(linear, hidden)  # type: ignore[arg-type]
            results.append(op(Head.checked(hidden, weight, bias, hidden.shape[:-1])))  # type: ignore[arg-type]
            return results[0]

        # Once on every rank, even with no labels: ZeRO-3 gathers the weight in this call, and the others wait for it.
        with shadowed(linear, _forward_slot(linear), forward):
            result = self._call(logits.recipe.hidden)
        if not results:
            self._on_build(f"the head's weight is a {kinds[0]}, with a matrix product of its own")
            self.realise("", self._call(self._hidden))
            return None
        self.fused = True
        return exact(result, results[0]).to(logits.recipe.device)

    def loss(self, logits: LazyLogits, labels: Labels, options: dict[str, Any], divisor: Any = None) -> Tensor | None:
        settings = Options(**options, **logits.recipe.transform)

        def op(head: Head) -> Tensor:
            tokens = labels.tokens(head.vocabulary, head.hidden.device)
            return head_cross_entropy(head, tokens, settings, self.scratch_mib, divisor=divisor)

        return self.fuse(logits, op)

    def cross_entropy(self, logits: LazyLogits, target: Any, **keywords: Any) -> Any:  # type: ignore[override]
        options: dict[str, Any] = {key: keywords.pop(key) for key in keywords.keys() & {"reduction", "label_smoothing"}}
        options["class_weight"], ignore_index = keywords.pop("weight", None), keywords.pop("ignore_index", -100)
        indices = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == logits.shape[:1]
        usual = all(value is None for value in keywords.values()) and torch.is_grad_enabled() == self._grad_mode
        if logits.ndim != 2 or not indices or not usual:
            return NotImplemented
        loss = self.loss(logits, Labels(target, ignore_index), options)
        return NotImplemented if loss is None else loss.clone()  # never a view, which may not be changed in place


def exact(returned: Tensor, computed: Tensor) -> Tensor:
    """The value of `computed`, with the graph of `returned`, which is what became of it in an engine's hooks.

    FSDP may cast a module's output to 16 bits, too few for a loss or a log-probability.
    """
    if returned.dtype == computed.dtype:
        return returned
    returned = returned.to(computed.dtype)
    return computed.detach().to(returned.device) + (returned - returned.detach()).nan_to_num(0)
