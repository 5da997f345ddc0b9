"""Rotary position embedding."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.config import plain
from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
from liger_dist.ops._layer import Node, check_device, check_input, fusable, needs_formula

# Whether pairs are interleaved, the dimension of the heads, and the multimodal sections.
RopeSettings = tuple[bool, int, tuple[int, ...] | None]


@overload
def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    *,
    interleaved: bool = ...,
    unsqueeze_dim: int = ...,
    sections: Sequence[int] | None = ...,
) -> tuple[Tensor, Tensor]: ...


@overload
def rope(
    q: Tensor,
    k: None,
    cos: Tensor,
    sin: Tensor | None,
    *,
    interleaved: bool = ...,
    unsqueeze_dim: int = ...,
    sections: Sequence[int] | None = ...,
) -> tuple[Tensor, None]: ...


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    *,
    interleaved: bool = False,
    unsqueeze_dim: int = 1,
    sections: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`x * cos + rotate(x) * sin` on the first `rot` features of q and of k, in fp32, rounded once to their dtypes.

    q, k: (batch, heads, seq, dim), or (batch, seq, heads, dim) with `unsqueeze_dim=2`; any strides; k may be None.
    cos, sin: (batch or 1, seq, rot) or (seq, rot), a value for each feature. Only they are kept for backward.
    `rotate` maps (a, b) into (-b, a), for the pairs (i, i + rot / 2), or (2i, 2i + 1) if `interleaved`.
    With `sections`, Qwen2-VL's `mrope_section`, the tables are (3, batch or 1, seq, rot), and in each half of the
    features the three sections read a table each. With `sin=None`, cos is a complex table of width rot / 2, as in
    Llama 4, and pairs are interleaved.
    """
    settings = (
        bool(interleaved) or sin is None,
        plain(unsqueeze_dim),
        None if sections is None else tuple(map(int, sections)),
    )
    _check(q, k, cos, sin, settings)
    learned = torch.is_grad_enabled() and (cos.requires_grad or (sin is not None and sin.requires_grad))
    if learned or needs_formula():
        return rope_formula(q, k, cos, sin, settings, False)
    return _Rope.apply(q, k, cos, sin, settings)


def _check(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, settings: RopeSettings) -> None:
    _, heads_dim, sections = settings
    if heads_dim not in (1, 2):
        raise ValueError(f"unsqueeze_dim is the dimension of the heads, 1 or 2, not {heads_dim!r}")
    check_input("q", q)
    shape, table = q.shape, cos.shape
    if len(shape) != 4:
        raise ValueError(f"q must be (batch, heads, seq, dim) or (batch, seq, heads, dim), not {tuple(shape)}")
    batch, seq, dim = shape[0], shape[3 - heads_dim], shape[3]
    if k is not None:
        check_input("k", k)
        check_device("k", k, q)
        other = k.shape
        if len(other) != 4 or other[0] != batch or other[3 - heads_dim] != seq or other[3] != dim:
            raise ValueError(f"k {tuple(other)} and q {tuple(shape)} may differ only in dimension {heads_dim}, heads")
    check_device("cos", cos, q)
    if cos.is_complex() != (sin is None):
        raise TypeError("pass real cos and sin, or a complex table and sin=None")
    if sin is not None:
        check_device("sin", sin, q)
        if sin.shape != table:
            raise ValueError(f"sin must have the shape of cos, {tuple(table)}, not {tuple(sin.shape)}")
    ranked = len(table) in (2, 3) if sections is None else len(table) == 4 and table[0] == 3
    if not ranked or table[-2] != seq or (len(table) > 2 and table[-3] != 1 and table[-3] != batch):
        raise ValueError(
            f"cos must be ({'' if sections is None else '3, '}{batch} or 1, {seq}, rot) for q of shape {tuple(shape)} "
            f"with its heads in dimension {heads_dim} (unsqueeze_dim), not {tuple(table)}"
        )
    rot = table[-1] * (2 if sin is None else 1)
    if rot % 2 or not 0 < rot <= dim:
        raise ValueError(f"the table rotates {rot} features; that must be an even number from 2 to the head's {dim}")
    if sections is not None and (sin is None or len(sections) != 3 or min(sections) < 0 or 2 * sum(sections) != rot):
        raise ValueError(f"sections must be three sizes that add up to {rot // 2}, with real tables, not {sections}")


def rope_formula(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, settings: RopeSettings, transpose: bool
) -> tuple[Tensor, Tensor | None]:
    """The op is linear in q and k, and `transpose` gives its transpose: the backward."""
    interleaved, heads_dim, sections = settings
    if sin is None:
        cos, sin = cos.real.repeat_interleave(2, -1), cos.imag.repeat_interleave(2, -1)
    if sections is not None:
        cos, sin = (
            torch.cat([part[i % 3] for i, part in enumerate(table.split(list(sections * 2), -1))], -1)
            for table in (cos, sin)
        )
    cosines, sines = cos.unsqueeze(heads_dim - 4), sin.unsqueeze(heads_dim - 4)
    rot = cos.shape[-1]

    def rotate(x: Tensor) -> Tensor:
        if interleaved:
            return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        return torch.cat((-x[..., rot // 2 :], x[..., : rot // 2]), -1)

    def one(x: Tensor) -> Tensor:
        part = (x if rot == x.shape[-1] else x[..., :rot]).to(math_dtype(x))
        rotated = (part * cosines + (-rotate(part * sines) if transpose else rotate(part) * sines)).to(x.dtype)
        return rotated if rot == x.shape[-1] else torch.cat((rotated, x[..., rot:]), -1)

    return one(q), None if k is None else one(k)


def _buffer(x: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is not None:
        # Strides that were a buffer's are dense, so `empty_like`, which is quicker, keeps them.
        return torch.empty_like(x) if x.stride() == strides else x.new_empty_strided(x.shape, strides)
    out = torch.empty_like(x)
    return out if out.stride(3) == 1 else x.new_empty(x.shape)


def rotate_into(
    heads: Sequence[Any],
    outs: Sequence[Any],
    cos: Tensor,
    sin: Tensor | None,
    settings: RopeSettings,
    transpose: bool,
    cast: Sequence[Tensor] = (),
    are_plain: bool = False,
) -> Sequence[Any]:
    """Outside autograd, for q and k or None. `transpose` rotates gradients back. Returns `outs`.

    `cast` is empty, or `outs` as contiguous matrices and a third one, of which `by_rows` will follow. A caller that
    has ruled out subclasses, tracers and complex tables says that the tensors `are_plain`.
    """
    if on_triton(heads[0]) and on_triton(cos) if are_plain else fusable(*heads, sin, cos.real if sin is None else cos):
        kernels("rope").rotate(*heads, *outs, cos, sin, settings, transpose, cast)
        return outs
    rotated = rope_formula(heads[0], heads[1], cos, sin, settings, transpose)
    return [None if x is None else out.copy_(x) for x, out in zip(rotated, outs, strict=True)]


def _rotate(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, settings: RopeSettings, transpose: bool, strides: Any
) -> Sequence[Any]:
    """`strides` are those of the two results."""
    outs = _buffer(q, strides and strides[0]), None if k is None else _buffer(k, strides and strides[1])
    return rotate_into((q, k), outs, cos, sin, settings, transpose)


class _Rope(Node):
    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor | None, settings: RopeSettings
    ) -> tuple[Tensor, Tensor | None]:
        q_out, k_out = _rotate(q, k, cos, sin, settings, False, None)
        # Gradients get the layout of the inputs, whatever attention hands back: the projections then need no copy.
        ctx.state = settings, (q_out.stride(), None if k_out is None else k_out.stride())
        ctx.save_for_backward(cos, sin)
        ctx.set_materialize_grads(False)
        if k is not None and k.requires_grad != q.requires_grad:
            ctx.mark_non_differentiable(k_out if q.requires_grad else q_out)
        return q_out, k_out

    @staticmethod
    def backward(ctx: Context, grad_q: Tensor | None, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        (settings, strides), (cos, sin) = ctx.state, ctx.saved_tensors

        def back(first: Tensor, second: Tensor | None, strides: Any) -> Sequence[Any]:
            if torch.is_grad_enabled():
                return rope_formula(first, second, cos, sin, settings, True)
            return _rotate(first, second, cos, sin, settings, True, strides)

        if grad_q is not None:
            grad_q, grad_k = back(grad_q, grad_k, strides)
        elif grad_k is not None:
            grad_k, _ = back(grad_k, None, strides[1:])
        return grad_q, grad_k, None, None, None
