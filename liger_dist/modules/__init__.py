"""The fused forward of one module: a norm, an MLP, attention's RoPE, experts, or a whole layer."""
