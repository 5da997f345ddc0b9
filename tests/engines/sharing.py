"""One rank of `test_sharing.py`: shared prefixes on both ranks, on one and on none, held against one stock process."""

import torch
import torch.distributed as dist

import liger_dist
from liger_dist.fuse.trunk import SHARED
from liger_dist.patches.patch import patches
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.support import tiny, with_lora
from tests.tokens.test_prefixes import ROWS, batch_of

UNRELATED = [[3, *range(10 * it, 10 * it + 4 + it)] for it in range(1, 4)]
# For each step, the rows of each rank and their form.
STEPS = [
    ((ROWS, "right"), (UNRELATED, "right")),
    ((UNRELATED, "full"), (ROWS, "full")),
    ((ROWS, "packed"), (ROWS[::2], "left, with positions")),
]


def build(lora):
    model = with_lora(tiny()) if lora else tiny()
    if lora:
        model.gradient_checkpointing_enable()
    return model


def check(name, lora, device):
    stock, model = build(lora).to(device), build(lora)
    first = {key: it.detach().cpu().clone() for key, it in stock.named_parameters() if it.requires_grad}
    engine, optimizer = (
        Engine(name, model, device, {"enabled": True}),
        torch.optim.SGD(stock.parameters(), LEARNING_RATE),
    )
    report = next(patch for it in model.modules() for patch in patches(it)).fusion.report
    for step in STEPS:
        (sum(stock(**batch_of(*it, device)).loss for it in step) / len(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        rows, form = step[dist.get_rank()]
        inputs = batch_of(rows, form, device)
        report.notes.clear()
        if lora:
            loss = -liger_dist.logprobs(engine.model, **inputs).sum() / (inputs["labels"][:, 1:] != -100).sum()
        else:
            loss = engine.model(**inputs).loss
        engine.backward_and_step(loss)
        assert (SHARED in report.notes) == (rows is not UNRELATED), report.notes
    found, right = engine.weights(), dict(stock.named_parameters())
    for key, begun in first.items():
        assert_close(found[key] - begun, right[key].cpu() - begun, 1e-4, f"{name}, {key}")


if __name__ == "__main__":
    device = start()
    for name in ("zero3", "fsdp2"):
        for lora in (False, True):
            check(name, lora, device)
    finish()
