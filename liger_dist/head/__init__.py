"""A model's head and its loss as one op: lazy logits, the fused call, log-probabilities and distillation."""
