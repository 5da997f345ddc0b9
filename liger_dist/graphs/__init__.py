"""Replay layers as CUDA graphs, where the host cannot launch their kernels as fast as the card runs them."""
