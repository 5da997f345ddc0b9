"""Linear attention within documents: the gated delta rule, and without its correction Mamba-2's scan."""

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype, without_autocast
from liger_dist.ops._documents import CHUNK, Documents
from liger_dist.ops._layer import Node, differentiate, fusable


class Recurrence(NamedTuple):
    documents: Documents
    scale: float
    delta: bool  # whether a token first takes out what the state already has under its key
    gives_final: bool = False


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, initial: Tensor | None, form: Recurrence
) -> tuple[Tensor, Tensor | None]:
    """For each head, from a state S of zeros or `initial` at the start of each document:

        S = exp(decay[t]) * S
        S = S + beta[t] * outer(k[t], v[t] - k[t] @ S)      # with no delta rule, outer(k[t], v[t])
        out[t] = scale * q[t] @ S

    q, k: (tokens, fewer or as many heads, key), each shared by consecutive heads. v: (tokens, heads, value), of their
    type. decay, which is not positive, and beta: (tokens, heads). `initial`, and the final states that come second if
    they are asked for: (documents, heads, key, value). S is summed in fp32. It keeps only its inputs.
    """
    return _Recurrence.apply(q, k, v, decay, beta, initial, form)


class _Recurrence(Node):
    @staticmethod
    def forward(ctx: Context, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *inputs, form = arguments
        ctx.save_for_backward(*inputs)
        ctx.form, ctx.on_kernels = form, _takes_kernels(inputs, form.delta)
        ctx.set_materialize_grads(False)
        if ctx.on_kernels:
            return _kernel_forward(inputs, form)
        out, final = _formula(form, *inputs)
        return out.detach(), final if form.gives_final else None

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, of_final: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, form = ctx.saved_tensors, ctx.form
        grad = torch.zeros_like(inputs[2]) if grad is None else grad
        if ctx.on_kernels and not torch.is_grad_enabled():
            return *_kernel_backward(inputs, form, grad, of_final), None
        return *_formula_backward(inputs, form, ctx.needs_input_grad[:6], grad, of_final), None


def _kernel_forward(inputs: Sequence[Tensor], form: Recurrence) -> tuple[Tensor, Tensor | None]:
    module, chunks = kernels("recurrence"), [it.to(inputs[0].device) for it in form.documents.chunks]
    return module.forward(module.Inputs(*inputs), chunks, form.scale, form.delta, form.gives_final)


def _kernel_backward(
    inputs: Sequence[Tensor], form: Recurrence, grad: Tensor, of_final: Tensor | None
) -> Sequence[Tensor | None]:
    module, chunks = kernels("recurrence"), [it.to(grad.device) for it in form.documents.chunks]
    return module.backward(grad, of_final, module.Inputs(*inputs), chunks, form.scale, form.delta)


def _formula(
    form: Recurrence, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The chunked form that the kernels' file describes."""
    dtype, heads, outs, finals = math_dtype(v), v.shape[1], [], []
    lengths = np.diff(form.documents.chunk_bounds).tolist()
    wide = *(x.repeat_interleave(heads // k.shape[1], 1) for x in (q, k)), v, decay[..., None], beta[..., None]
    chunks = zip(*(x.to(dtype).transpose(0, 1).split(lengths, 1) for x in wide), strict=True)
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=v.device).triu(1)
    with without_autocast(v):
        for document, (start, end) in enumerate(pairwise(form.documents.bounds)):
            state = v.new_zeros(heads, k.shape[2], v.shape[2]) if initial is None else initial[document]
            state = state.to(dtype)
            for _ in range(start, end, CHUNK):
                queries, keys, values, decays, rates = next(chunks)
                total, count = decays.cumsum(1), keys.shape[1]
                between = (total - total.mT).masked_fill(later[:count, :count], -math.inf).exp()
                updates = rates * (values - total.exp() * (keys @ state) if form.delta else values)
                if form.delta:
                    below = rates * (keys @ keys.mT) * between
                    updates = torch.linalg.solve_triangular(below, updates, upper=False, unitriangular=True)
                outs.append(total.exp() * (queries @ state) + (queries @ keys.mT * between) @ updates)
                state = total[:, -1:].exp() * state + keys.mT @ ((total[:, -1:] - total).exp() * updates)
            finals.append(state)
    return (torch.cat(outs, 1) * form.scale).transpose(0, 1).to(v.dtype).contiguous(), torch.stack(finals)


def _formula_backward(
    inputs: Sequence[Tensor | None], form: Recurrence, needs: Sequence[bool], grad: Tensor, of_final: Tensor | None
) -> Sequence[Tensor | None]:
    def total(*tensors: Tensor) -> Tensor:
        out, final = _formula(form, *tensors)
        summed = (out * grad).sum(dtype=final.dtype)
        return summed if of_final is None else summed + (final * of_final).sum()

    return differentiate(total, inputs, needs, grad.new_ones((), dtype=math_dtype(grad)))


def _takes_kernels(inputs: Sequence[Tensor], delta: bool) -> bool:
    k, v = inputs[1:3]
    if not fusable(*inputs) or not kernels("recurrence").takes(k):
        return False
    types = tuple(it.dtype for it in inputs[2:5])
    return not v.is_cuda or _compiles_right(v.device, types, k.shape[1:], v.shape[1:], delta)


@cache
def _compiles_right(
    device: torch.device, types: tuple[torch.dtype, ...], keys: torch.Size, values: torch.Size, delta: bool
) -> bool:
    """Triton 3.4 to 3.7.0 are known to compile such a backward wrongly for Hopper. So each form is tried once."""
    with ThreadPoolExecutor(1) as thread:  # which is outside the caller's modes and hooks
        error = thread.submit(kernel_error, device, types, keys, values, delta).result()
    if not (is_right := error < 0.05):
        warnings.warn(
            f"liger-dist: this Triton compiles linear attention wrongly for this card (error {error:.2g}), "
            "so it runs in plain PyTorch, which is slow; install another release of Triton",
            stacklevel=2,
        )
    return is_right


def kernel_error(
    device: torch.device, types: tuple[torch.dtype, ...], keys: Sequence[int], values: Sequence[int], delta: bool
) -> float:
    """The largest relative error in the result and the gradients on a sample. `types` are of v, decay and beta."""
    form, draws = Recurrence(Documents.of([0, 150, 153], device), 0.5, delta), np.random.default_rng(0)

    def sample(*shape: int) -> Tensor:
        return torch.from_numpy(draws.standard_normal((153, *shape), np.float32)).to(device)

    q, k = (F.normalize(sample(*keys), dim=-1).to(types[0]) for _ in range(2))
    v, grad = (sample(*values).to(types[0]) for _ in range(2))
    decay, beta = (sample(values[0]).abs() / -40).to(types[1]), sample(values[0]).sigmoid().to(types[2])
    inputs: list[Any] = [q, k, v, decay, beta, None]
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        found = _kernel_forward(inputs, form)[0], *_kernel_backward(inputs, form, grad, None)
        right = _formula(form, *inputs)[0], *_formula_backward(inputs, form, [True] * 5 + [False], grad, None)
    pairs = ((a.float(), b.float()) for a, b in zip(found, right, strict=True) if a is not None and b is not None)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
