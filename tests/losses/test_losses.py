"""Each loss against its paper's formula, written out sequence by sequence."""

import math
import re
import runpy

import pytest
import torch

import liger_dist
from liger_dist import losses
from tests.compare import assert_close
from tests.engines.support import ROOT
from tests.support import batch, tiny

LENGTHS = 5, 2, 4, 1, 3, 5
MASK = torch.arange(5) < torch.tensor(LENGTHS)[:, None]
DESIRABLE = torch.tensor([True, False, False, True, True, False])
ADVANTAGES = torch.tensor([1.0, -2, 0.5, -0.3, 0, 2], dtype=torch.float64)


def values():
    """Log-probabilities, with NaN wherever they don't count."""
    return (-0.1 - torch.rand(MASK.shape, dtype=torch.float64)).masked_fill(~MASK, math.nan)


def rows(tensor):
    return [row[:length] for row, length in zip(tensor, LENGTHS, strict=True)]


def over_pairs(loss, scores):
    return sum(loss(chosen - rejected) for chosen, rejected in zip(scores[:3], scores[3:], strict=True)) / 3


def logistic(h, smoothing=0.0):
    return (1 - smoothing) * torch.log(1 + torch.exp(-h)) + smoothing * torch.log(1 + torch.exp(h))


def check(ours, formula):
    x = values().requires_grad_()
    (loss, metrics), right = ours(x), formula(rows(x))
    assert_close(loss, right)
    assert_close(*(torch.autograd.grad(value, x)[0] for value in (loss, right)))
    assert all(value.shape == () and value.isfinite() and not value.requires_grad for value in metrics.values())


@pytest.mark.parametrize(
    ("options", "reduce", "loss"),
    [
        ({}, torch.sum, lambda h: logistic(0.9 * h)),
        ({"label_smoothing": 0.2}, torch.sum, lambda h: logistic(0.9 * h, 0.2)),
        ({"kind": "hinge"}, torch.sum, lambda h: (1 - 0.9 * h).clamp(min=0)),
        ({"kind": "ipo"}, torch.mean, lambda h: (h - 1 / 1.8) ** 2),
    ],
)
def test_dpo(options, reduce, loss):
    reference = 2 * values()
    check(
        lambda x: losses.dpo(x, reference, MASK, beta=0.9, **options),
        lambda x: over_pairs(loss, [reduce(a - b) for a, b in zip(x, rows(reference), strict=True)]),
    )


def test_simpo():
    check(
        lambda x: losses.simpo(x, MASK.long(), beta=2.5, gamma=1.4, label_smoothing=0.1),
        lambda x: over_pairs(lambda h: logistic(2.5 * h - 1.4, 0.1), [row.mean() for row in x]),
    )


def test_cpo():
    check(
        lambda x: losses.cpo(x, MASK, beta=0.3, nll_weight=0.7),
        lambda x: over_pairs(lambda h: logistic(0.3 * h), [row.sum() for row in x]) - 0.7 * torch.cat(x[:3]).mean(),
    )


def test_orpo():
    def formula(x):
        probabilities = [row.mean().exp() for row in x]
        return 0.3 * over_pairs(logistic, [(p / (1 - p)).log() for p in probabilities]) - torch.cat(x[:3]).mean()

    check(lambda x: losses.orpo(x, MASK, beta=0.3), formula)


@pytest.mark.parametrize("kl", [0.4, -0.4])
def test_kto(kl):
    reference = values()

    def formula(x):
        gains = [0.5 * ((a - b).sum() - max(kl, 0)) for a, b in zip(x, rows(reference), strict=True)]
        terms = zip(gains, DESIRABLE, strict=True)
        return sum(2 - 2 * gain.sigmoid() if good else 3 - 3 * (-gain).sigmoid() for gain, good in terms) / 6

    options = {"kl": kl, "beta": 0.5, "desirable_weight": 2, "undesirable_weight": 3}
    check(lambda x: losses.kto(x, reference, MASK, DESIRABLE, **options), formula)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("divide_by", ["sequence", "token", 30, torch.tensor([30])])
def test_grpo(ratio, divide_by):
    old, reference = values(), values()

    def formula(x):
        terms = []
        for now, before, frozen, advantage in zip(x, rows(old), rows(reference), ADVANTAGES, strict=True):
            r = (now - before).exp() if ratio == "token" else (now - before).mean().exp()
            clipped = r.clamp(max=1.3) if advantage > 0 else r.clamp(min=0.9)
            terms.append(0.2 * (frozen.exp() / now.exp() - (frozen - now) - 1) - clipped * advantage)
        if divide_by == "sequence":
            return sum(term.mean() for term in terms) / 6
        return torch.cat(terms).sum() / (20 if divide_by == "token" else 30)

    options = {"beta": 0.2, "epsilon": 0.1, "epsilon_high": 0.3, "ratio": ratio, "divide_by": divide_by}
    check(lambda x: losses.grpo(x, ADVANTAGES, MASK, old=old, reference=reference, **options), formula)


def test_grpo_on_policy_is_the_policy_gradient():
    x, advantages = values().requires_grad_(), values()
    (grad,) = torch.autograd.grad(losses.grpo(x, advantages, MASK, divide_by=1)[0], x)
    assert_close(grad, -advantages.nan_to_num(0))


@pytest.mark.parametrize("sequences", [0, 2])
def test_answers_without_tokens_give_zero_gradients(sequences):
    x = torch.zeros(sequences, 3, dtype=torch.bfloat16, requires_grad=True)
    mask = x != 0
    for loss, metrics in (
        losses.dpo(x, x, mask, kind="ipo"),
        losses.orpo(x, mask),
        losses.simpo(x, mask),
        losses.cpo(x, mask),
        losses.kto(x, x, mask, mask[:, 0]),
        losses.grpo(x, x[:, 0], mask, reference=x, beta=0.1, divide_by=mask.sum()),
    ):
        assert loss.dtype == torch.float32 and all(value.isfinite() for value in (loss, *metrics.values()))
        assert not torch.autograd.grad(loss, x)[0].any()


def test_orpo_is_finite_for_a_certain_answer():
    x = torch.tensor([[-1.0, -2], [0, 0]], requires_grad=True)
    loss, _ = losses.orpo(x, torch.ones(2, 2))
    assert loss.isfinite() and torch.autograd.grad(loss, x)[0].isfinite().all()


def test_label_mask_marks_what_logprobs_fills():
    inputs = batch()
    assert torch.equal(losses.label_mask(inputs["labels"]), liger_dist.logprobs(tiny(), **inputs) != 0)


def test_bad_input_is_named():
    x = values()
    for call, message in (
        (lambda: losses.dpo(x[:3], x[:3], MASK[:3]), "3 sequences are not pairs"),
        (lambda: losses.dpo(x, x.sum(1), MASK), "reference .* unsummed"),
        (lambda: losses.cpo(MASK, x), "order of the arguments"),
        (lambda: losses.dpo(x, x, MASK, kind="sigmod"), "kind must be one of"),
        (lambda: losses.dpo(x, x, MASK, kind="ipo", label_smoothing=0.1), "no meaning"),
        (lambda: losses.dpo(x, x, MASK, kind="ipo", beta=0), "beta must be positive"),
        (lambda: losses.simpo(x, MASK, label_smoothing=0.7), "label_smoothing must"),
        (lambda: losses.cpo(x, torch.where(MASK, 7, -100)), "label_mask"),
        (lambda: losses.kto(x, x, MASK, ADVANTAGES), "one bool for each"),
        (lambda: losses.grpo(x, ADVANTAGES, MASK, beta=0.1), "`reference`"),
        (lambda: losses.grpo(x, ADVANTAGES[:5], MASK), "advantages must"),
        (lambda: losses.grpo(x, ADVANTAGES, MASK, divide_by="dapo"), "divide_by"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_example_learns_with_kto_and_with_grpo(capsys):
    runpy.run_path(str(ROOT / "examples" / "kto_grpo.py"), run_name="__main__")
    results = re.findall(r"(\w+): mean reward (\S+) before, (\S+) after", capsys.readouterr().out)
    assert [name for name, _, _ in results] == ["KTO", "GRPO"]
    assert all(float(before) < 0.6 and float(after) > 0.8 for _, before, after in results), results
