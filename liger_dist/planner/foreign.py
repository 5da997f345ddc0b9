"""Read a layer's modules into blocks: what each keeps and needs, in bytes a token.

Fused modules, attention, experts and adapters are counted from their weights' shapes. Anything else is run on `meta`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist.engines.live import Weight, Weights
from liger_dist.modules.experts import FusedExperts
from liger_dist.modules.mlp import FusedMlp
from liger_dist.modules.norm import FusedNorm
from liger_dist.modules.swap import foreign_hook, is_sharding_unit, swaps, unwrapped
from liger_dist.ops._linear import linear_is_plain, native_linear
from liger_dist.recognition.probe import isolated, twin
from liger_dist.recompute.cost import Attention, Block

_TRACED_TOKENS = 256  # the chunk of the usual state-space scans, which pad to it
# Without kernels: the fp32 tensors that the PyTorch path of an op's backward holds at once.
_WHOLE_MLP_TEMPORARIES, _GLU_TEMPORARIES, _NORM_TEMPORARIES = 7, 5, 6


class _Projection(NamedTuple):
    """A linear map, with its adapter if it has one."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's; these three are bytes a token
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


class BlockReader:
    """`dtype` is the residual stream's, and `autocast` the type that GEMMs run in, if that is on."""

    def __init__(
        self, weights: Weights, dtype: torch.dtype, autocast: torch.dtype | None, cuda: bool, kernels: bool
    ) -> None:
        self.weights, self.dtype, self.autocast, self.cuda, self.kernels = weights, dtype, autocast, cuda, kernels
        self.size = (autocast or dtype).itemsize
        self._traces: dict[Any, tuple[float, float] | None] = {}

    def within(self, module: nn.Module) -> list[Weight]:
        return list({w.key: w for each in module.modules() for w in self.weights[each].values()}.values())

    def width(self, layer: nn.Module) -> int:
        """Of the residual stream: what a norm of the layer itself takes, or else its first projection."""
        own = [w for child in layer.children() if not child._modules for w in self.weights[child].values()]
        widths = [w.shape[0] for w in own if len(w.shape) == 1] + [p.inputs for p in self._projections(layer)]
        return widths[0] if widths else 0

    def blocks(self, layer: nn.Module, config: Any) -> tuple[Block, ...]:
        width = self.width(layer)
        found = [block for child in layer.children() for block in self._blocks(child, config, width)]
        norms, rest = [b for b in found if not b.multiplied], [b for b in found if b.multiplied]
        after: list[Block] = []
        if any(re.match("post_(feedforward|mlp|ff)", name) for name in layer._modules):
            # A norm follows each block. Nothing saves its output, and a repeat is given the MLP's. A block that no norm
            # precedes keeps its own input.
            before = max(len(norms) - len(rest), 0)
            norms, after = norms[:before], [replace(norm, rebuilt=0) for norm in norms[before:]]
            norms += [Block(width * self.dtype.itemsize)] * (len(rest) - before)
            rest = [replace(b, replayed=width * self.size) if b.tiles == "whole" else b for b in rest]
        # The norms run between the others, wherever the layer lists them.
        return tuple(block for group in zip_longest(norms, rest, after) for block in group if block is not None)

    def _blocks(self, module: nn.Module, config: Any, width: int) -> Iterator[Block]:
        module = unwrapped(module)
        config = vars(module).get("config", config)
        children = [unwrapped(child) for child in module.children()]
        if _swap(module, FusedNorm):
            block = self._norm(width)
        elif mlp := _swap(module, FusedMlp):
            block = self._gated_mlp(mlp)
        elif self._is_experts(module):
            block = self._experts(module, config, width)
        elif _is_attention(module) and not any(map(_is_attention, children)) and len(self._projections(module)) > 1:
            block = self._attention(module, config, width)
        elif any(self._is_known(inner) for child in children for inner in child.modules()):
            routed = isinstance(module, nn.ModuleList) and len(children) > _experts_a_token(config) > 0
            share = _experts_a_token(config) / len(children) if routed else 1
            for block in (block for child in children for block in self._blocks(child, config, width)):
                sizes: dict[str, Any] = {key: getattr(block, key) * share for key in ("kept", "rebuilt", "multiplied")}
                yield replace(block, **sizes)
            return
        else:
            block = self._other(module, width)
        weights = self.within(module)
        cast = [w for w in weights if self.autocast not in (None, w.used) and len(w.shape) > 1]
        trained = sum(w.elements for w in weights if w.trained)
        yield replace(block, trained=trained, casts=sum(w.elements for w in cast) * self.size)

    def _is_known(self, module: nn.Module) -> bool:
        return _is_attention(module) or self._is_experts(module) or _swap(module, FusedMlp) is not None

    def _is_experts(self, module: nn.Module) -> bool:
        return sum(len(w.shape) == 3 and min(w.shape) > 1 for w in self.weights[module].values()) > 1

    def _norm(self, width: int) -> Block:
        stream = width * self.dtype.itemsize
        return Block(stream, stream, 0 if self.kernels else 4 * _NORM_TEMPORARIES * width)

    def _gated_mlp(self, swap: FusedMlp) -> Block:
        names = [name for name in (swap.gate, swap.up, swap.down) if name is not None]
        children: list[Any] = [swap.module._modules[name] for name in names]
        *inward, down = projections = [self._projections(child)[0] for child in children]
        inner, multiplied = down.inputs * self.size, sum(p.inputs * p.outputs for p in inward)
        # The gradients of the product and of its two factors.
        working, wide = 3 * inner, 0 if self.kernels else 4 * down.inputs
        bare = all(
            type(child) is nn.Linear and "bias" not in self.weights[child] and not foreign_hook(child)
            for child in children
        )
        if bare and linear_is_plain() and not any(map(is_sharding_unit, children)):
            working += _WHOLE_MLP_TEMPORARIES * wide
            return Block(2 * inner, inner, working, multiplied=multiplied, tiles="whole")
        kept, copies = sum(p.kept for p in projections), sum(p.copy for p in projections)
        most = max(working, _GLU_TEMPORARIES * wide, inner + max(p.working for p in projections))
        rebuilt = copies + inner * (not down.kept)
        return Block(2 * inner + kept, rebuilt, most, multiplied=multiplied, tiles="children")

    def _experts(self, module: nn.Module, config: Any, width: int) -> Block:
        """For each expert of a token: its input, the projections, the activation's result, and its output."""
        matrices = [w.shape for w in self.weights[module].values() if len(w.shape) == 3]
        *inward, inner = sorted((shape[1] * shape[2] // width for shape in matrices), reverse=True)
        count, fused = _experts_a_token(config) or 1, _swap(module, FusedExperts) is not None
        size = max(self.size, self.dtype.itemsize)  # autocast leaves grouped GEMMs alone
        kept = (2 * width + sum(inward) + inner * (1 if fused else 2)) * size + 40  # and indices
        temporaries = 0 if self.kernels or not fused else 4 * _GLU_TEMPORARIES * inner
        # The routing weights are fp32, and so are their product with the outputs and its gradient.
        working = max(12 * width, sum(inward) * size, temporaries)
        multiplied = count * (sum(inward) + inner) * width
        return Block(count * kept, 0, count * working, multiplied=multiplied, tiles="experts" if fused else None)

    def _attention(self, module: nn.Module, config: Any, width: int) -> Block:
        projections = self._projections(module)
        out = next((p for p in reversed(projections) if p.outputs == width), projections[-1])
        inward = list(projections)
        inward.remove(out)
        heads = _setting(("num_heads", "num_attention_heads"), module, config) or 1
        size, queries, projected = self.size, out.inputs, sum(p.outputs for p in inward)
        repeated = max(3 * queries - projected, 0)
        # Queries, keys, values and the output; the inputs of norms on the heads; adapters.
        kept = (projected + queries) * size + 4 * heads + out.copy + sum(p.kept for p in projections)
        normed = [queries, (projected - queries) // 2, (projected - queries) // 2]
        norms = [child for child in module.children() if "Norm" in type(child).__name__]
        for norm, elements in zip(norms, normed, strict=False):
            kept += elements * (size if _swap(norm, FusedNorm) else 4 + size)
        if len(inward) == 1 and swaps(module):  # the values are a view, which keeps the unrotated queries and keys
            kept += (projected + queries) // 2 * size
        # Gradients of the output and the three inputs, with a GPU kernel's fp32 sum and its ungrouped heads.
        working: float = (queries + projected) * size + (4 * queries + repeated * size if self.cuda else 0)
        if not self.kernels:
            working += 4 * _NORM_TEMPORARIES * queries
        dropout = bool(_setting(("attention_dropout", "attn_pdrop"), module, config))
        window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
        implementation = getattr(config, "_attn_implementation", None) or "sdpa"
        replayed = queries * size + 4 * heads
        if implementation == "eager":
            # The fp32 softmax, its cast, and what a soft cap and dropout keep.
            copies = (size < 4) + bool(getattr(config, "attn_logit_softcapping", None)) + 2 * dropout
            scores = Attention(heads * (4 + copies * size), heads * (8 - size * (size < 4)), 0, 0, 0)
            kept, replayed = kept + repeated * size, 0
        elif implementation != "sdpa":
            scores = Attention(0, 0, 0, 0, None)
        elif (size == 4 and repeated) if self.cuda else dropout:  # no fused kernel: PyTorch builds fp32 scores
            scores = Attention(heads * 4 * (1 + 2 * dropout), heads * 8, 0, 0, window)
            kept, replayed = kept + 12 * queries - projected * size, 0
        else:
            scores = Attention(0, 0, size, repeated * size, window)
        # Under autocast each projection has a cast copy of the norm's output.
        rebuilt = sum(p.copy or p.inputs * size * (size != self.dtype.itemsize) for p in inward)
        working = max(working, *(p.working for p in projections))
        multiplied = sum(p.inputs * p.outputs for p in projections)
        return Block(kept, rebuilt, working, replayed, multiplied=multiplied, attention=scores)

    def _projections(self, module: nn.Module) -> list[_Projection]:
        module = unwrapped(module)
        if "base_layer" in module._modules:
            return [self._adapted(module, base) for base in self._projections(module.base_layer)]  # type: ignore[arg-type]
        sizes = _setting(("in_features", "nx"), module), _setting(("out_features", "nf"), module)
        if all(sizes):
            return [_Projection(*sizes)]
        return [projection for child in module.children() for projection in self._projections(child)]

    def _adapted(self, module: nn.Module, base: _Projection) -> _Projection:
        """LoRA casts its input to the adapter's type, and drops out of that copy."""
        adapters = [w for w in self.within(module) if w.trained and len(w.shape) == 2]
        if not adapters:
            return base
        stored = adapters[0].used.itemsize
        size = self.size if self.autocast else stored
        kept = min(adapters[0].shape) * size
        working = 2 * max(base.inputs, base.outputs) * stored
        if any(isinstance(each, nn.Dropout) and each.p for each in module.modules()):
            mask = 1 if self.cuda else stored
            return base._replace(kept=kept + base.inputs * (size + mask), working=working)
        return base._replace(kept=kept, copy=base.inputs * size * (stored != self.size), working=working)

    def _other(self, module: nn.Module, width: int) -> Block:
        projections, weights = self._projections(module), self.within(module)
        inputs = projections[0].inputs if projections else width
        key = type(module), inputs, tuple((w.shape, w.trained) for w in weights), repr(module)
        if key not in self._traces:
            self._traces[key] = self._trace(module, inputs)
        # If it cannot be run: each projection's output, and what is made of that.
        widest = max([width, *(p.outputs for p in projections)]) * self.size
        kept, largest = self._traces[key] or (2 * self.size * sum(p.outputs for p in projections), widest)
        # The output of a norm that is not fused cannot be rebuilt, and neither can an input that is no norm's.
        kept += inputs * self.size * ("Norm" in type(module).__name__ or inputs != width)
        multiplied = sum(p.inputs * p.outputs for p in projections)
        # In backward: the gradients of a product's two factors, or the temporaries of element-wise code.
        return Block(kept, 0, (2 if projections else 4) * largest, multiplied=multiplied)

    def _trace(self, module: nn.Module, inputs: int) -> tuple[float, float] | None:
        """Bytes a token that stock saves for backward, in all and in its largest tensor, beside input and weights."""
        saved: list[Tensor] = []
        try:
            with isolated(), native_linear(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
                hollow = self._hollow(module)
                dtype = self.dtype if "Norm" in type(module).__name__ else self.autocast or self.dtype
                x = torch.empty(1, _TRACED_TOKENS, inputs, dtype=dtype, device="meta", requires_grad=True)
                hollow.forward(x)
        except Exception:  # any module may stand here: it takes more arguments, or reads its data
            return None
        given = [*hollow.parameters(), *hollow.buffers(), *([] if "Norm" in type(module).__name__ else [x])]
        sizes = {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in saved}
        for tensor in given:
            sizes.pop(tensor.untyped_storage()._cdata, None)
        return sum(sizes.values()) / _TRACED_TOKENS, max(sizes.values(), default=0) / _TRACED_TOKENS

    def _hollow(self, module: nn.Module) -> nn.Module:
        """A twin with whole weights on `meta`, outside any engine's wrappers."""
        module = unwrapped(module)
        copy = twin(module, dict.fromkeys(module._modules), training=True)
        state = vars(copy)
        for name in (*module._modules, *self.weights[module]):
            state.pop(name, None)
        state["_modules"] = {name: None if m is None else self._hollow(m) for name, m in module._modules.items()}
        state["_buffers"] = {name: None if b is None else b.to("meta") for name, b in module._buffers.items()}
        for name, weight in self.weights[module].items():
            empty = torch.empty(weight.shape, dtype=self.autocast or weight.used, device="meta")
            state["_parameters"][name] = nn.Parameter(empty, weight.trained)
        return copy


def _swap(module: nn.Module, kind: type) -> Any:
    return next((swap for swap in swaps(module) if isinstance(swap, kind)), None)


def _is_attention(module: nn.Module) -> bool:
    return bool(re.search(r"(Attention|Attn|MLA)\d*$", type(module).__name__)) and bool(module._modules)


def _experts_a_token(config: Any) -> int:
    return _setting(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), config)


def _setting(names: tuple[str, ...], *owners: Any) -> Any:
    """The first number of one of these names, or 0."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if isinstance(value, int | float)), 0)
