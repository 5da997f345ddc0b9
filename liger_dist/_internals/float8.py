"""The aten op behind `torch.nn.functional.scaled_mm`, which itself writes to no given tensor."""

from liger_dist._internals import Private

SCALED_MM = Private("torch:_scaled_mm", '"fp8" has no effect on a GPU')
