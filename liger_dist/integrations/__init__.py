"""What is particular to transformers' Trainer, to TRL, and to other libraries that read logits."""
