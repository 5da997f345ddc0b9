"""`liger_kernel.transformers.functional`. The losses are their modules, with the settings as arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from liger_dist import ops
from liger_dist._internals.tracing import outside_compiler
from liger_dist._types import Kwargs
from liger_dist.compat._arguments import Refusal, call, summing
from liger_dist.compat._layers import (
    cast_of,
    liger_fused_add_rms_norm,
    liger_layer_norm,
    liger_rms_norm,
    liger_rotary_pos_emb,
)
from liger_dist.compat._losses import CrossEntropyOutput
from liger_dist.compat.transformers import _losses
from liger_dist.compat.transformers._policy_losses import LigerFusedLinearScoreCenteringLoss
from liger_dist.compat.transformers._rotary import liger_multimodal_rotary_pos_emb
from liger_dist.config import Config
from liger_dist.ops._cross_entropy_rows import ENTROPY, LOSS, RowOptions
from liger_dist.ops._divergence import floored_kl_div
from liger_dist.ops._head import Head
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._rare import hyper_connections
from liger_dist.ops._rare.attention import attention_residual, neighbourhood_attention
from liger_dist.ops._rare.mlp import scaled_glu
from liger_dist.ops._rare.norms import modulated_rms_norm, poly_norm
from liger_dist.ops._rare.score_centering import ISCorrection
from liger_dist.ops._rare.simplex import multi_token_attention, softmax, sparsemax
from liger_dist.ops._tokens import Labels
from liger_dist.ops._ungated import relu_squared
from liger_dist.ops._vocabulary_parallel import shard_in, split_head_values

__all__ = [
    "CrossEntropyOutput",
    "liger_attn_res",
    "liger_cross_entropy",
    "liger_dyt",
    "liger_fused_add_rms_norm",
    "liger_fused_linear_cross_entropy",
    "liger_fused_linear_jsd",
    "liger_fused_linear_kl_div",
    "liger_fused_linear_scaled_cross_entropy_tp",
    "liger_fused_linear_score_centering",
    "liger_fused_neighborhood_attention",
    "liger_geglu",
    "liger_group_norm",
    "liger_jsd",
    "liger_kl_div",
    "liger_layer_norm",
    "liger_mhc_apply",
    "liger_mhc_coeffs",
    "liger_mhc_forward",
    "liger_mhc_post_res",
    "liger_mhc_pre",
    "liger_modulated_rms_norm",
    "liger_multi_token_attention",
    "liger_poly_norm",
    "liger_qwen2vl_mrope",
    "liger_relu_squared",
    "liger_rms_norm",
    "liger_rope",
    "liger_softmax",
    "liger_sparsemax",
    "liger_swiglu",
    "liger_tvd",
]

liger_multi_token_attention = multi_token_attention
liger_qwen2vl_mrope = liger_multimodal_rotary_pos_emb
liger_relu_squared = relu_squared
liger_rope = liger_rotary_pos_emb
liger_softmax = softmax
MHC_SETTINGS = "allow_fp32", "tmax", "rms_eps", "pre_eps", "sinkhorn_eps", "post_mult"  # in Liger's order


def _legacy(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's deprecated pair, which Liger takes and does not read."""
    return "none" if reduce is False else "sum" if size_average is False else reduction


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    reduction = _legacy(size_average, reduce, reduction)
    del size_average, reduce
    return call(_losses.LigerCrossEntropyLoss, locals(), input="_input")


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    if isinstance(chunk_mem_const, bool) or not isinstance(chunk_mem_const, int) or chunk_mem_const < 1:
        raise ValueError(f"chunk_mem_const must be a positive integer, not {chunk_mem_const!r}")
    module = _losses.LigerFusedLinearCrossEntropyLoss(
        *(ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap, return_z_loss, accum_dtype),
        *(use_token_scaling, return_token_accuracy, return_predicted_tokens),
    )
    module.chunk_mem_const = chunk_mem_const
    return module.forward(weight, input, target, bias)


@outside_compiler
def liger_fused_linear_scaled_cross_entropy_tp(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    tp_group: ProcessGroup | None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    tiles_per_reduce: int = 1,
    return_entropy: bool = False,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Each token's negative log-probability, and its entropy. `weight` is this rank's rows of the whole."""
    shard = shard_in(tp_group, len(weight), target, input.device)
    head = replace(Head.checked(input, weight, None, target.shape), shard=shard)
    tokens = Labels(target, ignore_index).tokens(head.classes, input.device)
    options = RowOptions(scale=tempered(1.0, None, temperature)[0], entropy=return_entropy)
    values = tokens.spread(split_head_values(head, tokens, options, Config().loss_scratch_mib, summing(accum_dtype)))
    return (values[LOSS], values[ENTROPY]) if return_entropy else values[LOSS]


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    return call(_losses.LigerFusedLinearJSD, locals())


def liger_fused_linear_score_centering(
    _input: Tensor,
    weight: Tensor,
    selected_token_ids: Tensor,
    attention_mask: Tensor,
    advantages: Tensor,
    sampler_token_logps: Tensor,
    sampler_topk_ids: Tensor,
    sampler_topk_logps: Tensor,
    bias: Tensor | None = None,
    score_center: bool = True,
    correction: ISCorrection | None = None,
    temperature: float = 1.0,
    eps: float = 1e-6,
    num_items_in_batch: Tensor | float | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    return call(LigerFusedLinearScoreCenteringLoss, locals(), weight="lin_weight")


def liger_fused_linear_kl_div(
    student_input: Tensor,
    student_weight: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    reduction: str = "batchmean",
    ignore_index: int = -100,
    temperature: float = 1.0,
    eps: float = 1e-10,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    return call(_losses.LigerFusedLinearKLDivLoss, locals())


def liger_jsd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    return _losses.LigerJSD(beta, ignore_index).forward(input, target, shift_labels)


def liger_kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool = True,
    reduce: bool = True,
    reduction: str = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Tensor:
    reduction = _legacy(size_average, reduce, reduction)
    return floored_kl_div(input, target.detach(), reduction, log_target, float(eps), torch.float32)


def liger_tvd(
    input: Tensor, target: Tensor, shift_labels: Tensor | None = None, reduction: str = "mean", ignore_index: int = -100
) -> Tensor:
    return _losses.LigerTVDLoss(reduction, ignore_index).forward(input, target, shift_labels)


def liger_swiglu(a: Tensor, b: Tensor) -> Tensor:
    return scaled_glu(a, b)


def liger_geglu(a: Tensor, b: Tensor) -> Tensor:
    return scaled_glu(a, b, activation="gelu_tanh")


def liger_sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    return sparsemax(input, dim)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    if X.shape[1:2] != (num_channels,):
        raise Refusal(f"X must be (batch, {num_channels}, ...), with num_channels second, not {tuple(X.shape)}")
    return ops.group_norm(X, num_groups, affine_scaling_weight, affine_shifting_bias, eps)


def liger_modulated_rms_norm(
    X: Tensor,
    W: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
) -> Tensor:
    return modulated_rms_norm(X, W, scale, shift, eps, offset, cast_of(casting_mode) == "before")


def liger_poly_norm(X: Tensor, W: Tensor, B: Tensor, eps: float = 1e-6, in_place: bool = True) -> Tensor:
    return poly_norm(X, W, B, eps)


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return ops.dyt(x, alpha, gamma, beta)


def liger_fused_neighborhood_attention(
    query: Tensor, key: Tensor, value: Tensor, kernel_size: int = 7, dilation: int = 1, scale: float | None = None
) -> Tensor:
    return neighbourhood_attention(query, key, value, kernel_size, dilation, scale)


def liger_attn_res(V: Tensor | Sequence[Tensor], w_query: Tensor, w_norm: Tensor, eps: float = 1e-6) -> Tensor:
    return attention_residual(V, w_query, w_norm, eps)


def liger_mhc_coeffs(
    x: Tensor,
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[Tensor, Tensor, Tensor]:
    if x.itemsize > 2 and not allow_fp32:
        raise Refusal(f"the streams are {x.dtype}; cast them to 16 bits, or pass allow_fp32=True")
    pre, post, mix = hyper_connections.coefficient_logits(x, phi, b, (alpha_pre, alpha_post, alpha_res), rms_eps)
    mix = hyper_connections.sinkhorn(mix.unflatten(-1, (x.shape[-2], -1)), tmax, sinkhorn_eps)
    return pre.sigmoid() + pre_eps, post.sigmoid() * post_mult, mix


def liger_mhc_pre(x: Tensor, h_pre: Tensor) -> Tensor:
    return hyper_connections.read_streams(x, h_pre)


def liger_mhc_post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    return hyper_connections.write_streams(x, f_out, h_post, h_res)


def liger_mhc_apply(
    x: Tensor, f_out: Tensor, h_pre: Tensor, h_post: Tensor, h_res: Tensor, *, return_x_in: bool = False
) -> Tensor | tuple[Tensor, ...]:
    out = liger_mhc_post_res(x, f_out, h_post, h_res)
    return (out, liger_mhc_pre(x, h_pre)) if return_x_in else out


def liger_mhc_forward(
    x: Tensor,
    layer: Callable[[Tensor], Tensor],
    phi: Tensor,
    b: Tensor,
    alpha_pre: Tensor,
    alpha_post: Tensor,
    alpha_res: Tensor,
    *,
    allow_fp32: bool = False,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    return_coeffs: bool = False,
) -> Tensor | tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """`layer` gets its input in the dtype of its first floating-point parameter."""
    options: Kwargs = {"rms_eps": rms_eps, "pre_eps": pre_eps, "sinkhorn_eps": sinkhorn_eps, "post_mult": post_mult}
    found = liger_mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, allow_fp32=allow_fp32, tmax=tmax, **options)
    parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
    dtype = next((it.dtype for it in parameters if it.is_floating_point()), None)
    out = liger_mhc_post_res(x, layer(liger_mhc_pre(x, found[0]).to(dtype=dtype)), *found[1:])
    return (out, found) if return_coeffs else out
