"""Manifold-constrained hyper-connections: several residual streams, mixed by a doubly stochastic matrix a token.

x: (..., streams, width). The coefficients are fp32, and the streams keep their type.
"""

import torch
from torch import Tensor

from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._layer import check_input
from liger_dist.ops._rare.fused import fused
from liger_dist.ops._rare.norms import normed

_MOST_STREAMS = 16  # that the kernels take


def coefficient_logits(x: Tensor, phi: Tensor, bias: Tensor, alphas: tuple[Tensor, ...], eps: float) -> list[Tensor]:
    """`alpha * rms_norm(all streams) @ phi + bias`: for the layer's input, its output, and the mixing matrix."""
    check_input("x", x, 2)
    streams, width = x.shape[-2:]
    sizes = [streams, streams, streams**2]
    _check("phi", phi, (streams * width, sum(sizes)))
    _check("b", bias, (sum(sizes),))
    rows = x.reshape(-1, streams * width)
    projected = fused("normed_projection", _projection, (rows, phi), (float(eps),), streams <= _MOST_STREAMS)
    factors = torch.cat([alpha.reshape(1).expand(size) for alpha, size in zip(alphas, sizes, strict=True)])
    return list(torch.addcmul(bias, projected, factors).view(*x.shape[:-2], sum(sizes)).split(sizes, -1))


def _projection(rows: Tensor, phi: Tensor, eps: float) -> Tensor:
    return normed(rows.to(math_dtype(rows)), eps) @ phi.to(math_dtype(rows))


def sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Of (..., n, n) logits: the rows' softmax plus eps, then divisions by the columns' and the rows' sums in turn."""
    if iterations < 1:
        raise ValueError(f"Sinkhorn's iteration needs a tmax of at least 1, not {iterations}")
    matrices, options = logits.reshape(-1, *logits.shape[-2:]), (int(iterations), float(eps))
    return fused("sinkhorn", _sinkhorn, (matrices,), options, logits.shape[-1] <= _MOST_STREAMS).view(logits.shape)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    matrix = logits.softmax(-1) + eps
    for dim in [-2, -1] * (iterations - 1) + [-2]:
        matrix = matrix / (matrix.sum(dim, keepdim=True) + eps)
    return matrix


def read_streams(x: Tensor, weights: Tensor) -> Tensor:
    """The sum of the streams by `weights`, (..., streams)."""
    check_input("x", x, 2)
    _check("h_pre", weights, x.shape[:-1])
    return _mixed(x, weights.reshape(-1, 1, x.shape[-2]), None, None).view(*x.shape[:-2], x.shape[-1])


def write_streams(x: Tensor, update: Tensor, gains: Tensor, mix: Tensor) -> Tensor:
    """`mix @ x + gains[..., None] * update[..., None, :]`."""
    check_input("x", x, 2)
    *lead, streams, width = x.shape
    _check("f_out", update, (*lead, width))
    _check("h_post", gains, (*lead, streams))
    _check("h_res", mix, (*lead, streams, streams))
    flat = mix.reshape(-1, streams, streams), update.reshape(-1, width), gains.reshape(-1, streams)
    return _mixed(x, *flat).view(x.shape)


def _mixed(x: Tensor, *others: Tensor | None) -> Tensor:
    return fused("stream_mix", _mix, (x.reshape(-1, *x.shape[-2:]), *others), (), x.shape[-2] <= _MOST_STREAMS)


def _mix(x: Tensor, mix: Tensor, update: Tensor | None, gains: Tensor | None) -> Tensor:
    dtype = math_dtype(x)
    out = mix.to(dtype) @ x.to(dtype)
    out = out if update is None or gains is None else out + gains.to(dtype)[..., None] * update[:, None]
    return out.to(x.dtype)


def _check(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)} for these streams, not {tuple(tensor.shape)}")
