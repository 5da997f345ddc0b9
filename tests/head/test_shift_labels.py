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


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi", "hooked"])
@pytest.mark.parametrize("columns", [11, 1])
def test_a_temperature_for_each_token(kind, columns):
    (stock, fused, _), inputs = pair(kind.replace("hooked", "llama")), padded([11, 4, 7])
    if kind == "hooked":
        fused.lm_head.register_forward_hook(lambda *_: None)
    shifted, temperature = inputs.pop("labels"), torch.linspace(0.4, 2, 3 * columns).view(3, columns)
    everything = (stock(**inputs).logits / temperature[..., None]).log_softmax(-1)
    right = everything.gather(2, shifted.clamp(min=0)[..., None])[..., 0], -(everything.exp() * everything).sum(-1)
    right = torch.stack(right) * (shifted >= 0)
    found = torch.stack(
        liger_dist.logprobs(fused, **inputs, shift_labels=shifted, temperature=temperature, entropy=True)
    )
    torch.autograd.backward([right.sin().sum(), found.sin().sum()])
    assert_close(found, right)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-4)
    for bad, message in (
        (temperature.T, "shape"),
        (-temperature, "positive"),
        (temperature.clone().requires_grad_(), "detach"),
    ):
        with pytest.raises(ValueError, match=message):
            liger_dist.logprobs(fused, **inputs, shift_labels=shifted, temperature=bad)
