"""Losses over pairs of a chosen and a rejected answer. Each is a mean over the pairs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.losses._inputs import (
    Result,
    check_choice,
    check_range,
    masked,
    mean,
    result,
    sequence_means,
    token_mean,
)
from liger_dist.ops._dispatch import plain_numbers

DPO_KINDS = (
    *("sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop"),
)


@plain_numbers
def dpo(
    logprobs: Tensor,
    reference: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    kind: str = "sigmoid",
    label_smoothing: float = 0.0,
    discopop_tau: float = 0.05,
) -> Result:
    """With `h` the chosen answer's log-ratio to the reference model, less the rejected one's:

    "sigmoid": `-log σ(beta·h)`, where `label_smoothing` is the share of pairs taken to be the wrong way round.
    "hinge": `relu(1 - beta·h)`. "ipo": `(h - 1 / (2·beta))²`, each log-ratio divided by its answer's length.
    TRL's "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down" and "discopop" are in
    docs/losses.md.
    """
    check_dpo(kind, label_smoothing, discopop_tau)
    logprobs = masked(logprobs, mask)
    ratios = logprobs - masked(reference.detach(), mask, "reference")
    metrics = _metrics(logprobs.sum(1), ratios.sum(1), beta)
    chosen, rejected = _halves(sequence_means(ratios, mask) if kind == "ipo" else ratios.sum(1))
    return result(mean(_dpo_costs(kind, chosen, rejected, beta, label_smoothing, discopop_tau)), metrics)


def check_dpo(kind: str, label_smoothing: float, discopop_tau: float) -> None:
    check_choice("kind", kind, *DPO_KINDS)
    if label_smoothing and kind not in ("sigmoid", "robust", "exo_pair"):
        raise ValueError(f'label_smoothing has no meaning with kind={kind!r}; drop it, or use "sigmoid"')
    if kind == "robust" and not 0 <= label_smoothing < 0.5:
        raise ValueError(f'"robust" needs a label_smoothing of 0 or more and below 0.5, not {label_smoothing}')
    if kind == "exo_pair" and not 0 < label_smoothing < 1:
        raise ValueError(f'"exo_pair" needs a label_smoothing above 0 and below 1, such as 1e-3, not {label_smoothing}')
    check_range("discopop_tau", discopop_tau, positive=True)


def _dpo_costs(kind: str, chosen: Tensor, rejected: Tensor, beta: float, smoothing: float, tau: float) -> Tensor:
    """Return each pair's loss, from its two log-ratios."""
    margin, good, bad = beta * (chosen - rejected), beta * chosen, beta * rejected
    match kind:
        case "hinge":
            return F.relu(1 - margin)
        case "ipo":
            return (chosen - rejected - 1 / (2 * beta)).square()
        case "robust":
            return (smoothing * F.logsigmoid(-margin) - (1 - smoothing) * F.logsigmoid(margin)) / (1 - 2 * smoothing)
        case "exo_pair":  # the KL of the model's preference to the smoothed label
            sides = (margin, 1 - smoothing), (-margin, smoothing)
            return torch.add(*(x.sigmoid() * (F.logsigmoid(x) - math.log(label)) for x, label in sides))
        case "nca_pair":
            return -F.logsigmoid(good) - (F.logsigmoid(-good) + F.logsigmoid(-bad)) / 2
        case "bco_pair":
            return -F.logsigmoid(good) - F.logsigmoid(-bad)
        case "sppo_hard":
            return (chosen - 0.5 / beta).square() + (rejected + 0.5 / beta).square()
        case "apo_zero":
            return torch.sigmoid(-good) + bad.sigmoid()
        case "apo_down":
            return good.sigmoid() + torch.sigmoid(-margin)
        case "discopop":  # one exponential, since exp(-margin) alone overflows where its weight is 0
            gate = margin / tau
            return torch.exp(F.logsigmoid(gate) - margin) - torch.sigmoid(-gate) * F.logsigmoid(margin)
    return _logistic(margin, smoothing)


@plain_numbers
def simpo(
    logprobs: Tensor, mask: Tensor, *, beta: float = 2.0, gamma: float = 0.5, label_smoothing: float = 0.0
) -> Result:
    """`-log σ(beta·h - gamma)`, with `h` the chosen answer's mean log-probability less the rejected one's."""
    scores = sequence_means(masked(logprobs, mask), mask)
    return result(mean(_logistic(beta * _lead(scores) - gamma, label_smoothing)), _metrics(scores, scores, beta))


@plain_numbers
def cpo(
    logprobs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_weight: float = 1.0, label_smoothing: float = 0.0
) -> Result:
    """`-log σ(beta·h) + nll_weight·nll`, with `h` the chosen answer's log-probability less the rejected one's.

    `nll` is the mean over the chosen answers' tokens.
    """
    scores, nll = masked(logprobs, mask).sum(1), _chosen_nll(logprobs, mask)
    loss = mean(_logistic(beta * _lead(scores), label_smoothing)) + nll_weight * nll
    return result(loss, _metrics(scores, scores, beta) | {"nll_loss": nll})


@plain_numbers
def orpo(
    logprobs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_weight: float = 1.0, nll_mask: Tensor | None = None
) -> Result:
    """`nll_weight·nll - beta·log σ(h)`, with `h` the log of the odds of the chosen answer over the rejected one's.

    An answer's probability is the geometric mean over its tokens. `nll` is the mean over the chosen answers' tokens,
    or over the chosen sequences' tokens in `nll_mask`: TRL takes the prompt too.
    """
    scores = sequence_means(masked(logprobs, mask), mask)
    nll = _chosen_nll(logprobs, mask if nll_mask is None else nll_mask)
    # A certain or empty answer has infinite odds.
    log_odds = _lead(scores - torch.log(-torch.expm1(scores.clamp(max=-1e-12))))
    ratio = F.logsigmoid(log_odds)
    metrics = {"nll_loss": nll, "log_odds_ratio": ratio, "log_odds_chosen": log_odds}
    return result(nll_weight * nll - beta * mean(ratio), _metrics(scores, scores, beta) | metrics)


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    pairs, odd = divmod(len(values), 2)
    if odd:
        raise ValueError(f"{len(values)} sequences are not pairs; pass all the chosen and then all the rejected")
    return values[:pairs], values[pairs:]


def _lead(values: Tensor) -> Tensor:
    """Return each chosen answer's value less the rejected one's."""
    return torch.sub(*_halves(values))


def _logistic(margin: Tensor, label_smoothing: float) -> Tensor:
    check_range("label_smoothing", label_smoothing, 0.5)
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def _chosen_nll(logprobs: Tensor, mask: Tensor) -> Tensor:
    return -token_mean(_halves(masked(logprobs, mask))[0], _halves(mask)[0])


def _metrics(logprobs: Tensor, scores: Tensor, beta: float) -> dict[str, Tensor]:
    check_range("beta", beta, positive=True)
    (chosen, rejected), logps = _halves(beta * scores.detach()), _halves(logprobs)
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": logps[0],
        "logps/rejected": logps[1],
    }
