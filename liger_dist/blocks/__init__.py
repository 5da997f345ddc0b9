"""Projections, and the halves of a layer: arithmetic outside autograd, and the nodes that run it."""
