"""Run a module's own code on stand-in tensors, and hold the result against a formula.

The real weights are never read: they may be sharded, offloaded or on `meta`.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from liger_dist._internals.modules import children
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of, result_of
from liger_dist.state.saved import KEEPS_STATE, leaving_no_trace

T = TypeVar("T")

# Relative to a row's length. Tanh and exact GELU, the closest formulas that we tell apart, differ ten times as much.
_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}
_GRADIENT_TOLERANCE = 1e-3
# Rows far below any usual eps, near it, and far above. The 16-bit rows stay where fp16 can square them.
_ROW_SCALES = {True: (1e-7, 1e-5, 1e-3, 1.0, 30.0, 1e4), False: (3e-2, 0.1, 0.3, 1.0, 2.0, 4.0)}
_LEADING = {2: (6,), 3: (2, 3), 4: (2, 3, 5), 5: (3, 2, 1, 2)}
RANKS = frozenset(_LEADING)

_verdicts: dict[Hashable, Any] = {}


class Case(NamedTuple):
    """One way of calling a module."""

    rank: int = 3
    dtype: torch.dtype = torch.float32
    training: bool = True
    grad: bool = True

    def shape(self, width: int) -> tuple[int, ...]:
        return (*_LEADING[self.rank], width)


CASES = (
    *(Case(rank) for rank in _LEADING),
    Case(training=False),
    Case(training=False, grad=False),
    Case(grad=False),
    Case(dtype=torch.bfloat16),
    Case(dtype=torch.float16),
)


def isolated(function: Callable[..., T], *args: object) -> T:
    """Call `function` in a thread of its own, and so outside whatever surrounds the caller.

    That may be `no_grad`, autocast, a checkpoint's hooks, a dispatch mode that counts or replays, or hub kernels.
    """
    with ThreadPoolExecutor(1) as thread:
        return result_of(thread.submit(outcome_of, function, *args).result())


@contextmanager
def probing(guard: Guard) -> Iterator[None]:
    """A context for trial runs of the code that `guard` watches. Whatever they change is restored.

    Raises `Declined` if they have changed anything, since the next run could then differ. It does so at once if they
    could change something that cannot be restored.
    """
    if guard.opaque is not None:
        reason = f"its code uses `{guard.opaque}`, on which a trial run could leave a trace"
        raise Declined(reason, "use that outside the forward")
    with leaving_no_trace(guard) as effect:
        yield
        if happened := effect():
            raise Declined(happened, "do that outside the forward")


@lru_cache(maxsize=64)
def _draw(shape: tuple[int, ...], seed: int, scales: tuple[float, ...]) -> Tensor:
    # Through NumPy: torch's generator stays untouched, and neither `zero.Init` nor a default device has a say.
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32) + np.float32(0.25)
    if len(shape) > 1:
        values *= np.resize(np.array(scales, dtype=np.float32), (*shape[:-1], 1))
    return torch.from_numpy(np.asarray(values))


def sample(shape: Sequence[int], seed: int, dtype: torch.dtype = torch.float32, *, spread: bool = False) -> Tensor:
    """Return a random leaf on the CPU. With `spread`, its rows differ in size by many orders of magnitude."""
    scales = _ROW_SCALES[dtype == torch.float32] if spread else (1.0,)
    values = _draw(tuple(shape), seed, scales)
    if dtype.is_complex:
        values = torch.complex(values, _draw(tuple(shape), seed + 50, scales))
    return values.to(dtype, copy=True).requires_grad_()


def call_traced(trace: Trace, copy: nn.Module, method: str, *args: Any) -> Any:
    """Run a method of a clone's class under `trace`."""
    before = _state(copy)
    result = trace.run(getattr(type(copy), method), copy, *args)
    if _state(copy) != before:
        raise Declined(KEEPS_STATE)
    return result


def _state(module: nn.Module) -> list[object]:
    state: list[object]
    state = [(id(value), len(value)) if type(value) in (list, dict) else id(value) for value in vars(module).values()]
    return state + [_state(child) for child in children(module).values() if child is not None]


class Comparison(NamedTuple):
    """The inputs and outputs of one traced run of a module."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Any]  # tensors, if the module is what we take it for
    trace: Trace

    def equals(self, formula: Callable[..., Tensor | Sequence[Tensor]], dtype: torch.dtype = torch.float32) -> bool:
        """Whether `formula(*inputs)`, in float64, has these outputs and these gradients, as far as `dtype` tells."""
        exact = [tensor.detach().to(_wide(tensor)).requires_grad_() for tensor in self.inputs]
        expected = formula(*exact)
        expected = (expected,) if isinstance(expected, Tensor) else expected
        if len(expected) != len(self.outputs):
            return False
        for output, wanted in zip(self.outputs, expected, strict=True):
            if type(output) is not Tensor or output.shape != wanted.shape:
                return False
            if not _close(output, wanted, _TOLERANCE[dtype], -1):
                return False
        if dtype != torch.float32 or not self.trace.recording:
            return True
        pairs = zip(_gradients(self.outputs, self.inputs), _gradients(expected, exact), strict=True)
        return all(_close(found, wanted, _GRADIENT_TOLERANCE, None) for found, wanted in pairs)


def matching(
    run: Callable[[Case], Comparison],
    candidates: Iterable[T],
    exact: Callable[..., Tensor | Sequence[Tensor]],
    cases: Sequence[Case] = CASES,
) -> T | None:
    """Return the first candidate for which `exact(candidate, *inputs)` is what `run` gives, or None.

    Raises `Declined` unless that candidate then matches in all the `cases`.
    """
    first = run(Case())
    found = next((it for it in candidates if first.equals(partial(exact, it))), None)
    if found is not None and not all(run(case).equals(partial(exact, found), case.dtype) for case in cases):
        raise Declined("its formula changes with the mode, or with the rank or type of its input")
    return found


def steps_of(run: Callable[[Case], Comparison]) -> tuple[object, ...]:
    """Return the traced steps in training and in evaluation, as the key of a verdict."""
    return tuple(tuple(run(Case(training=mode)).trace.steps) for mode in (True, False))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.complex128 if tensor.is_complex() else torch.float64


def _close(found: Tensor, wanted: Tensor, tolerance: float, dim: int | None) -> bool:
    length = torch.linalg.vector_norm
    return bool((length(found.detach() - wanted.detach(), dim=dim) <= tolerance * length(wanted, dim=dim)).all())


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    total = sum((output * sample(output.shape, 100 + index)).sum() for index, output in enumerate(outputs))
    assert isinstance(total, Tensor)
    return torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)


def judge(guard: Guard, key: Callable[[], Hashable], decide: Callable[[], T]) -> T:
    """Return `decide()`, cached under `key()`. Both may probe the code that `guard` watches, and raise `Declined`.

    A key holds the steps of one traced run. So it changes with every setting, config entry or patched global that
    changes the formula, while the layers of one model share a verdict. Two kinds of probe never share one.
    """

    def verdict() -> tuple[T | Declined]:
        if (name := (_asker(decide), key())) not in _verdicts:
            _verdicts[name] = outcome_of(decide)
        return (_verdicts[name],)

    with probing(guard):
        (outcome,) = isolated(verdict)
    return result_of(outcome)


def _asker(decide: Callable[[], object]) -> tuple[object, object]:
    """Return what tells one kind of probe from another: its code, and its class if `decide` is a method."""
    function = decide.func if isinstance(decide, partial) else decide
    return getattr(function, "__code__", None), type(getattr(function, "__self__", None))


@lru_cache(maxsize=1024)
def takes_one_tensor(forward: Callable[..., Any]) -> bool:
    """Whether `forward(self, x)` is a complete call."""
    try:
        inspect.signature(forward).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
