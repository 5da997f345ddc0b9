"""Keep a graph of our own out of whatever surrounds the caller."""

import torch
from torch import Tensor


def unseen_saves() -> torch.autograd.graph.saved_tensors_hooks:
    """What is saved inside reaches no outer hooks: a checkpoint would count it, and an offload would move it."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
