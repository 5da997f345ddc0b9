"""Start real ranks, and wrap a model in each engine behind one interface."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import liger_dist
from tests.leaving import leave

ROOT = Path(__file__).parents[2]
ENGINES = ("zero2", "zero3", "fsdp1", "fsdp2")
LEARNING_RATE = 0.5


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def environment(ours=(ROOT, ROOT / "kernels", ROOT / "tests/startup"), **extra):
    paths = [*map(str, ours), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", **extra}


def launch(module, *arguments, ranks=2, timeout=800):
    """Run `python -m module arguments` on each rank, and return what they printed.

    Two ranks talk through gloo, and share the GPU if there is one. A single rank on a GPU uses NCCL.
    """
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    with tempfile.TemporaryFile("w+") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-u", "-m", module, *map(str, arguments)],
                env=environment(**shared, RANK=str(rank), LOCAL_RANK="0"),
                stdout=log,
                stderr=log,
                cwd=ROOT,
            )
            for rank in range(ranks)
        ]
        try:
            statuses = _wait(processes, timeout)
        finally:
            for process in processes:
                process.kill()
        log.seek(0)
        output = log.read()
    assert statuses == [0] * ranks, f"the ranks ended with {statuses}:\n{output[-6000:]}"
    return output


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    while True:
        statuses = [process.poll() for process in processes]
        if None not in statuses or any(statuses) or time.monotonic() > deadline:
            return statuses
        time.sleep(0.1)


def start():
    """On a rank: join the others. Returns the device."""
    gpu = torch.cuda.is_available()
    if gpu:
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if gpu and os.environ["WORLD_SIZE"] == "1" else "gloo")
    return torch.device("cuda", 0) if gpu else torch.device("cpu")


def finish(results=None, output=None):
    """On a rank: wait for the others, and exit. Rank 0 first writes its `results` to the JSON file `output`."""
    if output and dist.get_rank() == 0:
        Path(output).write_text(json.dumps(results))
    dist.barrier()
    leave()


class Engine:
    """A model, fused and sharded, with plain SGD. `model` is what to call. Gradients are averaged over the ranks."""

    def __init__(self, name, model, device, options=None, accumulation=1):
        self.name, self._plain, self._accumulation, self._calls = name, model, accumulation, 0
        options = options or {}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if name.startswith("zero"):
            zero = {"stage": int(name[-1]), "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
            if name == "zero3":
                zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
                # On CUDA tensors gloo gets ZeRO-3's reduce-scatter wrong, with an unpatched model too.
                scatters = device.type == "cpu" or dist.get_backend() == "nccl"
                zero |= {"stage3_prefetch_bucket_size": 1000, "reduce_scatter": scatters}
                zero["reduce_bucket_size"] = 40000  # a gradient that overflows it is reduce-scattered all the same
            config = {
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": accumulation,
                "gradient_clipping": 0.0,
                "zero_optimization": zero,
                "zero_allow_untested_optimizer": True,
                "liger_dist": options,
            }
            optimizer = torch.optim.SGD(trained, LEARNING_RATE) if trained else None
            self.model = liger_dist.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
            return
        if options:
            liger_dist.apply(model, options)
        if name.startswith("fsdp1"):
            from torch.distributed.fsdp import FullyShardedDataParallel

            policy = liger_dist.fsdp.auto_wrap_policy(model)
            self.model = FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=device, use_orig_params=name != "fsdp1"
            )
        elif name == "ddp":
            self.model = torch.nn.parallel.DistributedDataParallel(model.to(device))
        else:
            self.model = liger_dist.fsdp.shard(model.to(device))
        self._optimizer = torch.optim.SGD(self.model.parameters(), LEARNING_RATE)

    def backward_and_step(self, loss):
        """`loss` is this micro-batch's term in a sum over micro-batches and a mean over ranks."""
        self._calls += 1
        if self.name.startswith("zero"):
            self.model.backward(loss * self._accumulation)
            with torch.no_grad():  # or gloo refuses the all-gather of DeepSpeed 0.18's ZeRO-2
                self.model.step()
            return
        loss.backward()
        if self._calls % self._accumulation == 0:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def weights(self):
        """All parameters, whole, on the CPU."""
        if self.name == "fsdp2":
            return {name: _gathered(parameter) for name, parameter in self._plain.named_parameters()}
        whole = nullcontext()
        if self.name == "zero3":
            import deepspeed

            whole = deepspeed.zero.GatheredParameters(list(self._plain.parameters()))
        elif self.name.startswith("fsdp1"):
            whole = self.model.summon_full_params(self.model, writeback=False)
        with whole:
            named = self._plain.named_parameters()
            return {name.replace("_fsdp_wrapped_module.", ""): p.detach().cpu().clone() for name, p in named}


def _gathered(parameter):
    # By hand, because DTensor's own collectives crash gloo on CUDA tensors.
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, parameter.to_local().detach().cpu())
    return torch.cat(shards)
