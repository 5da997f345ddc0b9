"""Watch a piece of PyTorch code run, and stop it at anything that a few sample inputs cannot vouch for.

Two smooth formulas that agree on random inputs agree everywhere. That fails for a clamp, a branch on a value or on the
sequence length, a random draw or a backward of one's own, so these are refused outright, however large their threshold.
"""

import random
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from liger_dist._types import Args, Kwargs
from liger_dist.config import plain
from liger_dist.report import Declined

_ARITHMETIC = "add sub rsub mul div truediv rdiv true_divide neg pow square sqrt rsqrt reciprocal"
_FUNCTIONS = "mean sum var var_mean norm linalg_vector_norm layer_norm rms_norm group_norm silu gelu sigmoid tanh erf"
_CASTS = "to float double half bfloat16 type type_as contiguous clone view_as_complex view_as_real"
_LAYOUT = "getitem chunk split unbind cat concat concatenate stack repeat_interleave expand"
_VIEWS = "view view_as reshape flatten unflatten squeeze unsqueeze transpose permute"
_QUERIES = "device dtype ndim dim shape size is_floating_point is_complex"
_SMOOTH = frozenset(" ".join((_ARITHMETIC, _FUNCTIONS, _CASTS, _LAYOUT, _VIEWS, _QUERIES)).split())

TorchFunction = Callable[..., Any]  # as a function mode is given it


def name_of(func: Any) -> str:
    """Return the name of a torch function, or of the property that it reads."""
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__


class _Opaque(int):
    """A size that differs from call to call. It may be handed back to PyTorch, but not looked at."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Declined("it depends on the size of its input")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __hash__ = __float__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __mod__ = __rmod__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse


class Trace(TorchFunctionMode):
    """Records each call in `steps`, with its constants and the origin of its tensors. Equal steps are equal formulas.

    The code may look only at the sizes in `visible`, and the result holds for those sizes alone. `clamps` admits
    clamps, whose thresholds join the `constants` for the caller to check. `relu` admits a ReLU of one of the `inputs`
    itself, whose kink lies at 0, where the samples show it. `products` admits matrix products.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor],
        visible: Iterable[int] = (),
        clamps: bool = False,
        relu: bool = False,
        products: bool = False,
    ) -> None:
        super().__init__()
        self.steps: list[tuple[Any, ...]] = []
        self.constants: set[float] = set()
        self._visible, self._clamps = set(visible), clamps
        self._admitted = _SMOOTH | {"bmm", "matmul"} if products else _SMOOTH
        self._seen = {id(tensor): (index, tensor) for index, tensor in enumerate(inputs)}
        self._rectifiable = set(self._seen) if relu else set()
        self.recording = torch.is_grad_enabled()
        self._refusal = ""  # not the exception, whose traceback would hold this trace and the caller's model in a cycle

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`. Raises `Declined`, also in place of the function's own errors."""
        state = random.getstate()
        try:
            with self:
                result = function(*args, **kwargs)
        except Declined:
            raise
        except Exception as error:
            raise Declined(self._refusal or f"it fails on a sample input ({type(error).__name__})") from error
        finally:
            drew = random.getstate() != state
            if drew:
                random.setstate(state)
        if self._refusal:  # the function caught it
            raise Declined(self._refusal)
        if drew:
            raise Declined("it draws random numbers")
        self.steps.append(("return", self._describe(result)))
        if any(step[0] == "device" and "device(" not in repr(then[1:]) for step, then in pairwise(self.steps)):
            raise Declined("it depends on the device")  # it has read that, and not to move a tensor
        if any(isinstance(tensor.grad_fn, BackwardCFunction) for _, tensor in self._seen.values()):
            raise Declined("it has a backward of its own")
        return result

    def note(self, name: str, *args: object) -> None:
        """Record a call that the trace cannot see."""
        self.steps.append((name, self._describe(args)))

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name = name_of(func)
        name = name.strip("_") if name.endswith("__") else name.lstrip("_")  # an op in place keeps its underscore
        args, kwargs = _plain(args), {key: _plain(value) for key, value in (kwargs or {}).items()}
        try:
            self._admit(name, args, kwargs)
            self.steps.append((name, self._describe(args), *((key, self._describe(kwargs[key])) for key in kwargs)))
        except Declined as refusal:
            self._refusal = str(refusal)
            raise
        result = func(*args, **kwargs)
        if name in ("shape", "size"):
            return tuple(map(self._hide, result)) if isinstance(result, tuple) else self._hide(result)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor):
                if not (tensor.is_floating_point() or tensor.is_complex()):
                    raise Declined("it rounds to integers")
                self._seen.setdefault(id(tensor), (len(self._seen), tensor))
        return result

    def _admit(self, name: str, args: Args, kwargs: Kwargs) -> None:
        if torch.is_grad_enabled() != self.recording or name == "set_grad_enabled":
            raise Declined("it has a backward of its own")
        if name == "dropout":
            if kwargs.get("p", args[1] if len(args) > 1 else 1):
                raise Declined("it applies dropout")
        elif name == "getitem" and not _cuts_features_only(*args):
            raise Declined("it depends on the size of its input")
        elif name == "clamp" and self._clamps:
            self.constants.update(abs(float(it)) for it in (*args[1:], *kwargs.values()) if type(it) in (int, float))
        elif name == "relu" and args and id(args[0]) in self._rectifiable and not kwargs.get("inplace"):
            return
        elif name not in self._admitted or kwargs.get("rounding_mode"):
            raise Declined(f"it uses `{name}`, which no fused formula has")

    def _hide(self, size: int) -> int:
        return size if size in self._visible else _Opaque(size)

    def _describe(self, value: object) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(self._describe, value))
        if isinstance(value, Tensor):
            if id(value) in self._seen:
                return self._seen[id(value)][0]
            custom = isinstance(value.grad_fn, BackwardCFunction)
            raise Declined("it has a backward of its own" if custom else "it reads a tensor from elsewhere")
        if isinstance(value := plain(value), float):
            self.constants.add(value)
        return repr(value)


def _cuts_features_only(tensor: Tensor, index: object) -> bool:
    """Whether the index slices no dimension but the last. `x[:, :4096]` leaves a small sample whole."""
    *leading, last = index if isinstance(index, tuple) else (index,)
    if any(isinstance(item, slice) and item != slice(None) for item in leading):
        return False
    if not isinstance(last, slice) or last == slice(None):
        return True
    on_features = any(item is ... for item in leading) or sum(item is not None for item in leading) == tensor.dim() - 1
    return on_features and all(abs(bound or 0) <= tensor.shape[-1] for bound in (last.start, last.stop))


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return int.__int__(value) if isinstance(value, _Opaque) else value
