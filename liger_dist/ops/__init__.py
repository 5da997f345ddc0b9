"""Fused ops. Each runs Triton kernels on a GPU, and elsewhere a PyTorch path that keeps the same tensors."""

from liger_dist.ops._dyt import dyt
from liger_dist.ops._glu import geglu, swiglu
from liger_dist.ops._group_norm import group_norm
from liger_dist.ops._norm import add_rms_norm, layer_norm, rms_norm
from liger_dist.ops._rope import rope

__all__ = ["add_rms_norm", "dyt", "geglu", "group_norm", "layer_norm", "rms_norm", "rope", "swiglu"]
