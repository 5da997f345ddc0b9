"""One rank of `test_sharded_trl.py`: the trainers that read logits, under each engine, without us and with us."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from liger_dist.head.lazy.tensor import Memory
from liger_dist.ops._chunks import Loop
from tests.integrations import shim
from tests.integrations.cases import as_a_fresh_process, engine_arguments
from tests.leaving import leave

CASES = [
    *((engine, job) for engine in ("zero3", "fsdp2") for job in ("orpo, full", "gkd, full", "distillation, full")),
    *(("zero3", "cpo, full"), ("fsdp2", "cpo, full"), ("fsdp2", "orpo")),
]


def arguments_of(engine):
    arguments = engine_arguments(engine) | {"gradient_accumulation_steps": 2, "adam_epsilon": 1e-3}
    arguments.get("deepspeed", {}).pop("liger_dist", None)
    return arguments


def main(folder):
    from tests.integrations.test_trl import logs_of

    shim.install()
    results, calls = {}, []
    for owner, name in ((Loop, "run"), (Memory, "built")):
        method = getattr(owner, name)
        setattr(owner, name, lambda *args, m=method, n=name: calls.append(n) or m(*args))
    for engine, job in CASES:
        found = results[f"{engine} {job}"] = {}
        for when in (None, "before"):
            print("running", engine, job, when, flush=True)
            calls.clear()
            with as_a_fresh_process():
                logs = logs_of(job, folder, when, **arguments_of(engine))[0]
            found[str(when)] = {"logs": {str(key): it for key, it in logs.items()}, "calls": sorted({*calls})}
    if dist.get_rank() == 0:
        Path(folder, "results.json").write_text(json.dumps(results))
    dist.barrier()
    leave()


if __name__ == "__main__":
    main(sys.argv[1])
