"""Stand-ins for the functions through which transformers' mixers reach a convolution, the delta rule or a scan.

A function's parameters say which of them it may be. Each form of call is held against its own code before it is fused.
"""

import dis
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist import ops
from liger_dist._shadow import shadowed
from liger_dist._types import Kwargs
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._convolution import convolution
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._documents import CHUNK, Documents, whole_rows
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._recurrence import Recurrence, linear_attention
from liger_dist.patches.rebind import Rebinding
from liger_dist.probe.samples import isolated, sample
from liger_dist.report import Declined, declining_errors
from liger_dist.state.guard import outcome_of

Arguments = SimpleNamespace  # of one call, by name, with the defaults
BOUNDS = ("cu_seqlens", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")  # by which a caller may name the documents itself
_ROWS, _LENGTH, _HEADS, _KEY, _VALUE = 2, 70, 4, 6, 10  # of a sample


class _Thread(threading.local):
    documents: Documents | None = None  # without them each row is one
    seen: list[Tensor] | None = None  # in a probe that mixes no tokens: each input, as (rows, length, ...)
    working: list[tuple[float, float]] | None = None  # in an estimate on `meta`: each function's `working`
    refusal: str | None = None  # why a function last ran its own code


thread = _Thread()


@contextmanager
def within(documents: Documents | None, seen: list[Tensor] | None = None) -> Iterator[None]:
    with shadowed(thread, "documents", documents), shadowed(thread, "seen", seen):
        yield


class MixerFunction:
    """Called as `stock` is, with the same result. `reference` is its plain PyTorch code."""

    label: ClassVar[str]
    # Its tensors, the first among them, each with the shape of a sample. `_LENGTH` marks the tokens.
    tensors: ClassVar[dict[str, tuple[int, ...]]]
    options: ClassVar[dict[str, object]]  # with the value that one has where the function lacks it

    def __init__(self, stock: Callable[..., Any], reference: FunctionType) -> None:
        self._stock, self._reference = stock, reference
        parameters = [it for it in inspect.signature(reference).parameters.values() if it.kind != it.VAR_KEYWORD]
        self._names = [it.name for it in parameters]
        self._defaults = self.options | {it.name: it.default for it in parameters if it.default is not it.empty}
        self._unknown = [name for name in self._names if name not in self.tensors and name not in self.options]
        self._verdicts: dict[Hashable, Declined | None] = {}

    @classmethod
    def fits(cls, reference: FunctionType) -> bool:
        parameters = inspect.signature(reference).parameters
        rest = [name for name, it in parameters.items() if it.kind == it.VAR_KEYWORD]
        reads_rest = any(step.argval in rest for step in dis.get_instructions(reference) if "LOAD" in step.opname)
        return cls.tensors.keys() <= parameters.keys() and "conv_state" not in parameters and not reads_rest

    def run(self, given: Arguments, documents: Documents) -> Any:
        raise NotImplementedError

    def check(self, given: Arguments) -> None:
        """Raises `Declined` for what a sample of these options would not show."""

    def stand_in(self, given: Arguments) -> Any:
        """A result of the right form, in which each token depends on itself alone."""
        raise NotImplementedError

    def working(self, given: Arguments) -> tuple[float, float]:
        """Bytes a token at the height of its backward: on the PyTorch path, and on the kernels."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {name: it for name, it in kwargs.items() if name in self._names}
        values: Kwargs = self._defaults | dict(zip(self._names, args, strict=False)) | named
        try:
            self._check(values, kwargs)
        except Declined as reason:
            what = f"`{self._reference.__name__}` runs its own code: {reason}"
            if thread.seen is not None:
                raise Declined(what) from None
            if thread.documents is not None:
                raise RuntimeError(f'{what}, and cannot keep documents apart; set "attention": false') from None
            thread.refusal = what
            return self._stock(*args, **kwargs)
        if thread.seen is not None:
            return self._in_a_probe(values, thread.seen)
        if thread.working is not None:
            thread.working.append(self.working(Arguments(**values)))
        first, shape = next(iter(self.tensors.items()))
        rows, length = len(values[first]), values[first].shape[shape.index(_LENGTH)]
        with (current_policy() or CheckpointPolicy("keep", 0)).no_attention():
            return self.run(Arguments(**values), thread.documents or whole_rows(rows, length, values[first].device))

    def _check(self, values: Kwargs, kwargs: Kwargs) -> None:
        if thread.documents is None and thread.seen is None and any(kwargs.get(it) is not None for it in BOUNDS):
            raise Declined("it is given documents that the positions do not show")
        given = {name: it for name in self.tensors if (it := values[name]) is not None}
        for name, it in given.items():
            if type(it) not in ORDINARY or it.ndim != len(self.tensors[name]) or not it.numel():
                raise Declined(f"its `{name}` is of an unusual shape or class")
            if it.dtype not in (*KERNEL_DTYPES, torch.float64) or not (
                it.is_cuda or it.is_cpu or thread.working is not None
            ):
                raise Declined(f"its `{name}` is of an unusual type, or on an unusual device")
        if any(values[name] is not self._defaults.get(name, self) for name in self._unknown):
            raise Declined("it has an option that we lack")
        self.check(Arguments(**values))
        options = {name: values[name] for name in self.options if name in self._names}
        if (key := (*given, repr(options))) not in self._verdicts:
            self._verdicts[key] = outcome_of(isolated, self._compare, [*given], options)
        if reason := self._verdicts[key]:
            raise reason.within()

    def _in_a_probe(self, values: Kwargs, seen: list[Tensor]) -> Any:
        for name, shape in self.tensors.items():
            if values[name] is not None and _LENGTH in shape:
                seen.append(values[name].transpose(1, shape.index(_LENGTH)))
            elif values[name] is not None and (values[name].requires_grad or "initial" in name):
                raise Declined(f"its `{name}` depends on its tokens or its rows")
        return self.stand_in(Arguments(**values))

    def sample(self, name: str, seed: int) -> Tensor:
        return sample(self.tensors[name], seed).detach()

    def _compare(self, names: list[str], options: Kwargs) -> None:
        def results(function: Callable[[Kwargs], Any]) -> list[Tensor]:
            inputs = {name: self.sample(name, seed).requires_grad_() for seed, name in enumerate(names)}
            outs = function(inputs | options)
            outs = [it for it in (outs if isinstance(outs, tuple) else (outs,)) if it is not None]
            return [*outs, *torch.autograd.grad(outs, [*inputs.values()], [sample(it.shape, 9) for it in outs])]

        documents = whole_rows(_ROWS, _LENGTH, torch.device("cpu"))
        with declining_errors():
            right = results(lambda given: self._reference(**given))
            found = results(lambda given: self.run(Arguments(**self._defaults | given), documents))
        same = [it.shape for it in found] == [it.shape for it in right]
        if not same or not all((a - b).norm() <= 2e-4 * b.norm() for a, b in zip(found, right, strict=True)):
            raise Declined(f"it is not the usual {self.label}")


class Convolution(MixerFunction):
    label = "convolution"
    tensors: ClassVar = {"hidden_states": (_ROWS, _KEY, _LENGTH), "weight": (_KEY, 4), "bias": (_KEY,)}
    options: ClassVar = {"activation": None}

    def check(self, given: Arguments) -> None:
        if given.activation not in (None, "silu", "swish"):
            raise Declined("its activation is not SiLU")

    def run(self, given: Arguments, documents: Documents) -> Tensor:
        x = given.hidden_states.transpose(1, 2)
        out = convolution(x.flatten(0, 1), given.weight, given.bias, documents, given.activation is not None)
        return out.view(x.shape).transpose(1, 2)

    def stand_in(self, given: Arguments) -> Tensor:
        return given.hidden_states.sin().contiguous()

    def working(self, given: Arguments) -> tuple[float, float]:
        (width, taps), size = given.weight.shape, given.hidden_states.element_size()
        return width * (size + 4 * (taps + 5)), 3 * width * size


class DeltaRule(MixerFunction):
    label = "gated delta rule"
    tensors: ClassVar = {
        "value": (_ROWS, _LENGTH, _HEADS, _VALUE),
        **dict.fromkeys(("query", "key"), (_ROWS, _LENGTH, _HEADS, _KEY)),
        **dict.fromkeys(("g", "beta"), (_ROWS, _LENGTH, _HEADS)),
        "initial_state": (_ROWS, _HEADS, _KEY, _VALUE),
    }
    options: ClassVar = {"chunk_size": 64, "output_final_state": False, "use_qk_l2norm_in_kernel": False}

    @classmethod
    def fits(cls, reference: FunctionType) -> bool:
        """Not the form that goes token by token, which is for decoding."""
        return super().fits(reference) and "chunk_size" in inspect.signature(reference).parameters

    def check(self, given: Arguments) -> None:
        if given.query.shape != given.key.shape or given.value.shape[2] % given.key.shape[2]:
            raise Declined("its heads do not match")

    def sample(self, name: str, seed: int) -> Tensor:
        x = super().sample(name, seed)
        return {"g": x.abs() / -9, "beta": x.sigmoid(), "key": x / 4}.get(name, x)

    def run(self, given: Arguments, documents: Documents) -> tuple[Tensor, Tensor | None]:
        q, k, v = (x.to(given.query.dtype).flatten(0, 1) for x in (given.query, given.key, given.value))
        if given.use_qk_l2norm_in_kernel:
            q, k = _to_unit_length(q), _to_unit_length(k)
        form = Recurrence(documents, q.shape[2] ** -0.5, True, bool(given.output_final_state))
        decay, beta = given.g.flatten(0, 1), given.beta.flatten(0, 1)
        out, final = linear_attention(q, k, v, decay, beta, given.initial_state, form)
        return out.view(given.value.shape), final

    def stand_in(self, given: Arguments) -> tuple[Tensor, None]:
        return given.value.sin().contiguous(), None

    def working(self, given: Arguments) -> tuple[float, float]:
        return _working(given.key, given.value, delta=True)


def _working(k: Tensor, v: Tensor, delta: bool) -> tuple[float, float]:
    """The kernels hold two states for each chunk. Both paths hold matrices of a chunk by a chunk, and gradients."""
    (heads, value), key = v.shape[2:], k.shape[3]
    by_formula = (3 + 2.5 * delta) * CHUNK + (3 + 2 * delta) * value + 5 * key + key * value / CHUNK
    return 4 * heads * by_formula, v.element_size() * heads * (
        2 * key * value / CHUNK + (1 + delta) * CHUNK + 4 * value + 2 * key
    )


def _to_unit_length(x: Tensor) -> Tensor:
    norm = partial(ops.rms_norm, weight=_root(x.shape[-1], x.device), eps=1e-6 / x.shape[-1], cast="after")
    out = norm(x)
    if (policy := current_policy()) is not None:
        policy.rebuildable(out, norm, x)
    return out


@lru_cache(maxsize=16)
def _root(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((size,), size**-0.5, dtype=torch.float32, device=device)


class Scan(MixerFunction):
    """Its result has the type of its input, as that of Mamba's own kernel has."""

    label = "scan of Mamba-2"
    tensors: ClassVar = {
        "hidden_states": (_ROWS, _LENGTH, _HEADS, _VALUE),
        "dt": (_ROWS, _LENGTH, _HEADS),
        **dict.fromkeys("BC", (_ROWS, _LENGTH, _HEADS // 2, _KEY)),
        **dict.fromkeys(("A", "D", "dt_bias"), (_HEADS,)),
        "initial_states": (_ROWS, _HEADS, _VALUE, _KEY),
    }
    options: ClassVar = {
        "chunk_size": 64,
        "dt_softplus": False,
        "dt_limit": (0, torch.inf),
        "return_final_states": False,
    }

    def check(self, given: Arguments) -> None:
        if given.B.shape != given.C.shape or given.hidden_states.shape[2] % given.B.shape[2]:
            raise Declined("its heads do not match")

    def sample(self, name: str, seed: int) -> Tensor:
        return super().sample(name, seed).abs() / -9 if name == "A" else super().sample(name, seed)

    def run(self, given: Arguments, documents: Documents) -> Any:
        x, dt, initial = given.hidden_states, given.dt.flatten(0, 1), given.initial_states
        dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
        dt = dt if given.dt_bias is None else dt + given.dt_bias
        dt = (F.softplus(dt) if given.dt_softplus else dt).clamp(*given.dt_limit)
        q, k, v = (it.to(x.dtype).flatten(0, 1) for it in (given.C, given.B, x))
        form = Recurrence(documents, 1.0, False, bool(given.return_final_states))
        out, final = linear_attention(q, k, v, dt * given.A, dt, None if initial is None else initial.mT, form)
        out = (out if given.D is None else torch.addcmul(out, v, given.D[:, None]).to(x.dtype)).view(x.shape)
        return out if final is None else (out, final.mT)

    def stand_in(self, given: Arguments) -> Tensor:
        return given.hidden_states.sin().contiguous()

    def working(self, given: Arguments) -> tuple[float, float]:
        return _working(given.B, given.hidden_states, delta=False)


def _nothing(*args: object, **kwargs: object) -> None:
    """The mixer then takes its long way, through the convolution and the scan."""


def _only_returns_none(function: FunctionType) -> bool:
    steps = [step for step in dis.get_instructions(function) if step.opname != "RESUME"]
    return len(steps) <= 2 and all(step.argval is None for step in steps)


class MixerCode(Rebinding):
    """`forward` is a copy of a mixer's forward with our functions in it, or None if it calls none of them."""

    def __init__(self, stock: FunctionType) -> None:
        super().__init__(stock)
        defined = {name: found for name in self.used if (found := self.definition(name))}
        self.functions = {
            name: kind(self.scope[name], reference)
            for name, reference in defined.items()
            for kind in (Convolution, DeltaRule, Scan)
            if kind.fits(reference)
        }
        # With Mamba's kernels installed, one such function does the whole mixer, and passes over its modules.
        scans = any(isinstance(it, Scan) for it in self.functions.values())
        shortcuts = {name: _nothing for name, it in defined.items() if scans and _only_returns_none(it)}
        copy = outcome_of(self.copy, {**self.functions, **shortcuts}, True) if self.functions else None
        self.forward = None if isinstance(copy, Declined) else copy
