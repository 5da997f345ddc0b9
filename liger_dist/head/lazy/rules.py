"""The uses of lazy logits that are followed without building them.

A rule runs with `__torch_function__` off. Where its result may be a `Partial`, it returns a function that computes it.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import base, function_of, may_install_hooks
from liger_dist._internals.modules import ENGINE_PACKAGES, hook_home
from liger_dist._internals.subclass import replaced
from liger_dist.config import plain
from liger_dist.head.lazy import reductions
from liger_dist.head.lazy.formula import Applied, Formula, Given, Projected, projections, selected, simplified
from liger_dist.head.lazy.gradient import NO_GRADIENT
from liger_dist.head.lazy.origin import REMEDY
from liger_dist.head.lazy.tensor import Logits, lazy, scale_in_place
from liger_dist.ops._cross_entropy import Options
from liger_dist.ops._dispatch import math_dtype
from liger_dist.tokens.uncomputed import in_autograd_function

Function = Callable[..., Any]


class _NotFollowed(Exception):
    pass


def _functions(names: str) -> list[Function]:
    return [getattr(home, name) for name in names.split() for home in (torch, Tensor, F) if hasattr(home, name)]


def _rule(names: str) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        signature = inspect.signature(rule)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                return NotImplemented
            try:
                return rule(*args, **kwargs)
            except _NotFollowed:
                return NotImplemented

        Logits.rules.update(dict.fromkeys(_functions(names), guarded))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise _NotFollowed


def _formula(x: Any, dim: Any = -1) -> Any:
    """Of a lazy tensor whose `dim` is the vocabulary."""
    _require(isinstance(x, Logits) and type(dim) is int and dim in (-1, x.ndim - 1))
    _require(formula := x.formula_of())
    return formula


def _no_rows(x: Tensor) -> Tensor:
    """A stand-in on which an op shows the type of its result."""
    return torch.empty((0, x.shape[-1]) if x.ndim else (), dtype=x.dtype, device=x.device)


def _like(x: Tensor, formula: Formula, dtype: torch.dtype | None = None) -> Logits:
    return lazy(formula, x.shape, dtype or x.dtype, x.device)


# What engines, kernels and debuggers ask of a tensor.


@_rule("data_ptr untyped_storage numpy tolist __array__ __dlpack__ __repr__ __format__ __reduce_ex__ __deepcopy__")
def _memory(func: Function, x: Logits, *args: Any, **kwargs: Any) -> Any:
    return func(x.built(func.__name__).detach().requires_grad_(x.requires_grad), *args, **kwargs)


@_rule("register_hook retain_grad")
def _hook(func: Function, x: Logits, hook: Function | None = None) -> Any:
    """A hook of an engine's or of torch's waits for the gradient or scales it, and needs no values."""
    if x.memory.real is None and not (hook_home(hook).startswith(("torch.", *ENGINE_PACKAGES)) and x.is_whole_head()):
        _check_gradient_is_whole(x)
        x.built(func.__name__)
    return NotImplemented


def _gradient_of(func: Function, outputs: Any, *args: Any, inputs: Any = (), **kwargs: Any) -> Any:
    replaced(Logits, _check_gradient_is_whole, (args, inputs))
    return NotImplemented


def _check_gradient_is_whole(x: Logits) -> None:
    if any(part.origin.is_differentiated for part in projections(x.memory.formula)):
        raise RuntimeError(NO_GRADIENT)


def _set_data(func: Function, x: Logits, values: Tensor) -> None:
    """As in stock, its views keep the old memory."""
    if values.shape != x.shape or values.dtype != x.dtype or not x.shows_all():
        raise RuntimeError(f"the `.data` of lazy logits takes only values of their own shape and type; {REMEDY}")
    values = values.built("data") if isinstance(values, Logits) else values.detach()
    x.memory = replace(x.memory, real=values.contiguous().view(-1))


Logits.rules[torch.autograd.grad] = Logits.rules[torch.autograd.backward] = _gradient_of
Logits.rules[Tensor.data.__set__] = _set_data  # type: ignore[attr-defined]


@_rule("unbind")
def _loop_over_tokens(func: Function, x: Logits, dim: int = 0) -> Any:
    """Each token alone would read the head's whole weight."""
    if x.ndim == 2:
        x.built("a loop over single tokens")
    return NotImplemented


# Copies, and choices of rows.


@_rule("to type_as float double half bfloat16")
def _cast(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    _require(isinstance(x, Logits))
    args = replaced(Logits, _no_rows, args)
    result = func(before := _no_rows(x), *args, **kwargs)
    # Whoever moves them to the host means to keep them.
    _require(result is not before and result.is_floating_point() and result.device.type == x.device.type)
    return lazy(_formula(x), x.shape, result.dtype, result.device)


@_rule("clone")
def _clone(func: Function, x: Logits) -> Any:
    if in_autograd_function():  # as DDP's does
        _require(x.is_whole_head() and x.memory.real is None)
        return _like(x, x.memory.formula)
    _require(x.is_differentiated())  # or else it is made to be kept
    return _like(x, _formula(x))


@_rule("contiguous reshape flatten")
def _reshape(func: Function, x: Logits, *args: Any, **kwargs: Any) -> Any:
    form = x.on_meta()
    _require(base(func(form, *args, **kwargs)) is not base(form))  # a view needs no rule
    return func(_like(x, _formula(x)), *args, **kwargs)


@_rule("__getitem__")
def _index(func: Function, x: Any, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    _require(any(type(part) in (Tensor, list) for part in parts))
    formula = _formula(x)
    numbers = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    if len(parts) == x.ndim and all(type(part) is Tensor and part.dtype == torch.int64 for part in parts):
        rows, columns = torch.broadcast_tensors(numbers[..., 0][parts[:-1]], parts[-1].to(x.device))
        chosen = lazy(selected(formula, rows.flatten()), (*rows.shape, x.shape[-1]), x.dtype, x.device)
        columns = columns.where(columns >= 0, columns + x.shape[-1])
        return lambda: chosen.gather(-1, columns[..., None])[..., 0].clone()
    parts = parts[:-1] if parts[-1] is Ellipsis else parts
    widths = [part.ndim if type(part) is Tensor and not part.is_signed() else part is not None for part in parts]
    reaches_last = sum(widths) >= x.ndim or any(part is Ellipsis for part in parts)
    _require(not reaches_last or (type(parts[-1]) is slice and parts[-1] == slice(None)))
    rows = numbers[index][..., 0]
    return lazy(selected(formula, rows.flatten()), (*rows.shape, x.shape[-1]), x.dtype, x.device)


@_rule("cat concat concatenate")
def _cat(func: Function, tensors: Sequence[Any], dim: int = 0) -> Any:
    """Of views of one tensor, such as the real tokens of each row."""
    x = next(it for it in tensors if isinstance(it, Logits))
    _require(type(dim) is int and dim not in (-1, x.ndim - 1))
    for part in tensors:
        _formula(part)
        _require(part.memory is x.memory and base(part) is base(x) and part.requires_grad == x.requires_grad)
    rows = torch.cat([part.rows() for part in tensors], dim + (dim < 0))
    return lazy(selected(x.remembered()["all"], rows.flatten()), (*rows.shape, x.shape[-1]), x.dtype, x.device)


# Ops on each element.

_PRODUCTS, _QUOTIENTS = "mul __mul__ __rmul__", "div true_divide __truediv__"
_SMOOTH = f"{_PRODUCTS} {_QUOTIENTS} add __add__ __radd__ sub __sub__ __rsub__ neg __neg__ exp log logaddexp tanh"
_OTHERS = "pow __pow__ square abs clamp clamp_min clamp_max minimum maximum where masked_fill nan_to_num xlogy"
_IS_PRODUCT, _IS_QUOTIENT, _IS_SMOOTH = (frozenset(_functions(it)) for it in (_PRODUCTS, _QUOTIENTS, _SMOOTH))


def _operand(value: Any, x: Tensor) -> Any:
    """`value` as a part of a formula with the shape of `x`."""
    if not isinstance(value, Tensor):
        return plain(value)
    _require(torch.broadcast_shapes(value.shape, x.shape) == x.shape)
    if isinstance(value, Logits):
        _require(value.shape == x.shape)
        return _formula(value)
    _require(not (torch.is_grad_enabled() and value.requires_grad))
    if not value.ndim and value.is_floating_point():
        return value.item()
    value = value.detach() if value.numel() == x.numel() else value.detach().clone()
    width = value.shape[-1] if value.ndim else 1
    return Given(value.expand(*x.shape[:-1], width).reshape(x.shape[:-1].numel(), width))


def _applied(func: Function, args: Any, kwargs: Any) -> tuple[Logits, Any, torch.dtype]:
    """The first lazy argument, and the result's formula and type."""
    values = [*args, *kwargs.values()]
    x = next(it for it in values if isinstance(it, Logits))
    _require("out" not in kwargs and x.ndim)
    operands = [_operand(it, x) for it in values]
    dtype = func(*replaced(Tensor, _no_rows, args), **replaced(Tensor, _no_rows, kwargs)).dtype
    were_tensors = [isinstance(it, Tensor) for it in values]
    formula = None if kwargs else _scaled(func, *operands)
    formula = formula or Applied(partial(_call, func, [*kwargs], were_tensors), (*operands,), func in _IS_SMOOTH)
    _require(len({part.product for part in projections(formula) if part.port is not None}) <= 1)
    return x, formula, dtype


def _call(func: Function, names: list[str], were_tensors: list[bool], *operands: Any) -> Tensor:
    device = next(it.device for it in operands if isinstance(it, Tensor))
    values = [
        torch.full((), it, dtype=torch.float64, device=device) if was and type(it) is float else it
        for it, was in zip(operands, were_tensors, strict=True)
    ]
    count = len(values) - len(names)
    return func(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _scaled(func: Function, logits: Any, operand: Any = None, *more: Any) -> Formula | None:
    """A softcap or a temperature, which the kernels apply themselves."""
    if func in _IS_PRODUCT and isinstance(operand, Projected):
        logits, operand = operand, logits
    if more or not isinstance(logits, Projected):
        return None
    if func in (torch.tanh, Tensor.tanh):
        return replace(logits, softcap=1.0) if logits.softcap is None else None
    if func not in _IS_PRODUCT | _IS_QUOTIENT or (factor := _factor(operand, func in _IS_QUOTIENT)) is None:
        return None
    if isinstance(factor, Tensor):
        return simplified(Applied(torch.mul, (logits, Given(factor))))
    return logits.times(factor)


def _factor(operand: Any, divides: bool) -> Tensor | float | None:
    """A number, or one for each row as (rows, 1). None for any other operand."""
    if isinstance(operand, Given) and operand.tensor.shape[1] == 1:
        operand = operand.tensor.to(math_dtype(operand.tensor))
    elif type(operand) not in (int, float) or not math.isfinite(operand) or not operand:
        return None
    return 1 / operand if divides else operand


@_rule(f"{_SMOOTH} {_OTHERS}")
def _elementwise(func: Function, *args: Any, **kwargs: Any) -> Any:
    return _like(*_applied(func, args, kwargs))


@_rule("mul_ __imul__ div_ __itruediv__ __idiv__")
def _scale_in_place(func: Function, x: Any, factor: Any) -> Any:
    _formula(x)
    _require(x.is_differentiated() or all(part.port is None for part in projections(x.memory.formula)))
    factor = _factor(_operand(factor, x), "div" in func.__name__)
    _require(factor is not None and (x.is_contiguous() or all(x.stride())))
    scale_in_place(x, factor)
    return x


@_rule("kl_div")
def _kl_div(func: Function, input: Tensor, target: Tensor, *, reduction: str, log_target: bool, **older: Any) -> Any:
    _require(reduction in ("none", "sum", "batchmean") and all(it is None for it in older.values()))
    x, formula, dtype = _applied(func, (input, target), {"reduction": "none", "log_target": log_target})
    terms = _like(x, replace(formula, is_smooth=True), dtype)
    return terms if reduction == "none" else lambda: terms.sum() / (len(input) if reduction == "batchmean" else 1)


_SOFTMAX, _LOG_SOFTMAX = partial(torch.softmax, dim=-1), partial(torch.log_softmax, dim=-1)


@_rule("softmax log_softmax")
def _softmax(func: Function, input: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Any:
    formula = Applied(_LOG_SOFTMAX if func.__name__ == "log_softmax" else _SOFTMAX, (_formula(input, dim),))
    return _like(input, formula, func(_no_rows(input), -1, dtype=dtype).dtype)


@_rule("stack")
def _stack(func: Function, tensors: Any, dim: int = 0) -> Any:
    """As for the logarithm of a mixture."""
    x = next(it for it in tensors if isinstance(it, Logits))
    _require(dim == 0 and len(tensors) == 2 and all(it.shape == x.shape and it.dtype == x.dtype for it in tensors))
    first, second = (_operand(it, x) for it in tensors)
    formula = Applied(lambda *both: torch.cat(both), (first, second))
    return lazy(formula, (2, *x.shape), x.dtype, x.device, stacked=(first, second))


# What leaves a few values for each token.


def _result(x: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor], *last: int) -> Callable[[], Tensor]:
    """The rows that `compute` gives, in the shape of the tokens of `x`."""
    shape, device = (*x.shape[:-1], *last), x.device
    return lambda: compute().to(device, dtype).reshape(shape).clone()


def _only(dim: Any) -> Any:
    return dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim


@_rule("sum mean")
def _sum(func: Function, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    formula, count = _formula(input, -1 if dim is None else _only(dim)), input.shape[-1]
    dtype, count = func(_no_rows(input), dtype=dtype).dtype, count if func.__name__ == "mean" else 1
    if dim is not None:
        return _result(input, dtype, lambda: reductions.summed(formula) / count, *[1] * keepdim)
    _require(not keepdim)
    return lambda: func(reductions.summed(formula) / count).to(input.device, dtype)


@_rule("logsumexp")
def _logsumexp(func: Function, input: Any, dim: Any, keepdim: bool = False) -> Any:
    _require(isinstance(input, Logits))
    dtype, memory = func(_no_rows(input), -1).dtype, input.memory
    if memory.stacked and _only(dim) == 0 and not keepdim:
        mixture, maker = Applied(torch.logaddexp, memory.stacked), function_of(input)
        trained = {part.product for part in projections(mixture) if part.port is not None}
        _require(memory.real is None and input.is_differentiated() == len(trained) and base(input) is input)
        _require(maker is None or maker.__module__ == Logits.__module__)
        return lazy(mixture, input.shape[1:], dtype, input.device)
    formula = _formula(input, _only(dim))
    places, known = input.remembered().get("logsumexp", (None, None))
    if known is not None and may_install_hooks() and ((at := places[input.rows().flatten()]) >= 0).all():
        return _result(input, dtype, lambda: known[at.to(known.device)], *[1] * keepdim)
    return _result(input, dtype, lambda: reductions.logsumexp(formula), *[1] * keepdim)


@_rule("gather")
def _gather(func: Function, input: Any, dim: Any, index: Tensor) -> Any:
    formula = _formula(input, dim)
    _require(index.shape[:-1] == input.shape[:-1] and index.ndim == input.ndim and not index.is_floating_point())
    count = index.shape[-1]
    index = index.reshape(input.shape[:-1].numel(), count).to(torch.int64, copy=True)
    if count == 1 and (logits := _under_log_softmax(formula)):
        return _result(input, input.dtype, lambda: reductions.logprobs(logits, index[:, 0]), 1)
    if count != 1 or not isinstance(formula, Projected):
        return _result(input, input.dtype, lambda: reductions.gathered(formula, index), count)
    remembered, places = input.remembered(), torch.full((input.memory.form.shape[:-1].numel(),), -1, device="cpu")
    places[input.rows().flatten()] = torch.arange(len(index), device="cpu")

    def picked() -> Tensor:
        """Next comes `logsumexp`, often of a few rows at a time."""
        both = reductions.picked_and_logsumexp(formula, index[:, 0])
        if may_install_hooks():  # a checkpoint must compute the same in both of its runs
            remembered["logsumexp"] = places, both[:, 1]
        return both[:, 0]

    return _result(input, input.dtype, picked, 1)


def _under_log_softmax(formula: Formula) -> Projected | None:
    is_one = isinstance(formula, Applied) and formula.function is _LOG_SOFTMAX
    return formula.operands[0] if is_one and isinstance(formula.operands[0], Projected) else None  # type: ignore[union-attr]


@_rule("argmax")
def _argmax(func: Function, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    formula = _formula(input, dim)
    return _result(input, torch.int64, lambda: reductions.argmax(formula), *[1] * keepdim)


@_rule("topk")
def _topk(func: Function, input: Any, k: int, dim: Any = -1) -> Any:
    top = cache(partial(reductions.top, _formula(input, dim), k))
    values = _result(input, input.dtype, lambda: top()[:, :k], k)
    indices = _result(input, torch.int64, lambda: top()[:, k:].detach(), k)
    return lambda: torch.return_types.topk((values(), indices()))


@_rule("max")
def _max(func: Function, input: Any, dim: Any, keepdim: bool = False) -> Any:
    _formula(input, dim)
    return lambda: torch.return_types.max(input.topk(1) if keepdim else [it[..., 0].clone() for it in input.topk(1)])  # type: ignore[arg-type]


@_rule("cross_entropy nll_loss")
def _cross_entropy(
    func: Function, input: Any, target: Tensor, *, reduction: str, ignore_index: int, weight: Any = None, **more: Any
) -> Any:
    _require(isinstance(input, Logits) and input.ndim > 1 and not target.is_floating_point())
    x, smoothing = input.movedim(1, -1), more.pop("label_smoothing", 0.0)
    logits: Any = _formula(x) if func is F.cross_entropy else _under_log_softmax(_formula(x))
    _require(isinstance(logits, Projected) and target.shape == x.shape[:-1])
    _require(all(it is None for it in more.values()))
    dtype = func(_no_rows(x), target.new_empty(0, dtype=torch.int64)).dtype
    options = Options(ignore_index, reduction, smoothing, weight, **logits.transform)
    loss = partial(reductions.cross_entropy, logits, target.flatten().clone(), options)
    return _result(x, dtype, loss) if reduction == "none" else lambda: loss().to(x.device, dtype, copy=True)
