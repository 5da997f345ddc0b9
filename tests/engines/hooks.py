"""One rank of `test_launcher.py`: build engines in each of the ways that there are, and record what was fused."""

import contextlib
import gc
import io
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import liger_dist
from liger_dist.fuse.apply import report_of
from tests.engines.support import finish, start
from tests.head.patterns import is_lazy
from tests.support import batch, tiny


def outcome(build, model=None):
    """The level at which the model ran without logits, or None; and what was printed."""
    model = tiny() if model is None else model
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            engine = build(model)
        except ValueError as error:
            return "error", str(error)
        if isinstance(model, torch.nn.Linear):
            return None, said.getvalue()
        output = engine(**batch(device=next(engine.parameters()).device))
    return report_of(model).activations if is_lazy(output.logits) else None, said.getvalue()


def main(folder, order):
    device = start()
    if order == "before":
        liger_dist.deepspeed.install()
        assert "deepspeed" not in sys.modules
    import deepspeed

    gc.freeze()  # DeepSpeed collects often, and would walk all that has been imported

    def engine(entry=None, initialize=deepspeed.initialize, source=None):
        config = {"train_micro_batch_size_per_gpu": 1} | ({} if entry is None else {"liger_dist": entry})
        return lambda model: initialize(model=model, config=source or config)[0]

    results = {}
    if order == "after":
        ours, path = liger_dist.deepspeed.initialize, Path(folder, f"{dist.get_rank()}.hjson")
        path.write_text("train_micro_batch_size_per_gpu: 1\nliger_dist: {\n activations: layer\n}", "utf-8-sig")
        results["initialize"] = outcome(engine(True, ours))
        results["hjson"] = outcome(engine(None, ours, path))
        results["not installed"] = outcome(engine(True))
        liger_dist.deepspeed.install()
    liger_dist.deepspeed.install()
    results["entry"] = outcome(engine({"activations": "mlp"}))
    results["off"] = outcome(engine(False))
    results["no entry"] = outcome(engine())
    results["misspelt"] = outcome(engine({"activation": "mlp"}))
    results["nothing to fuse"] = outcome(engine(True), torch.nn.Linear(4, 4))
    results["strict"] = outcome(engine({"strict": True}), torch.nn.Linear(4, 4))
    liger_dist.apply(own := tiny(), activations="layer")
    results["applied"] = outcome(engine(), own)

    def fsdp(model):
        return torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=device)

    liger_dist.fsdp.install_with(None)
    results["fsdp"] = outcome(fsdp)
    Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
