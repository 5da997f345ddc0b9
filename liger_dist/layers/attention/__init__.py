"""Attention: the fused block, its own code within documents, and RoPE."""
