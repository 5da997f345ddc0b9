"""What is particular to transformers' Trainer and to TRL."""
