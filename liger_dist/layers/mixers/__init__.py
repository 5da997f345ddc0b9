"""Mixers: the convolutions, linear attention and state-space layers that carry state from token to token."""
