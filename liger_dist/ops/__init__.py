"""Fused ops. Each runs Triton kernels on a GPU, and elsewhere a PyTorch path that keeps the same tensors."""

from liger_dist.ops._attention import attention
from liger_dist.ops._cross_entropy import cross_entropy, linear_cross_entropy
from liger_dist.ops._distillation import linear_distillation
from liger_dist.ops._divergence import jsd, kl_div
from liger_dist.ops._dyt import dyt
from liger_dist.ops._experts import experts
from liger_dist.ops._glu import geglu, swiglu
from liger_dist.ops._group_norm import group_norm
from liger_dist.ops._logprobs import linear_logprobs
from liger_dist.ops._norm import add_rms_norm, layer_norm, rms_norm
from liger_dist.ops._rope import rope

__all__ = [
    "add_rms_norm",
    "attention",
    "cross_entropy",
    "dyt",
    "experts",
    "geglu",
    "group_norm",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_logprobs",
    "rms_norm",
    "rope",
    "swiglu",
]
