"""The training loop of one rank."""

import math
import resource
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from liger_dist.commands.train import saving
from liger_dist.commands.train.data.batches import samples_of, split
from liger_dist.commands.train.data.store import Store
from liger_dist.commands.train.engines import Engine, build_engine
from liger_dist.commands.train.folder import Folder, read_record
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.metrics import Line, Log
from liger_dist.commands.train.objectives import Objective, build_objective
from liger_dist.commands.train.outcome import TrainingError
from liger_dist.commands.train.peers import Peers
from liger_dist.patch.apply import report_of
from liger_dist.report import say, whole_layers


def run(job: Job, peers: Peers) -> int:
    """Train to the last step. Returns the signal that stopped the run before it, or 0."""
    options, folder = job.options, Folder(job.options.output)
    start, finished = _agree(job, folder, peers)
    if finished:
        say(f"liger-dist: {folder.path} has all its {job.steps} steps")
        return 0
    engine = build_engine(job, peers.device)
    trainer = _Trainer(job, peers, engine, build_objective(job, engine))
    if start:
        engine.load(folder.checkpoint(start))
    if options.resume:
        say(f"liger-dist: resuming after step {start}" if start else "liger-dist: no checkpoint yet; starting anew")
    peers.defer_signals()

    with Log(folder, start, job.steps, active=peers.rank == 0) as log:
        for step in range(start + 1, job.steps + 1):
            last = step == job.steps
            line = trainer.step(step)
            if step == start + 1 and (report := report_of(engine.module)) and report.fused:
                say(f"liger-dist: in the first step, {whole_layers(report)}")
            if options.eval_data and (last or step % (options.eval_every or job.steps) == 0):
                line |= trainer.evaluate()
            stop, memory = peers.reduce([peers.signal, _peak_memory(peers.device)], dist.ReduceOp.MAX)
            log.write(line | {"peak_memory_bytes": int(memory)})
            stopping = bool(stop) and not last
            if stopping or (options.save_every and (last or step % options.save_every == 0)):
                log.sync()  # a checkpoint must never be ahead of the metrics
                saving.checkpoint(job, folder, engine, peers, step)
            if stopping:
                return int(stop)
    saving.final(job, folder, engine, peers)
    return 0


def _agree(job: Job, folder: Folder, peers: Peers) -> tuple[int, bool]:
    """Check that all nodes were given one job and one folder. Returns the step to go on from, and whether it's over."""
    mine = job.identity | {"--steps": job.steps, "--lr": job.recipe.lr, "--nproc-per-node": job.recipe.ranks}
    for name in ("micro_batch_size", "save_every", "eval_every", "schedule", "warmup_steps"):
        mine[f"--{name.replace('_', '-')}"] = getattr(job.options, name)
    # Paths may differ from node to node.
    mine["--eval-data"] = job.options.eval_data and Path(job.scratch, "eval-data", "tokens").stat().st_size
    mine |= {"--model": None, "--teacher": bool(job.options.teacher)}
    everyone = peers.gather(mine)
    if flags := [flag for flag in mine if any(theirs[flag] != mine[flag] for theirs in everyone)]:
        raise TrainingError(f"the nodes were given different {', '.join(flags)}; run the same command on each")
    if not all(peers.gather((folder.path / ".node-0").exists() or job.options.nnodes == 1)):
        raise TrainingError(f"--output {folder.path} must be on a file system that all nodes share")
    if peers.rank:
        return peers.gather(None)[0]
    return peers.gather((max(folder.saved_steps(), default=0), read_record(folder.record)["step"] == job.steps))[0]


class _Trainer:
    def __init__(self, job: Job, peers: Peers, engine: Engine, objective: Objective) -> None:
        self._job, self._peers, self._engine, self._objective = job, peers, engine, objective
        self._data = Store(Path(job.scratch, "data"), job.options.pairs)

    def step(self, step: int) -> Line:
        job, peers, engine = self._job, self._peers, self._engine
        began = time.perf_counter()
        # Dropout too is a function of the step, so a checkpoint needs no random state.
        torch.manual_seed(hash((job.options.seed, step, peers.rank)))
        engine.model.train()
        lr = engine.set_learning_rate(job.learning_rate(step))
        indices = samples_of(step, job.recipe.batch_size, len(self._data), job.options.seed)
        sums = self._forwards(self._data, indices, job.recipe.forwards)
        line = self._total(sums)
        if not math.isfinite(line["loss"]):
            raise TrainingError(f"the loss is {line['loss']} at step {step}; {_steadier(job)}")
        norm = engine.step()
        # Under fp16, an overflow only means that the loss scale was too high: the engine skips the step and lowers it.
        if not math.isfinite(norm) and job.recipe.precision != "fp16":
            raise TrainingError(f"the gradient is not finite at step {step}; {_steadier(job)}")
        tokens = sum(len(sequence) for index in indices for sequence in self._data[index])
        return {"step": step, **line} | {
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else None,
            "tokens": tokens,
            "tokens_per_second": round(tokens / (time.perf_counter() - began), 1),
        }

    @torch.no_grad()
    def evaluate(self) -> Line:
        recipe = self._job.recipe
        data = Store(Path(self._job.scratch, "eval-data"), self._job.options.pairs)
        self._engine.model.eval()
        forwards = math.ceil(len(data) / (recipe.micro_batch_size * recipe.ranks))
        line = self._total(self._forwards(data, range(len(data)), forwards))
        return {f"eval_{name}": value if math.isfinite(value) else None for name, value in line.items()}

    def _forwards(self, data: Store, indices: Sequence[int], forwards: int) -> dict[str, torch.Tensor]:
        """This rank's terms of the means over `indices`. In training mode their gradients accumulate."""
        peers, sums = self._peers, dict[str, torch.Tensor]()
        for count, batch in enumerate(split(data, indices, peers.rank, peers.ranks, forwards, peers.device), start=1):
            terms = self._objective(batch)
            for name, term in terms.items():
                sums[name] = sums.get(name, 0) + term.detach().double()
            if torch.is_grad_enabled():
                # Engines average gradients over the ranks, and the terms are meant to be summed.
                self._engine.backward(terms["loss"] * peers.ranks, last=count == forwards)
        return sums

    def _total(self, sums: dict[str, torch.Tensor]) -> dict[str, float]:
        return dict(zip(sums, self._peers.reduce([total.item() for total in sums.values()]), strict=True))


def _steadier(job: Job) -> str:
    return "try a lower --lr" + (", or --precision bf16" if job.recipe.precision == "fp16" else " or --warmup-steps")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
