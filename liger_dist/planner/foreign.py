"""The cost of modules that run their own code, and so say nothing of it: from their weights, or a run on `meta`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from liger_dist._internals.modules import children, unwrapped
from liger_dist._internals.transformers import chosen_experts
from liger_dist._types import ModelConfig
from liger_dist.config import plain
from liger_dist.engines.live import Weight, Weights
from liger_dist.layers.attention.cost import HeadsShape, attention_cost
from liger_dist.layers.attention.patch import FusedRope
from liger_dist.layers.experts import FusedExperts
from liger_dist.layers.gate import FusedGate
from liger_dist.layers.linear.cost import linear_costs
from liger_dist.layers.mixers.cost import mixer_cost
from liger_dist.layers.mixers.patch import MixerPatch
from liger_dist.layers.mlp import FusedMlp, glu_temporaries
from liger_dist.layers.norm import FusedNorm, may_be_norm
from liger_dist.memory.cost import Part, Precision
from liger_dist.ops._linear import native_linear
from liger_dist.ops._packed import buffer_bytes
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import patch_of
from liger_dist.probe.clone import weightless_clone
from liger_dist.probe.code import class_names, features
from liger_dist.probe.samples import isolated, probing
from liger_dist.state.guard import Guard

_TRACED_TOKENS = 256  # the chunk of the usual state-space scans, which pad to it
_ATTENDS = frozenset(("ALL_ATTENTION_FUNCTIONS", "scaled_dot_product_attention", "softmax", "Softmax"))


class ModuleReader:
    def __init__(self, weights: Weights, precision: Precision) -> None:
        self.weights, self.precision = weights, precision
        self._traces: dict[Any, tuple[float, float] | None] = {}
        self._mixers: dict[object, Part | None] = {}

    def within(self, module: nn.Module) -> list[Weight]:
        return list({w.key: w for each in module.modules() for w in self.weights[each].values()}.values())

    def trained(self, *modules: nn.Module) -> int:
        return sum(weight.elements for module in modules for weight in self.within(module) if weight.trained)

    def width(self, layer: nn.Module) -> int:
        """Of the residual stream: what a norm of the layer itself takes, or else its first projection."""
        own = [w for child in layer.children() if not children(child) for w in self.weights[child].values()]
        widths = [w.shape[0] for w in own if len(w.shape) == 1] + [
            p.inputs for p in linear_costs(layer, self.precision)
        ]
        return widths[0] if widths else 0

    def layer(self, layer: nn.Module, config: ModelConfig) -> list[Part]:
        """Of one that has no description. Norms run between the others, and with two for each, one of them after it."""
        width = self.width(layer)
        # An activation among the layer's own children stands between two of its own projections.
        inner = next((sizes[1] for child in layer.children() if (sizes := features(unwrapped(child)))), width)
        widths = ((it, width if self.within(it) or patch_of(it, FusedNorm) else inner) for it in layer.children())
        found = [part for child, own in widths for part in self.parts(child, config, own)]
        norms, bodies = [p for p in found if not p.multiplied and p.kept], [p for p in found if p.multiplied]
        after = norms[len(bodies) :] if len(norms) >= 2 * len(bodies) else []
        groups = zip_longest(norms[: len(norms) - len(after)], bodies, (replace(norm, rebuilt=0) for norm in after))
        *parts, last = [part for group in groups for part in group if part is not None] or [Part()]
        output = width * self.precision.compute  # which a recompute is given, where more follows an MLP's node
        return [*(replace(part, replayed=output) if part.tiles == "node" else part for part in parts), last]

    def parts(self, module: nn.Module, config: ModelConfig, width: int) -> Iterator[Part]:
        module = unwrapped(module)
        config, inside = vars(module).get("config", config), [unwrapped(child) for child in module.children()]
        part = None if (patch := patch_of(module, FusedModule)) is None else patch.cost(width, self.precision)
        part = part or self._mixer(module, width)
        if part is None and self._is_experts(module):
            part = self._experts(module, config, width)
            if any(w.shares > 1 for w in self.weights[module].values()):
                # With even routing a rank gets as many rows as it sends. It keeps those, and the results that return.
                rows = (_experts_a_token(config) or 1) * width * self.precision.compute
                yield Part(2 * rows, working=3 * rows)
        elif part is None and any(self._is_known(inner) for child in inside for inner in child.modules()):
            routed = isinstance(module, nn.ModuleList) and len(inside) > _experts_a_token(config) > 0
            share = _experts_a_token(config) / len(inside) if routed else 1
            for part in (part for child in inside for part in self.parts(child, config, width)):
                sizes: dict[str, Any] = {key: getattr(part, key) * share for key in ("kept", "rebuilt", "multiplied")}
                yield replace(part, **sizes)
            return
        elif part is None:
            part = self._attention(module, config, width) if self._attends(module) else self._other(module, width)
        cast = [w for w in self.within(module) if self.precision.autocast not in (None, w.used) and len(w.shape) > 1]
        casts = sum(w.elements for w in cast) * self.precision.compute * (part.tiles not in ("node", "experts"))
        yield replace(part, trained=self.trained(module), casts=casts)

    def _mixer(self, module: nn.Module, width: int) -> Part | None:
        if (patch := patch_of(module, MixerPatch)) is None or not patch.is_in_effect():
            return None
        if (key := (type(module), repr(module), self.trained(module))) not in self._mixers:
            self._mixers[key] = None
            with suppress(Exception), probing(Guard(module.modules(), calls=False)):  # then it is traced as any other
                self._mixers[key] = isolated(mixer_cost, module, width, self.weights, self.precision)
        return self._mixers[key]

    def _is_known(self, module: nn.Module) -> bool:
        return self._attends(module) or self._is_experts(module) or patch_of(module, FusedMlp) is not None

    def _attends(self, module: nn.Module) -> bool:
        attends = bool(_ATTENDS & class_names(type(module))) and len(linear_costs(module, self.precision)) > 1
        return attends and not class_names(type(module)) & {"topk", "one_hot"}  # as a router does

    def _is_experts(self, module: nn.Module) -> bool:
        return (
            sum(
                len(w.shape) == 3 and min(w.shape[0] * w.shares, *w.shape[1:]) > 1
                for w in self.weights[module].values()
            )
            > 1
        )

    def _experts(self, module: nn.Module, config: ModelConfig, width: int) -> Part:
        """For each expert of a token: its input, the projections, the activation's result, and its output."""
        matrices = [w.shape for w in self.weights[module].values() if len(w.shape) == 3]
        *in_proj, inner = sorted((shape[1] * shape[2] // width for shape in matrices), reverse=True)
        count, fused = _experts_a_token(config) or 1, patch_of(module, FusedGate) is not None
        if (patch := patch_of(module, FusedExperts)) is not None and chosen_experts(module) is None:
            buffers = [buffer_bytes(w.shape, self.precision.compute) for w in self.weights[module].values() if w.packed]
            return replace(patch.cost_of(width, inner, count, self.precision), temporary=max(buffers, default=0))
        size = max(self.precision.compute, self.precision.stream)  # autocast leaves grouped GEMMs alone
        kept = (2 * width + sum(in_proj) + inner * (1 if fused else 2)) * size + 40  # and indices
        # The routing weights are fp32, and so are their product with the outputs and its gradient.
        working = max(12 * width, sum(in_proj) * size, fused * glu_temporaries(inner, self.precision))
        multiplied = count * (sum(in_proj) + inner) * width
        return Part(count * kept, 0, count * working, multiplied=multiplied, tiles="whole" if fused else None)

    def _attention(self, module: nn.Module, config: ModelConfig, width: int) -> Part:
        projections, size = linear_costs(module, self.precision), self.precision.compute
        out = next((p for p in reversed(projections) if p.outputs == width), projections[-1])
        in_proj = list(projections)
        in_proj.remove(out)
        queries, projected = out.inputs, sum(p.outputs for p in in_proj)
        heads = _setting(("num_heads", "num_attention_heads"), module, config) or 1
        part = attention_cost(module, config, HeadsShape(queries, projected, heads), self.precision)
        kept = part.kept + out.copy + sum(p.kept for p in projections)
        normed = [queries, (projected - queries) // 2, (projected - queries) // 2]
        for norm, elements in zip(filter(may_be_norm, module.children()), normed, strict=False):
            kept += elements * (size if patch_of(norm, FusedNorm) else 4 + size)
        if "sigmoid" in class_names(type(module)):  # a gate on its result: the sigmoid, and the product
            kept += 2 * queries * size
        # The values are a view, which keeps the unrotated queries and keys.
        if len(in_proj) == 1 and projected > queries and patch_of(module, FusedRope):
            kept += (projected + queries) // 2 * size
        # Under autocast each projection has a cast copy of the norm's output.
        rebuilt = sum(p.copy or p.inputs * size * (size != self.precision.stream) for p in in_proj)
        working, multiplied = max(p.working for p in projections), sum(p.inputs * p.outputs for p in projections)
        return replace(part, kept=kept, rebuilt=rebuilt, working=max(part.working, working), multiplied=multiplied)

    def _other(self, module: nn.Module, width: int) -> Part:
        projections, weights, size = linear_costs(module, self.precision), self.within(module), self.precision.compute
        inputs = projections[0].inputs if projections else width
        if features(module) and projections[0].kept:  # with an adapter, which a trace would run unfused
            (own,) = projections
            kept = own.kept + (own.copy or inputs * size)
            return Part(kept, 0, own.working + 2 * own.outputs * size, multiplied=inputs * own.outputs)
        key = type(module), inputs, tuple((w.shape, w.trained) for w in weights), repr(module)
        if key not in self._traces:
            self._traces[key] = isolated(self._trace, module, inputs)
        # If it cannot be run: each projection's output, and what is made of that.
        widest = max([width, *(p.outputs for p in projections)]) * size
        kept, largest = self._traces[key] or (2 * size * sum(p.outputs for p in projections), widest)
        # The output of a norm that is not fused cannot be rebuilt, and neither can an input that is no norm's.
        kept += inputs * size * (may_be_norm(module) or inputs != width)
        multiplied = sum(p.inputs * p.outputs for p in projections)
        # In backward: the gradients of a product's two factors, or the temporaries of element-wise code.
        return Part(kept, 0, (2 if projections else 4) * largest, multiplied=multiplied)

    def _trace(self, module: nn.Module, inputs: int) -> tuple[float, float] | None:
        """Bytes a token that stock saves for backward, in all and in its largest tensor, beside input and weights."""
        saved, norm = list[Tensor](), may_be_norm(module)
        try:
            with (
                probing(Guard(module.modules(), calls=False)),
                native_linear(),
                torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), Tensor.detach),
            ):
                copy = weightless_clone(module, self.weights, self._stand_in, "meta").train()
                dtype = self.precision.stream_dtype if norm else self.precision.dtype
                x = torch.empty(1, _TRACED_TOKENS, inputs, dtype=dtype, device="meta", requires_grad=True)
                copy.forward(x)
        except Exception:  # any module may stand here: it takes more arguments, or reads its data
            return None
        sizes = {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in saved}
        for tensor in (*copy.parameters(), *copy.buffers(), *([] if norm else [x])):
            sizes.pop(StorageWeakRef(tensor.untyped_storage()), None)
        return sum(sizes.values()) / _TRACED_TOKENS, max(sizes.values(), default=0) / _TRACED_TOKENS

    def _stand_in(self, weight: Weight) -> Tensor:
        dtype = self.precision.autocast or weight.used
        return torch.empty(weight.shape, dtype=dtype, device="meta", requires_grad=weight.trained)


def _experts_a_token(config: ModelConfig) -> int:
    return _setting(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), config)


def _setting(names: tuple[str, ...], *owners: Any) -> Any:
    """The first number of one of these names, or 0."""
    values = (plain(getattr(owner, name, None)) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int | float)), 0)
