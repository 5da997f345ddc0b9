"""One rank of `test_post_training.py`: DPO and distillation through engines, held against one stock process."""

import sys
from functools import cache

import torch
import torch.distributed as dist
import torch.nn.functional as F

import liger_dist
from liger_dist import losses
from tests.compare import error, worst
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.ops.test_distillation import of_logits
from tests.support import batch, tiny

STEPS, RANKS = 3, 2
DISTILLATION = {"beta": 0.4, "temperature": 1.5, "hard_weight": 0.2}
# The loss, the engine of the model that trains, and that of the teacher or reference.
CASES = [
    *(
        (loss, engine, other)
        for engine in ("zero3", "fsdp2")
        for loss, other in (("dpo", engine), ("distill", engine), ("distill", None))
    ),
    ("distill", "fsdp1", "fsdp1"),
    *(("distill from logits", engine, engine) for engine in ("zero3", "fsdp2")),
]


def build(loss):
    student = tiny("gemma2")
    other = tiny("phi", vocab_size=128, hidden_size=64) if loss != "dpo" else tiny("gemma2", initializer_range=0.2)
    for model in (student, other) if "logits" in loss else ():
        model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.5)
    return student, other.requires_grad_(False).eval()


def inputs_of(step, rank, device):
    """The ranks differ in length, and in the second step one has no labels."""
    inputs = batch(2, 19 - 12 * rank, 10 * step + rank, device)
    if (step, rank) == (1, 1):
        inputs["labels"].fill_(-100)
    return inputs


def tokens_of(step):
    return sum((inputs_of(step, rank, "cpu")["labels"][:, 1:] >= 0).sum() for rank in range(RANKS))


def stock_loss(loss, model, other, step, input_ids, labels):
    ours, theirs = (each(input_ids=input_ids).logits[:, :-1] for each in (model, other))
    if loss != "dpo":
        return of_logits(ours, theirs, labels[:, 1:], reduction="sum", **DISTILLATION) / tokens_of(step)
    ours, theirs = (-F.cross_entropy(logits.mT, labels[:, 1:], reduction="none").sum(1) for logits in (ours, theirs))
    chosen, rejected = ours - theirs
    return -F.logsigmoid(0.1 * (chosen - rejected)) / RANKS


def our_loss(loss, model, other, step, input_ids, labels):
    if loss != "dpo":
        count = tokens_of(step) / RANKS
        return liger_dist.distill(model, other, input_ids, labels, num_items_in_batch=count, **DISTILLATION)
    with torch.no_grad():
        reference = liger_dist.logprobs(other, input_ids, labels)
    return losses.dpo(liger_dist.logprobs(model, input_ids, labels), reference, losses.label_mask(labels))[0]


@cache
def stock_weights(loss, device):
    model, other = (each.to(device) for each in build(loss))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        sum(stock_loss(loss, model, other, step, **inputs_of(step, rank, device)) for rank in range(RANKS)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


def our_weights(loss, name, other_name, device):
    (model, other), options = build(loss), {"loss_scratch_mib": 0.005}
    engine = Engine(name, model, device, options)
    if other_name == "fsdp2":  # which then frees the head's gathered weight before the student runs
        other = liger_dist.fsdp.shard(other.to(device), reshard_after_forward=True)
    else:
        other = other.to(device) if other_name is None else Engine(other_name, other, device, options).model
    other.eval()
    for step in range(STEPS):
        engine.backward_and_step(our_loss(loss, engine.model, other, step, **inputs_of(step, dist.get_rank(), device)))
    return engine.weights()


def main(output):
    device, errors = start(), {}
    for case in CASES:
        print("running", case)
        ours, right = our_weights(*case, device), stock_weights(case[0], device)
        begun = build(case[0])[0].named_parameters()
        errors[str(case)] = worst(error(ours[name] - first, right[name] - first) for name, first in begun)
    finish(errors, output)


if __name__ == "__main__":
    main(sys.argv[1])
