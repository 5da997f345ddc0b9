"""What lazy logits stand for: a formula that gives one row over the vocabulary for each token."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from liger_dist._internals.autograd import version
from liger_dist._types import Kwargs
from liger_dist.head.lazy.origin import REMEDY, Origin
from liger_dist.ops._chunks import transformed
from liger_dist.ops._head import Head
from liger_dist.ops._layer import differentiate


@dataclass(frozen=True, eq=False)
class Projected:
    """`softcap * tanh(scale * factors * head(hidden[rows]) / softcap)`."""

    origin: Origin
    port: Tensor | None  # None for a constant
    rows: Tensor | None = None
    factors: Tensor | None = None  # one for each row
    scale: float = 1.0
    softcap: float | None = None
    filled: bool = False  # whether the padding is to have its true values
    known: dict[str, Tensor] = field(default_factory=dict, init=False)  # what has been computed from it

    @property
    def product(self) -> Hashable:
        """Equal where the head's product is the same."""
        return self.origin, id(self.port), id(self.rows), id(self.factors)

    @property
    def transform(self) -> Kwargs:
        return {"scale": self.scale, "softcap": self.softcap}

    def head(self) -> Head:
        head = self.origin.head(self.port, self.filled)
        head = head if self.rows is None else replace(head, hidden=head.hidden.index_select(0, self.rows))
        return head if self.factors is None else head.scaled(self.factors)

    def times(self, factor: float) -> "Projected":
        return replace(self, scale=self.scale * factor, softcap=self.softcap and self.softcap * abs(factor))


class Given:
    """An operand that is a real tensor and needs no gradient: (rows, 1) or (rows, vocabulary)."""

    def __init__(self, tensor: Tensor, rows: Tensor | None = None, first: "Given | None" = None) -> None:
        self.tensor, self.rows = tensor, rows
        self._version: int | None = first._version if first else None if tensor.is_inference() else version(tensor)

    def block(self, span: slice) -> Tensor:
        if self._version is not None and version(self.tensor) != self._version:
            raise RuntimeError(f"a tensor has been changed since it was combined with the logits; {REMEDY}")
        return self.tensor[span] if self.rows is None else self.tensor[self.rows[span].to(self.tensor.device)]


@dataclass(frozen=True, eq=False)
class Applied:
    """A function that treats each row alone. An operand that is no formula is passed as it is."""

    function: Callable[..., Tensor]
    operands: tuple[Any, ...]
    is_smooth: bool = True  # if so, a few samples show what it computes


Formula: TypeAlias = Projected | Given | Applied


def parts(formula: Formula) -> Iterator[Formula]:
    """Each once."""
    found = [formula]
    for part in found:
        yield part
        for operand in part.operands if isinstance(part, Applied) else ():
            if isinstance(operand, Formula) and operand not in found:
                found.append(operand)


def projections(formula: Formula) -> list[Projected]:
    return [part for part in parts(formula) if isinstance(part, Projected)]


def _folded(formula: Formula, leaf: Callable[[Any], Any], applied: Callable[[Applied, list[Any]], Any]) -> Any:
    results: dict[Formula, Any] = {}

    def visit(part: Formula) -> Any:
        if part not in results:
            if isinstance(part, Applied):
                results[part] = applied(part, [visit(it) if isinstance(it, Formula) else it for it in part.operands])
            else:
                results[part] = leaf(part)
        return results[part]

    try:
        return visit(formula)
    finally:
        results.clear()  # `visit` refers to itself, and would keep them until the next collection


def _rebuilt(formula: Formula, leaf: Callable[[Any], Formula]) -> Any:
    return _folded(formula, leaf, lambda part, operands: replace(part, operands=tuple(operands)))


def with_projections(formula: Formula, change: Callable[[Projected], Projected]) -> Any:
    return _rebuilt(formula, lambda part: change(part) if isinstance(part, Projected) else part)


def selected(formula: Formula, rows: Tensor) -> Any:
    """Of some rows only. Parts that had the same rows still do."""

    @cache
    def picked(values: Tensor | None, device: torch.device) -> Tensor:
        return rows.to(device, non_blocking=device.type != "cpu") if values is None else values[picked(None, device)]

    def select(part: Projected | Given) -> Formula:
        if isinstance(part, Given):
            return Given(part.tensor, picked(part.rows, part.tensor.device), part)
        factors = None if part.factors is None else picked(part.factors, part.origin.device)
        return replace(part, rows=picked(part.rows, part.origin.device), factors=factors)

    return _rebuilt(formula, select)


def simplified(formula: Formula) -> Formula:
    """With a factor for each row, such as a temperature, inside the projection, where the kernels can apply it."""
    if not (isinstance(formula, Applied) and formula.function is torch.mul):
        return formula
    logits, factors = simplified(formula.operands[0]), formula.operands[1].block(slice(None))[:, 0]
    if not isinstance(logits, Projected) or not len(factors):
        return formula
    lowest, highest = torch.stack(factors.aminmax()).tolist()
    if lowest == highest and lowest and math.isfinite(lowest):
        return logits.times(lowest)
    is_linear = logits.softcap is None and logits.factors is None and not logits.origin.has_bias
    return replace(logits, factors=factors.to(logits.origin.device)) if is_linear else formula


def padding_of(formula: Formula, counted: Tensor | None = None) -> Tensor | None:
    """Which rows, of those that count, lie at padding that a call has dropped or watches. None if no row does."""
    flags = [
        padding.positions() if part.rows is None else padding.positions()[part.rows]
        for part in projections(formula)
        if (padding := part.origin.padding) is not None and not part.filled
    ]
    if not flags:
        return None
    found = reduce(lambda a, b: a | b.to(a.device), flags)
    found = found if counted is None else found & counted
    return found if found.any() else None


def read_at_padding(formula: Formula) -> Any:
    """The same formula, for a reader who needs the true values there."""
    for part in projections(formula):
        part.origin.uses.reads_padding |= part.origin.padding is not None
    return with_projections(formula, lambda part: replace(part, filled=True))


def evaluated(formula: Formula, products: Mapping[Hashable, Tensor], span: slice = slice(None)) -> Tensor:
    """Its value in a span of the rows, from the heads' products there."""
    device = next(iter(products.values())).device

    def leaf(part: Projected | Given) -> Tensor:
        if isinstance(part, Given):
            return part.block(span).to(device)
        return transformed(products[part.product].to(device), part.scale, part.softcap)

    return _folded(formula, leaf, lambda part, operands: part.function(*operands))


def heads_of(formula: Formula) -> dict[Hashable, Head]:
    distinct = {part.product: part for part in projections(formula)}
    return {product: part.head() for product, part in distinct.items()}


def ports_of(formula: Formula) -> list[Tensor]:
    return list(dict.fromkeys(part.port for part in projections(formula) if part.port is not None))


def port_gradients(formula: Formula, compute: Callable[[Formula], Tensor], grad: Tensor) -> list[Any]:
    """In a backward: those of `compute(formula)`, which is computed again."""
    ports = ports_of(formula)

    def value(*aliases: Tensor) -> Tensor:
        alias_of: dict[Tensor | None, Tensor] = dict(zip(ports, aliases, strict=True))
        return compute(with_projections(formula, lambda part: replace(part, port=alias_of.get(part.port))))

    return differentiate(value, ports, [True] * len(ports), grad)
