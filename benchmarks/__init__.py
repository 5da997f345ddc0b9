"""Benchmarks beside eager PyTorch, torch.compile and Liger Kernel. `python -m benchmarks` runs them all."""
