"""Ops that only `liger_dist.compat` offers. Nothing on the training path imports them."""
