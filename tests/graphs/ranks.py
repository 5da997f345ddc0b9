"""Under each engine, replayed layers train to the weights of eager ones. The ranks' rows differ."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import liger_dist
from liger_dist.fuse.apply import report_of
from tests.compare import assert_close
from tests.engines.support import Engine, start
from tests.graphs.support import replay_everything
from tests.graphs.test_replay import rows
from tests.leaving import leave
from tests.support import noted, tiny, with_lora


class Ddp(Engine):
    def __init__(self, name, model, device, options, accumulation):
        liger_dist.apply(model, options)
        self.name, self._plain, self._accumulation, self._calls = name, model, accumulation, 0
        self.model, self._optimizer = (
            DistributedDataParallel(model.to(device)),
            torch.optim.SGD(model.parameters(), 0.1),
        )


def trained(name, graphs, kind, lora, checkpointing, form):
    model = with_lora(tiny(kind)) if lora else tiny(kind)
    if checkpointing:
        model.gradient_checkpointing_enable()
    start_weights = {key: it.detach().clone() for key, it in model.named_parameters()}
    engine = (Ddp if name == "ddp" else Engine)(name, model, device, {"graphs": graphs}, accumulation=2)
    for seed in range(8):
        inputs = rows(form if dist.get_rank() == 0 else "one row", seed + 9 * dist.get_rank())
        engine.backward_and_step(engine.model(**inputs).loss / 8)
    assert not noted(report_of(model), "CUDA graph"), report_of(model).notes
    return {key: it - start_weights[key] for key, it in engine.weights().items() if start_weights[key].ndim}


if __name__ == "__main__":
    device, counts = start(), replay_everything(setattr)
    for name in sys.argv[1:]:
        for case in (("llama", False, False, "steady"), ("cohere", name != "fsdp1", True, "right")):
            before, right, found = counts.replays, trained(name, False, *case), trained(name, True, *case)
            assert counts.replays >= before + 8, (name, case)
            for key, change in found.items():
                assert_close(change, right[key], 1e-3, f"{name} {case} {key}")
        print(f"{name} holds")
    leave()
