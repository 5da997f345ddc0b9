"""What training scripts do with logits. Each takes them, each position's target, and the mask of those that count."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from liger_dist.head.lazy import Logits


def is_lazy(logits):
    return isinstance(logits, Logits) and logits.memory.real is None


def counted(inputs):
    """The positions that predict a real token."""
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return F.pad(mask[:, 1:], (0, 1)).bool()


def picked(values, target):
    return values.gather(-1, target[..., None]).squeeze(-1)


def clipped(logprobs, mask):
    """A policy's loss, which masks last."""
    ratio = torch.exp(logprobs + 4.5)
    return (torch.max(-ratio, -ratio.clamp(0.8, 1.2)) * mask).sum() / mask.sum()


def entropy(logits):
    return torch.logsumexp(logits, dim=-1) - torch.sum(logits.softmax(-1) * logits, dim=-1)


def tempered(logits, target, mask):
    rows = logits.flatten(0, 1)[None].squeeze(0)
    rows = rows / torch.linspace(0.5, 1.5, len(rows), device=rows.device)[:, None]
    bonus = torch.where(mask.flatten(), entropy(rows), 0).mean()
    return clipped(picked(F.log_softmax(rows, dim=-1), target.flatten()), mask.flatten()) - bonus


def in_place_and_in_pieces(logits, target, mask):
    logits = logits.to(torch.float64)
    logits.div_(0.7)
    rows = logits.reshape(-1, logits.shape[-1])
    chosen, totals = picked(logits, target), torch.zeros(len(rows), dtype=rows.dtype, device=rows.device)
    for start in range(0, len(rows), 8):
        totals[start : start + 8] = torch.logsumexp(rows[start : start + 8], dim=-1)
    return clipped(chosen - totals.view_as(chosen), mask)


def slice_in_place(logits, target, mask):
    rows = logits[:, 2:-1]
    rows /= 0.7
    return clipped(picked(rows.log_softmax(-1), target[:, 2:-1]), mask[:, 2:-1]) + logits.logsumexp(-1)[mask].mean()


def row_by_row(logits, target, mask):
    logits, target, mask = logits[:, :-1, :], target[:, :-1], mask[:, :-1]
    logprobs = picked(logits, target) - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
    return logprobs.masked_fill(~mask, 0).sum(-1).sin().sum()


def orpo(logits, target, mask):
    first = logits[:1, :-1].contiguous().view(-1, logits.shape[-1])
    loss = torch.nn.CrossEntropyLoss()(first, target.where(mask, -100)[:1, :-1].flatten())
    return loss + row_by_row(logits, target, mask) + logits[1:, :-1].detach().mean()


def accuracy(logits, target, mask):
    best = logits.detach().argmax(-1)
    score = ((best == target) & mask).sum() + best[mask].sum()
    return F.cross_entropy(logits.mT, target.where(mask, -100), label_smoothing=0.1) * score


def top(logits, target, mask):
    values, places = logits[mask].log_softmax(-1).topk(3)
    return (values * places).mean() + logits[mask].max(-1).values.mean()


def banned(logits, target, mask):
    logits = logits.masked_fill(torch.arange(logits.shape[-1]) % 7 == 0, -30.0)
    return logits.softmax(-1).gather(-1, torch.stack((target, target // 2), -1))[mask].sum()


def real_tokens(logits, target, mask):
    """As verl takes them from padded rows."""
    lengths, logits = mask.sum(1), logits / torch.tensor([0.5, 1, 2], device=logits.device).view(3, 1, 1)
    rows, target = (
        torch.cat(torch.nested.narrow(it, 1, mask.int().argmax(1), lengths, layout=torch.jagged).unbind())
        for it in (logits, target)
    )
    return picked(rows.log_softmax(-1), target).sin().sum()


def joined(logits, target, mask):
    rows, target, mask = (torch.cat((it[:, 6:], it[:, :7]), 1) for it in (logits, target, mask))
    return picked(torch.cat([rows[:2], rows[2:]], dim=-3).log_softmax(-1), target)[mask].sin().sum()


FOLLOWED = {
    "gather": lambda z, target, mask: clipped(picked(z.float().log_softmax(-1), target), mask),
    "verl entropy": tempered,
    "verl checkpoint": lambda z, target, mask: checkpoint(entropy, z, use_reentrant=False)[mask].sum(),
    "compiled": lambda z, target, mask: torch.compile(entropy, backend="eager")(z)[mask].sum(),
    "verl padded": real_tokens,
    "joined": joined,
    "openrlhf": in_place_and_in_pieces,
    "slice in place": slice_in_place,
    "trl": row_by_row,
    "orpo": orpo,
    "accuracy": accuracy,
    "cross-entropy": lambda z, target, mask: clipped(-F.cross_entropy(z.mT, target, reduction="none"), mask),
    "nll": lambda z, target, mask: F.nll_loss(z.log_softmax(-1)[mask], target[mask], reduction="sum"),
    "indexed": lambda z, target, mask: z[mask].log_softmax(1)[torch.arange(int(mask.sum())), target[mask]].mean(),
    "p log p": lambda z, target, mask: (-(z.log_softmax(-1).exp() * z.log_softmax(-1)).sum(-1) * mask).sum(),
    "detached weights": lambda z, target, mask: (z.softmax(-1).detach() * z.log_softmax(-1) * z)[mask].sum(),
    "squared probabilities": lambda z, target, mask: (torch.logsumexp(2 * z, -1) - 2 * z.logsumexp(-1))[mask].sum(),
    "top": top,
    "shifted": lambda z, target, mask: (z + 1).mean(-1)[mask].sum(),
    "banned": banned,
    "nothing counts": lambda z, target, mask: z[mask & False].log_softmax(-1).sum(),
    "mean": lambda z, target, mask: z.mean() + z.square().mean(),
    "unmasked": lambda z, target, mask: picked(z.log_softmax(-1), target).exp().mean(),
}
READ_PADDING = {"openrlhf", "orpo", "mean", "unmasked"}


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, z: z)
    backward = staticmethod(lambda ctx, grad: -grad)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square().mean(-1)

    @staticmethod
    def backward(ctx, grad):
        (z,) = ctx.saved_tensors
        return z * grad[..., None] * (2 / z.shape[-1])


def changed_through_a_view(logits, target, mask):
    before = logits.logsumexp(-1).detach() + (logits * 2).logsumexp(-1)
    logits[:, 1:].div_(0.5)
    logits[..., 3] = -5
    return (before + logits.logsumexp(-1)).sum()


def viewed_without_gradients(logits, target, mask):
    with torch.no_grad():
        constant = logits[:, :-1]
    return (constant[1:].logsumexp(-1) * logits[1:, 1:].logsumexp(-1)).sum()


def on_a_jagged_tensor(logits, target, mask):
    rows = torch.nested.narrow(logits, 1, 0, torch.tensor([5, 3, 2]), layout=torch.jagged)
    return sum(row.logsumexp(-1).sum() for row in rows.sin().unbind())


BUILT = {
    "autograd function": lambda z, target, mask: Squared.apply(z.float()[:, :-1].div_(0.7)).sum(),
    "reversed": lambda z, target, mask: Reversed.apply(z)[:, 1:].logsumexp(-1).sum(),
    "changed through a view": changed_through_a_view,
    "some ids": lambda z, target, mask: z[..., :50].logsumexp(-1).sum() + z[:, 0].std(),
    "learnt temperature": lambda z, target, mask: (z / torch.ones(1, requires_grad=True)).logsumexp(-1).sum(),
    "single tokens": lambda z, target, mask: torch.stack([row.logsumexp(-1) for row in z[0]]).sum(),
    "jagged": on_a_jagged_tensor,
    "joined with a copy": lambda z, target, mask: torch.cat((z, z * 2, z.detach())).logsumexp(-1).sum(),
    "joined with a detached view": lambda z, target, mask: torch.cat((z[:1].detach(), z[1:])).logsumexp(-1).sum(),
    "joined ids": lambda z, target, mask: torch.cat((z, z), -1).logsumexp(-1).sum(),
    "viewed without gradients": viewed_without_gradients,
    "centred": lambda z, target, mask: (z - z.mean(-1, keepdim=True)).exp().sum(-1)[mask].sum(),
    "reentrant": lambda z, target, mask: checkpoint(entropy, z, use_reentrant=True).sum(),
}


def jensen_shannon(ours, theirs, mask, beta=0.3):
    ours, theirs = (F.log_softmax(it.float() / 2, dim=-1) for it in (ours, theirs))
    beta = torch.tensor(beta)
    mixed = torch.logsumexp(torch.stack([ours + torch.log1p(-beta), theirs + torch.log(beta)]), dim=0)
    to_theirs, to_ours = (F.kl_div(mixed, it, reduction="none", log_target=True) for it in (theirs, ours))
    return (beta * to_theirs + (1 - beta) * to_ours)[mask].sum() / mask.sum()


def with_epsilon(ours, theirs, mask):
    p, q = ours.softmax(-1), theirs.softmax(-1)
    return ((q * (torch.log(q + 1e-9) - torch.log(p + 1e-9))).sum(-1) * mask).sum()


DIVERGENCES = {
    "jensen-shannon": jensen_shannon,
    "forward": lambda a, b, mask: F.kl_div(a[mask].log_softmax(-1), b[mask].softmax(-1), reduction="batchmean"),
    "reverse": lambda a, b, mask: (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum(-1)[mask].mean(),
    "epsilon": with_epsilon,
}
