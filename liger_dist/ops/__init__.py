"""Fused ops. Each runs Triton kernels on a GPU, and elsewhere a PyTorch path that keeps the same tensors."""

__all__: list[str] = []
