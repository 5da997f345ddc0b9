"""Projections: dense, in 4 bits, and with LoRA."""
