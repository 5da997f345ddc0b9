"""A stand-in for a function that applies RoPE. Each form of call is probed once, before it is first fused."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist._types import Kwargs
from liger_dist.config import plain
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.probe.samples import Comparison, isolated, probing, sample
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

OTHER_INPUTS = "it takes other inputs than q, k and their tables"
_OTHER_FORMULA = "it rotates q and k in a way that `ops.rope` does not"
_OTHER_SHAPES = "it is called with tensors of shapes or types that the kernel does not take"
_OTHER_RANK = "it is called with tensors of an unknown rank"

last_refusal = threading.local()  # its `reason`: why this thread's last call ran unfused

# Leading dimensions, by rank: (b)atch, (h)eads, (s)equence, (m)odalities, 1. A table's b may be 1.
_X_DIMS = {3: ("sh",), 4: ("bhs", "bsh")}
_TABLE_DIMS = {2: ("s",), 3: ("bs", "s1"), 4: ("b1s", "bs1", "mbs")}
_SIZES = {"b": 2, "s": 5, "h": 7, "m": 3, "1": 1}

# How a function gets one value for each feature out of its table.
_WIDEN: dict[str, Callable[[Tensor], Tensor]] = {
    "whole": lambda table: table,
    "first half, twice": lambda table: torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1),
    "first half, in pairs": lambda table: table[..., : table.shape[-1] // 2].repeat_interleave(2, -1),
    "twice": lambda table: torch.cat((table, table), -1),
    "in pairs": lambda table: table.repeat_interleave(2, -1),
}


@dataclass(frozen=True)
class RopeLayout:
    """How the arguments of one function map to those of `ops.rope`."""

    x_dims: str
    table_dims: str
    widen: str
    pairs: str  # "halves", "interleaved", or "regrouped": interleaved going in and halves coming out, as in DeepSeek
    backwards: bool
    sections: tuple[int, ...] | None
    skip: int = 0  # leading features that are not rotated

    def fits(self, xs: Sequence[Tensor], tables: Sequence[Tensor]) -> bool:
        heads = self.x_dims.index("h")
        first, last = xs[0].shape, xs[-1].shape
        if first[:heads] != last[:heads] or first[heads + 1 :] != last[heads + 1 :]:
            return False
        sizes = {"b": 1, "m": 3, "1": 1, **dict(zip(self.x_dims, first, strict=False))}
        return tables[0].shape == tables[-1].shape and all(
            size == sizes[dim] or (dim == "b" and size == 1)
            for dim, size in zip(self.table_dims, tables[0].shape, strict=False)
        )

    def tables(self, tables: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """As `ops.rope` takes them."""
        if "1" in self.table_dims:
            tables = [table.squeeze(self.table_dims.index("1")) for table in tables]
        cos, *rest = map(_WIDEN[self.widen], tables)
        return cos, (-rest[0] if self.backwards else rest[0]) if rest else None

    def rotate(self, xs: Sequence[Tensor], tables: Sequence[Tensor]) -> Sequence[Tensor]:
        cos, sin = self.tables(tables)
        if self.skip:
            kept, xs = zip(*(x.split([self.skip, x.shape[-1] - self.skip], -1) for x in xs), strict=True)
        if self.pairs == "regrouped":
            xs = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in xs]
        unbatched = self.x_dims == "sh"
        q, *k = [x.unsqueeze(0) for x in xs] if unbatched else xs
        rotated: Any = ops.rope(
            q,
            k[0] if k else None,
            cos,
            sin,
            interleaved=self.pairs == "interleaved",
            unsqueeze_dim=1 if self.x_dims == "bhs" else 2,
            sections=self.sections,
        )[: len(xs)]
        rotated = [y.squeeze(0) for y in rotated] if unbatched else rotated
        return [torch.cat(parts, -1) for parts in zip(kept, rotated, strict=True)] if self.skip else rotated


class _Results(NamedTuple):
    """What stock returns."""

    container: type
    dtypes: list[torch.dtype]
    contiguous: bool


class _Mapping(NamedTuple):
    """For one form of call. `xs` and `tables` index its arguments, the positional ones first."""

    xs: list[int]
    tables: list[int]
    layouts: list[tuple[RopeLayout, _Results]]


def signature_of(function: Any) -> inspect.Signature | None:
    """The signature of a function that takes RoPE's tables, and None for anything else."""
    # With Hugging Face's `kernels` installed, transformers wraps these functions in modules.
    target = function.forward if isinstance(function, nn.Module) else function
    if not (inspect.isfunction(target) or inspect.ismethod(target)):
        return None
    signature = inspect.signature(target)
    names = list(signature.parameters)
    return signature if (tables := _table_names(names)) and min(map(names.index, tables)) in (1, 2) else None


def _table_names(names: Sequence[str]) -> list[str]:
    return ["cos", "sin"] if {"cos", "sin"} <= set(names) else [name for name in names if "freq" in name][:1]


class RopeCall:
    """Called as `function` is, with the same result.

    The op keeps the strides of q and k. If the results may be `viewed`, they are made contiguous where stock's are.
    """

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, *, viewed: bool) -> None:
        self.function, self.signature, self.viewed = function, signature, viewed
        names = list(signature.parameters)
        self._table_names = _table_names(names)
        self._x_names = names[: min(map(names.index, self._table_names))]
        self._mappings: dict[tuple[Any, ...], _Mapping | str] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        mapping = self._known_mapping(args, kwargs)
        if isinstance(mapping, _Mapping):
            xs, tables = [values[i] for i in mapping.xs], [values[i] for i in mapping.tables]
            for layout, (container, dtypes, contiguous) in mapping.layouts:
                if layout.fits(xs, tables):
                    # Under autocast the tables are often fp32 and q is not, and stock's result is then fp32.
                    xs = [x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(xs, dtypes, strict=True)]
                    rotated = layout.rotate(xs, tables)
                    rotated = [y.contiguous() for y in rotated] if contiguous and self.viewed else rotated
                    return rotated[0] if container is Tensor else container(rotated)
        last_refusal.reason = mapping if isinstance(mapping, str) else _OTHER_SHAPES
        return self.function(*args, **kwargs)

    def plain_layout(self, args: Sequence[Any], kwargs: Kwargs) -> tuple[RopeLayout, torch.dtype]:
        """For a call `(q, k, cos, sin)` that only needs its tables widened: the layout, and the results' type."""
        mapping = self._known_mapping(args, kwargs)
        if isinstance(mapping, _Mapping) and (mapping.xs, mapping.tables) == ([0, 1], [2, 3]):
            for layout, results in mapping.layouts:
                if (layout.x_dims, layout.table_dims, layout.skip) == ("bhs", "bs", 0) and layout.pairs != "regrouped":
                    return layout, results.dtypes[0]
        raise Declined("its RoPE is of a form that runs only as a call of its own")

    def _known_mapping(self, args: Sequence[Any], kwargs: Kwargs) -> _Mapping | str:
        form = (*kwargs, *map(_form, (*args, *kwargs.values())))
        if form not in self._mappings:
            try:
                self._mappings[form] = _OTHER_SHAPES if _UNKNOWN in form else isolated(self._map, args, kwargs)
            except Declined as reason:
                self._mappings[form] = str(reason)
        return self._mappings[form]

    def refusal(self) -> str | None:
        """Why none of the usual forms of call can be fused, if none can."""
        required = [
            name for name, p in self.signature.parameters.items() if p.default is p.empty and p.kind != p.VAR_KEYWORD
        ]
        others = {name: [2, 3, 3] for name in required if "section" in name}
        if set(required) - {*self._x_names, *self._table_names, *others}:
            return OTHER_INPUTS
        dtype = torch.float32 if len(self._table_names) == 2 else torch.complex64
        reasons = []
        for x_rank, table_rank, width in product((4, 3), (3, 2, 4), (16, 8)):
            xs = {name: sample((1,) * (x_rank - 1) + (16,), 0) for name in self._x_names}
            table = sample((1,) * (table_rank - 1) + (width,), 0, dtype)
            try:
                self._map((), xs | dict.fromkeys(self._table_names, table) | others)
                return None
            except Declined as reason:
                if not _vague(str(reason)):
                    return str(reason)
                reasons.append(str(reason))
        return min(reasons, key=_vague)

    def _map(self, args: Sequence[Any], kwargs: Kwargs) -> _Mapping:
        names = [*list(self.signature.parameters)[: len(args)], *kwargs]
        values = [*args, *kwargs.values()]
        given = {name: i for i, name in enumerate(names) if isinstance(values[i], Tensor)}
        xs = [given.pop(name) for name in self._x_names if name in given]
        tables = [given.pop(name) for name in self._table_names if name in given]
        if given or not xs or len(tables) != len(self._table_names) or len(names) != len(values):
            raise Declined(OTHER_INPUTS)
        x, table = values[xs[0]], values[tables[0]]
        if len({values[i].device for i in (*xs, *tables)}) > 1 or any(values[i].is_complex() for i in xs):
            raise Declined("its inputs are not real tensors on one device")
        if len({(values[i].dim(), values[i].shape[-1]) for i in xs}) > 1 or table.is_complex() != (len(tables) == 1):
            raise Declined("its inputs do not have the shapes and types of q, k and their tables")

        def run(x_dims: str, table_dims: str, batch: int, exact: bool) -> tuple[Comparison, type]:
            stand_ins = list(values)
            for seed, i in enumerate((*xs, *tables)):
                sizes = _SIZES | ({"b": batch} if i in tables else {"h": 7 + 2 * seed})
                shape = (*(sizes[dim] for dim in (table_dims if i in tables else x_dims)), values[i].shape[-1])
                dtype = torch.float32 if exact and not values[i].is_complex() else values[i].dtype
                stand_ins[i] = sample(shape, seed, dtype)
                if i in xs and x_dims == "bhs":  # as attention has it: a transposed view of the projection
                    stand_ins[i] = stand_ins[i].transpose(1, 2).contiguous().transpose(1, 2)
            inputs = [stand_ins[i] for i in (*xs, *tables)]
            trace = Trace(inputs, visible=(x.shape[-1], table.shape[-1], table.shape[-1] // 2))
            named = dict(zip(kwargs, stand_ins[len(args) :], strict=True))
            with probing(guard):
                result = trace.run(self.function, *stand_ins[: len(args)], **named)
            return Comparison(inputs, result if type(result) in (tuple, list) else (result,), trace), type(result)

        layouts, reasons, guard = [], [_OTHER_RANK], Guard((), self.function, calls=False)
        lists = [tuple(value) for value in values if isinstance(value, list | tuple) and len(value) == 3]
        for dims in product(_X_DIMS.get(x.dim(), ()), _TABLE_DIMS.get(table.dim(), ())):
            try:
                batches = (_SIZES["b"], 1) if "b" in dims[0] else (1,)
                runs = [run(*dims, batch, exact=True)[0] for batch in batches]
                typed, container = run(*dims, batches[0], exact=False)
            except Declined as reason:
                reasons.append(str(reason))
                continue
            reasons.append(_OTHER_FORMULA)
            narrowest = max((t.dtype for t in typed.inputs), key=lambda dtype: torch.finfo(dtype).eps)
            for layout in _layouts(*dims, x, table, lists[0] if lists else None):
                formula = partial(_exact, layout, len(xs))
                if all(each.equals(formula) for each in runs) and typed.equals(formula, narrowest.to_real()):
                    dense = all(y.is_contiguous() for y in typed.outputs)
                    layouts.append((layout, _Results(container, [y.dtype for y in typed.outputs], dense)))
                    break
        if not layouts:
            raise Declined(min(reasons, key=_vague))
        return _Mapping(xs, tables, layouts)


def _vague(reason: str) -> int:
    """Most forms that we try simply have the wrong shapes, and their failure says least."""
    return 2 if reason.startswith("it fails") else {_OTHER_FORMULA: 1, _OTHER_RANK: 3}.get(reason, 0)


_UNKNOWN = object()


def _form(value: Any) -> Any:
    if type(value := plain(value)) is Tensor:
        known = value.dtype in KERNEL_DTYPES or value.dtype == torch.complex64
        if known and value.dim() and value.numel() and not value.is_nested and (value.is_cuda or value.is_cpu):
            return value.dim(), value.shape[-1], value.dtype, value.device
    elif value is None or type(value) in (bool, int, str):
        return (value,)
    elif type(value) in (list, tuple) and all(type(plain(item)) is int for item in value):
        return type(value), *value
    return _UNKNOWN


def _layouts(
    x_dims: str, table_dims: str, x: Tensor, table: Tensor, sections: tuple[int, ...] | None
) -> Iterator[RopeLayout]:
    head, width = x.shape[-1], table.shape[-1]
    if table.is_complex():
        if 2 * width <= head and "m" not in table_dims:
            yield RopeLayout(x_dims, table_dims, "whole", "interleaved", False, None)
        return
    sections = sections if "m" in table_dims else None
    for backwards, widen, pairs in product((False, True), _WIDEN, ("halves", "interleaved", "regrouped")):
        rot = 2 * width if widen in ("twice", "in pairs") else width
        whole_sections = "m" not in table_dims or (sections and min(sections) >= 0 and 2 * sum(sections) == rot)
        if rot <= head and rot % 2 == 0 and (pairs != "regrouped" or rot == head) and whole_sections:
            for skip in sorted({0, head - rot}):
                yield RopeLayout(x_dims, table_dims, widen, pairs, backwards, sections, skip)


def _exact(layout: RopeLayout, count: int, *inputs: Tensor) -> Sequence[Tensor]:
    """In float64 the op is its plain PyTorch formula."""
    return layout.rotate(inputs[:count], inputs[count:])
