"""Every causal LM of the installed transformers, shrunken, against stock."""
