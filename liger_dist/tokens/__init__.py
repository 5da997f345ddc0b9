"""Padding and documents: what the masks and positions of a batch mean."""
