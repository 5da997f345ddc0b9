"""How results are held against a reference."""

import torch

# Relative error against float64. For the 16-bit types: about four roundings of that type.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def error(actual, expected):
    """‖actual − expected‖ / ‖expected‖, or the plain distance from an expected zero."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return ((actual - expected).norm() / (expected.norm().item() or 1)).item()


def worst(errors):
    """Python's `max` would pass over a NaN."""
    return torch.tensor(list(errors), dtype=torch.float64).max().item()


def assert_close(actual, expected, tolerance=None, what="result"):
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    found = error(actual, expected)
    assert found <= tolerance, f"{what}: relative error {found:.3g} is above {tolerance:.3g}"
