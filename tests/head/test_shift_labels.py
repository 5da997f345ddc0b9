import pytest
import torch

import liger_dist
from tests.compare import assert_close
from tests.support import padded, pair


def test_log_probabilities_of_labels_that_are_shifted_already():
    (stock, fused, _), inputs = pair(), padded([11, 4, 7])
    shifted = inputs.pop("labels")  # so the last position counts too
    right = stock(**inputs).logits.log_softmax(-1).gather(2, shifted.clamp(min=0)[..., None])[..., 0] * (shifted >= 0)
    found = liger_dist.logprobs(fused, **inputs, shift_labels=shifted)
    torch.autograd.backward([right.sum(), found.sum()])
    assert_close(found, right)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    with pytest.raises(ValueError, match="shift_labels must have the shape"):
        liger_dist.logprobs(fused, **inputs, shift_labels=shifted[:, 1:])
    with pytest.raises(ValueError, match="no labels"):
        liger_dist.logprobs(fused, **inputs)
