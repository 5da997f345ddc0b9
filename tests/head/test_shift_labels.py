from unittest import mock

import pytest
import torch

import liger_dist
from liger_dist.ops._chunks import Loop
from tests.compare import assert_close
from tests.head.patterns import BUILT, FOLLOWED, is_lazy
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


def only_shift_labels():
    inputs = padded([11, 4, 7])
    return inputs | {"shift_labels": inputs.pop("labels").roll(-1, 1)} | {"labels": None}


def loss_of(model, logits, shift_labels, divisor=None):
    return model.loss_function(logits, None, model.config.vocab_size, divisor, shift_labels=shift_labels)


def assert_same_backward(stock, fused, right, found):
    torch.autograd.backward([right, found])
    assert found.shape == right.shape
    assert_close(found, right, 1e-4)
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 2e-4)


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("gemma2", {}), ("phi", {}), ("mixtral", {"output_router_logits": True})]
)
@pytest.mark.parametrize(
    ("in_call", "later"), [(None, None), (None, torch.tensor([5])), (torch.tensor(3), None), (3, 7)]
)
def test_with_only_shift_labels_the_loss_is_computed_once(kind, settings, in_call, later):
    """The router's auxiliary loss is in `output.loss`, and not in what `loss_function` gives."""
    (stock, fused, _), inputs = pair(kind, **settings), only_shift_labels()
    right = loss_of(stock, stock(**inputs).logits, inputs["shift_labels"], later).sum()
    right = right + 2 * stock(**inputs | {"labels": inputs["shift_labels"]}, num_items_in_batch=in_call).loss
    with mock.patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as head_runs:
        output = fused(**inputs, num_items_in_batch=in_call)
        found = loss_of(fused, output.logits.double(), inputs["shift_labels"], later)
        assert found.shape == getattr(later, "shape", ())
        assert_same_backward(stock, fused, right, found.sum() + 2 * output.loss)
    assert head_runs.call_count == 1 and is_lazy(output.logits)


OTHER_LOSSES = {
    "scaled": lambda logits, labels: (logits / 2, labels),
    "scaled in place": lambda logits, labels: (logits.div_(2), labels),
    "one temperature a row": lambda logits, labels: (logits / torch.tensor([1.0, 2, 3]).view(3, 1, 1), labels),
    "other rows": lambda logits, labels: (logits[[2, 0, 1]], labels),
    "other labels": lambda logits, labels: (logits, labels.flip(0)),
    "changed labels": lambda logits, labels: (logits, labels.index_fill_(1, torch.tensor([0]), 5)),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_another_loss_than_the_calls_own_is_computed_anew(name):
    (stock, fused, _), losses = pair(), []
    for model in (stock, fused):
        logits = model(**(inputs := only_shift_labels())).logits
        losses.append(loss_of(model, *OTHER_LOSSES[name](logits, inputs["shift_labels"])))
    assert_same_backward(stock, fused, *losses)
    assert is_lazy(logits)


@pytest.mark.parametrize("name", ["verl entropy", "accuracy", "unmasked", "autograd function", "reversed"])
def test_with_only_shift_labels_any_use_of_the_logits_is_stocks(name):
    (stock, fused, _), inputs, losses = pair(), only_shift_labels(), []
    for model in (stock, fused):
        logits = model(**inputs).logits
        losses.append(loss_of(model, logits, inputs["shift_labels"]))
        losses[-1] += (FOLLOWED | BUILT)[name](logits, inputs["input_ids"], inputs["shift_labels"] >= 0)
    assert_same_backward(stock, fused, *losses)
    assert is_lazy(logits) == (name in FOLLOWED)


def test_with_only_shift_labels_the_logits_have_a_gradient_and_outlast_a_step():
    found, inputs = [], only_shift_labels()
    for model in pair()[:2]:
        watched, late = model(**inputs).logits, model(**inputs).logits
        watched.retain_grad()
        sum(loss_of(model, it, inputs["shift_labels"]) for it in (watched, late)).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        found.append((watched.grad, late.detach() + 0, model.lm_head.weight))
    for ours, right in zip(*found[::-1], strict=True):
        assert_close(ours, right)


@pytest.mark.parametrize("hooked", [False, True])
def test_shift_labels_reach_the_loss_of_a_forward_that_passes_no_keywords_on(hooked, monkeypatch):
    (stock, fused, _), inputs = pair(), only_shift_labels()
    right, forward = loss_of(stock, stock(**inputs).logits, inputs["shift_labels"]), type(fused).forward
    monkeypatch.setattr(type(fused), "forward", lambda *args, shift_labels, **kwargs: forward(*args, **kwargs))
    if hooked:
        fused.lm_head.register_forward_hook(lambda *_: None)
    assert_same_backward(stock, fused, right, fused(**inputs).loss)
