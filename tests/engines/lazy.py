"""One rank of `test_lazy.py`: scripts that read the logits, through engines, held against one stock process."""

import sys
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import liger_dist
from tests.compare import error, worst
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.head.patterns import BUILT, DIVERGENCES, FOLLOWED, counted, is_lazy
from tests.support import padded, tiny

RANKS, ACCUMULATION = 2, 2
USES = FOLLOWED | BUILT
# Each micro-batch has another use, and the ranks differ in it. Those that build the logits come last.
ORDER = [*FOLLOWED, "divergence", "autograd function", "reversed", "changed through a view", "trl"]
assert len(ORDER) % ACCUMULATION == 0
# The engine, whether the head is tied, and whether the calls have labels, or only `shift_labels`.
CASES = [
    *(("zero3", True, False), ("zero3", False, False), ("zero3", False, True), ("zero2", True, False)),
    *(("fsdp2", True, False), ("fsdp2 frees", True, False), ("fsdp2 head", False, False), ("fsdp2", False, True)),
    *(("fsdp1", True, False), ("ddp", True, False)),
    *((name, True, "shifted") for name in ("zero3", "fsdp2 frees", "fsdp1", "ddp")),
]


class Other(Engine):
    """DDP with its function on the outputs; FSDP2 that frees the root's weights, or has the head as a unit."""

    def __init__(self, name, model, device):
        self.name, self._plain, self._accumulation, self._calls = name.split()[0], model, ACCUMULATION, 0
        liger_dist.apply(model.to(device))
        if name == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            mesh = dist.device_mesh.init_device_mesh(device.type, (RANKS,))
            if "head" in name:
                fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True)
            policy = MixedPrecisionPolicy(output_dtype=torch.float64 if "head" in name else None)
            for layer in model.model.layers:
                fully_shard(layer, mesh=mesh)
            self.model = fully_shard(model, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        self._optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE)


def loss_of(model, teacher, call, rank, labelled, device):
    """Both ranks must call a sharded teacher. A sharded call with labels drops its padding for good."""
    inputs = padded([11, 11, 11] if labelled is True else [11, 4 + rank, 7], seed=10 * call + rank, device=device)
    labels, mask, name = inputs.pop("labels"), counted(inputs), ORDER[call]
    shifted = {"shift_labels": labels.roll(-1, 1)} if labelled == "shifted" else {}
    output = model(**inputs, **shifted, labels=labels if labelled is True else None)
    if name == "divergence":
        with torch.no_grad():
            taught = teacher(**inputs, **{"skip_logits": True} if is_lazy(output.logits) else {}).logits
        loss = DIVERGENCES["jensen-shannon"](output.logits, taught, mask)
    else:
        name = name if rank == 0 else "gather"
        loss = USES[name](output.logits, inputs["input_ids"].roll(-1, 1), mask)
    if name in FOLLOWED and call < ORDER.index("autograd function") and type(output.logits) is not torch.Tensor:
        LAZY.append(is_lazy(output.logits))
    loss = loss / (10 * loss.detach().abs() + 10)
    if shifted:  # the ranks differ in whether they take the call's loss, another, or both
        plain = model.module if hasattr(model, "module") else model
        own = plain.loss_function(output.logits, None, plain.config.vocab_size, **shifted)
        loss = (own, loss, own + loss)[(call + rank) % 3]
    return (loss + output.loss if labelled is True else loss) / ACCUMULATION / 4


LAZY = []


@cache
def stock_weights(tied, labelled, device):
    model, teacher = tiny(tie_word_embeddings=tied).to(device), tiny("phi").to(device).eval()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for call in range(len(ORDER)):
        (sum(loss_of(model, teacher, call, rank, labelled, device) for rank in range(RANKS)) / RANKS).backward()
        if call % ACCUMULATION == ACCUMULATION - 1:
            optimizer.step()
            optimizer.zero_grad()
    return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


def engine_of(name, model, device):
    return Other(name, model, device) if name == "ddp" or " " in name else Engine(name, model, device, {}, ACCUMULATION)


def our_weights(name, tied, labelled, device):
    engine, teacher = engine_of(name, tiny(tie_word_embeddings=tied), device), tiny("phi").requires_grad_(False)
    if name in ("zero3", "fsdp2 frees"):
        teacher = (
            engine_of(name, teacher, device).model
            if name == "zero3"
            else liger_dist.fsdp.shard(teacher.to(device), reshard_after_forward=True)
        )
    else:
        liger_dist.apply(teacher.to(device))
    teacher.eval()
    for call in range(len(ORDER)):
        engine.backward_and_step(loss_of(engine.model, teacher, call, dist.get_rank(), labelled, device))
    return engine.weights()


def refusals(device):
    """What a sharded model cannot give: the weight is gone, or the padding is."""
    found = []
    for name, lengths in (("fsdp2 frees", [11, 11]), ("zero3", [11, 4])):
        engine = engine_of(name, tiny(), device)
        output = engine.model(**padded(lengths, device=device))
        try:
            output.logits.std()
        except RuntimeError as refusal:
            found.append(str(refusal))
        engine.backward_and_step(output.loss)
    return found


def error_after_a_step(name, device):
    """Of logits from a call without labels, which only one rank reads."""
    engine, inputs = engine_of(name, tiny(), device), {"input_ids": padded([11], device=device)["input_ids"]}
    for _ in range(ACCUMULATION):
        logits = engine.model(**inputs).logits
        engine.backward_and_step(logits.logsumexp(-1).mean())
    return error(logits.detach().float(), tiny().to(device)(**inputs).logits) if dist.get_rank() == 0 else 0


def main(output):
    device, errors = start(), {}
    for case in CASES:
        print("running", case)
        ours, right = our_weights(*case, device), stock_weights(*case[1:], device)
        begun = tiny(tie_word_embeddings=case[1]).named_parameters()
        errors[str(case)] = worst(error(ours[name] - first, right[name] - first) for name, first in begun)
    errors |= {name: error_after_a_step(name, device) for name in ("zero2", "zero3", "fsdp2 frees")}
    finish({"errors": errors, "lazy": LAZY, "refusals": refusals(device)}, output)


if __name__ == "__main__":
    main(sys.argv[1])
