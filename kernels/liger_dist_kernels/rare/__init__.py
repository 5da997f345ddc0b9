"""Kernels that only `liger_dist.compat` uses. Their tensors are contiguous.

Unless it says otherwise, a module's `forward` takes the inputs and then the options, and returns the result and what
else backward needs. Its `backward` takes the gradient, which inputs need one, the inputs, that rest, and the options.
"""
