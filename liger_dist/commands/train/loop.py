"""The training loop of one rank."""

import gc
import math
import resource
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from liger_dist.commands.train import noise, saving, summary, trials
from liger_dist.commands.train.data.batches import Size, collate
from liger_dist.commands.train.data.samples import Sample, Samples, samples_of
from liger_dist.commands.train.data.store import Store
from liger_dist.commands.train.engines import Engine, build_engine
from liger_dist.commands.train.export_check import checked_export
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.metrics import Line, Log
from liger_dist.commands.train.objectives import Objective, build_objective
from liger_dist.commands.train.options import flag
from liger_dist.commands.train.outcome import BEGUN, TRAINED, TrainingError
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.trackers import tracking
from liger_dist.fuse.apply import report_of
from liger_dist.report import describe_layers, say


def run(job: Job, peers: Peers) -> int:
    """Train to the last step. Returns the signal that stopped the run before it, or 0."""
    options, folder = job.options, Folder(job.options.output)
    job = _agree_across_nodes(job, folder, peers)
    start = job.start
    if job.finished == job.steps:
        say(f"liger-dist: {folder.path} has all its {job.steps} steps")
        return 0
    with ExitStack() as stack:
        track = stack.enter_context(tracking(job, folder.path)) if peers.rank == 0 else None
        engine = build_engine(job, peers.device)
        say(summary.describe(job, engine.unwrapped))
        export = checked_export(job, folder, engine, peers)
        objective = build_objective(job, engine)
        if start and not job.unmerged:
            engine.load(folder.checkpoint(start))
        trainer = _Trainer(job, peers, engine, objective)  # after that, since it runs the model
        if options.resume:
            say(f"liger-dist: resuming after step {start}" if start else "liger-dist: no checkpoint yet; starting anew")
        peers.defer_signals()

        log = Log(folder, start, job.steps, track)
        for step in range(start + 1, job.steps + 1):
            last = step == job.steps
            line = trainer.step(step)
            if step == start + 1:
                _begin(job, folder, engine, peers)
                stack.enter_context(log)
                gc.collect()
                gc.freeze()  # or a full collection stops this rank, and so all, for some tenths of a second
                stack.callback(gc.unfreeze)
            if trainer.held_out and (last or step % (options.eval_every or job.steps) == 0):
                line |= trainer.evaluate(trainer.held_out)
            stop, memory = peers.reduce([peers.signal, _peak_memory(peers.device)], dist.ReduceOp.MAX)
            log.write(line | {"peak_memory_bytes": int(memory)})
            stopping = bool(stop) and not last
            if stopping or (options.save_every and (last or step % options.save_every == 0)):
                log.sync()  # a checkpoint must never be ahead of the metrics
                saving.checkpoint(job, folder, engine, peers, step)
            if stopping:
                return int(stop)
    if start == job.steps and peers.rank == 0:  # only the final model was still to be written
        folder.begin(job)
    with suppress(OSError):  # on a full disk, saving has its own way
        Path(job.scratch, TRAINED).touch()
    saving.final(job, folder, engine, peers, export)
    return 0


def _begin(job: Job, folder: Folder, engine: Engine, peers: Peers) -> None:
    peers.barrier()  # every rank has come through the step
    if peers.local_rank == 0:
        Path(job.scratch, BEGUN).touch()
    if peers.rank == 0:
        folder.begin(job)
    if (report := report_of(engine.module)) and report.fused:
        say("\n".join(f"liger-dist: in the first step, {line}" for line in describe_layers(report)))


def _agree_across_nodes(job: Job, folder: Folder, peers: Peers) -> Job:
    """Check that all nodes were given one job and one folder. Node 0 knows where the run goes on from."""
    mine = job.identity | {"--steps": job.steps, "--lr": job.recipe.lr, "--nproc-per-node": job.recipe.ranks}
    parallel = "sequence_parallel", "expert_parallel"
    for name in ("micro_batch_size", "save_every", "eval_every", "schedule", "warmup_steps", *parallel):
        mine[flag(name)] = getattr(job.options, name)
    mine |= {"--eval-data": job.data.eval_digest, "--max-grad-norm": job.recipe.max_grad_norm}
    everyone = peers.gather(mine)
    if flags := [name for name in mine if any(theirs[name] != mine[name] for theirs in everyone)]:
        raise TrainingError(f"the nodes were given different {', '.join(flags)}; run the same command on each")
    if not all(peers.gather((folder.path / ".node-0").exists() or job.options.nnodes == 1)):
        raise TrainingError(f"--output {folder.path} must be on a file system that all nodes share")
    start, finished, unmerged = peers.gather((job.start, job.finished, job.unmerged))[0]
    model = replace(job.model, adapter=str(folder.unmerged)) if unmerged else job.model
    return replace(job, model=model, start=start, finished=finished, unmerged=unmerged)


def datasets(job: Job) -> tuple[Samples, Samples | None]:
    """The training samples and the held-out samples."""
    options, count = job.options, job.data.held_out
    store = Store(Path(job.data.tokens, "data"), options.pairs)
    places = range(count, len(store)) if count else None
    trained = Samples(store, options.seed, places, Path(job.scratch, "packs") if options.pack else None)
    if options.eval_data:
        return trained, Samples(Store(Path(job.data.tokens, "eval-data"), options.pairs), options.seed)
    return trained, Samples(store, options.seed, range(count)) if count else None


class _Trainer:
    def __init__(self, job: Job, peers: Peers, engine: Engine, objective: Objective) -> None:
        self._job, self._peers, self._engine, self._objective = job, peers, engine, objective
        self._data, self.held_out = datasets(job)
        engine.model.train()
        self._training, self._as_documents, self._joined = trials.run(job, engine, objective, peers)

    def step(self, step: int) -> Line:
        job, peers, engine = self._job, self._peers, self._engine
        began = time.perf_counter()
        # Dropout too is a function of the step, so a checkpoint needs no random state.
        torch.manual_seed(hash((job.options.seed, step, peers.rank)))
        lr = engine.set_learning_rate(job.learning_rate(step))
        indices = samples_of(step, job.recipe.batch_size, len(self._data), job.options.seed)
        samples, sums = [self._data[index] for index in indices], dict[str, Any]()
        whole = Size.of(samples)
        self._forwards(samples, whole, sums)
        line = self._total(sums)
        if not math.isfinite(line["loss"]):
            raise TrainingError(f"the loss is {line['loss']} at step {step}; {_remedy_for_divergence(job)}")
        norm = engine.step()
        # Under fp16, an overflow only means that the loss scale was too high: the engine skips the step and lowers it.
        if not math.isfinite(norm) and job.recipe.precision != "fp16":
            raise TrainingError(f"the gradient is not finite at step {step}; {_remedy_for_divergence(job)}")
        return {"step": step, **line} | {
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else None,
            "tokens": whole.tokens,
            "tokens_per_second": round(whole.tokens / (time.perf_counter() - began), 1),
        }

    @torch.no_grad()
    def evaluate(self, data: Samples) -> Line:
        count, size, sums = len(data), self._job.recipe.batch_size, dict[str, Any]()
        whole = Size.of(data[index] for index in range(count))
        self._engine.model.eval()
        for first in range(0, count, size):
            self._forwards([data[index] for index in range(first, min(first + size, count))], whole, sums)
        noise.set_modes(self._engine.model, self._training)  # here and not in each step: it walks every module
        return {f"eval_{name}": value if math.isfinite(value) else None for name, value in self._total(sums).items()}

    def _forwards(self, samples: list[Sample], whole: Size, sums: dict[str, Any]) -> None:
        """Add this rank's terms of the means over `whole` to `sums`. In training mode their gradients accumulate."""
        job, recipe, peers, engine = self._job, self._job.recipe, self._peers, self._engine
        parts, as_documents = job.options.sequence_parallel, self._as_documents
        shares = job.origin.rules.shares(samples, recipe, self._joined)
        spare = min(samples, key=lambda sample: len(sample[0][0]))
        layout = as_documents, self._joined, parts > 1
        batches = [collate(mine, spare, whole, peers.device, *layout) for mine in shares[peers.rank // parts]]
        with engine.computing():
            self._objective.begin(batches)
        for count, batch in enumerate(batches, start=1):
            with engine.computing():
                terms = self._objective.terms(batch)
            for name, term in terms.items():
                sums[name] = sums.get(name, 0) + term.detach().double()
            if torch.is_grad_enabled():
                engine.backward(terms["loss"], last=count == recipe.forwards)

    def _total(self, sums: dict[str, torch.Tensor]) -> dict[str, float]:
        return dict(zip(sums, self._peers.reduce([total.item() for total in sums.values()]), strict=True))


def _remedy_for_divergence(job: Job) -> str:
    return "try a lower --lr" + (", or --precision bf16" if job.recipe.precision == "fp16" else " or --warmup-steps")


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
