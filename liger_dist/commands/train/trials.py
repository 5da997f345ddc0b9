"""Run a few tokens through the loaded model to learn how it can be trained. They leave no trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from liger_dist.commands.train import documents, noise
from liger_dist.commands.train.data.batches import MicroBatch, Size, collate
from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.objectives import CrossEntropy, Objective, scorer
from liger_dist.commands.train.outcome import Refusal
from liger_dist.commands.train.peers import Peers

_PAIRS = ((3, 7), (5, 4))  # lengths. Their sum is a prime, and so is no size of a weight.


class Findings(NamedTuple):
    training: list[nn.Module]  # the modules that are in training mode during a step
    as_documents: bool
    joined: bool


def run(job: Job, engine: Engine, objective: Objective, peers: Peers) -> Findings:
    """Every rank calls this, with the model in training mode."""
    as_documents, joined, name = job.data.as_documents, job.data.joined, job.options.model
    training = list(engine.model.modules())
    if job.options.sequence_parallel > 1:  # which builds no mask, and takes neither pairs nor a router's loss
        return Findings(training, as_documents, joined)
    with _restoring_buffers(engine):
        if job.options.pairs:
            training = _without_noise(job, engine, _batch(job, peers, as_documents=False))
        if isinstance(objective, CrossEntropy) and objective.routed:
            # These rows are equally long, so the model's own loss counts every token.
            rows = _batch(job, peers, as_documents=False, lengths=((8, 8),))
            objective.balance = job.origin.rules.balance(name, engine.module.config, partial(objective.forward, rows))
        if joined:
            batch = _batch(job, peers, as_documents=True)
            objective.begin([batch])
            # Ranks may have different cards, and must lay out their rows alike.
            is_dense = documents.builds_dense_mask(lambda: objective.terms(batch), sum(batch.lengths))
            models = [it for it in (engine.module, objective.frozen) if it is not None and documents.is_recurrent(it)]
            mixed = next(filter(None, peers.gather(next(filter(None, map(documents.why_mixed, models)), None))), None)
            if any(peers.gather(is_dense)) or mixed:
                as_documents, joined = job.options.pack and not models, False
                documents.note_layout(name, mixed or documents.why_dense(engine.module), as_documents)
    if isinstance(objective, CrossEntropy) and objective.routed and not objective.balance:
        as_documents = joined  # its loss would count the padding of a pack
    return Findings(training, as_documents, joined)


def _without_noise(job: Job, engine: Engine, batch: MicroBatch) -> list[nn.Module]:
    training = noise.disable_noise(engine.model, lambda: scorer(engine)(engine.model, batch.input_ids, batch.labels))
    if training is None:
        raise Refusal(
            f"{job.options.model} gives other results each time, even in eval mode, and --loss {job.options.loss} "
            "would learn from that noise; turn it off in the model's config.json"
        )
    return training


def _batch(job: Job, peers: Peers, as_documents: bool, lengths: tuple[tuple[int, int], ...] = _PAIRS) -> MicroBatch:
    """A small batch that is the same on every rank."""
    sequences = [[np.array([~1, *range(2, length + 1)], np.int32) for length in pair] for pair in lengths]
    samples = [[pair] for pair in sequences] if job.options.pairs else [[[it]] for pair in sequences for it in pair]
    return collate(samples, samples[0], Size.of(samples), peers.device, as_documents)


@contextmanager
def _restoring_buffers(engine: Engine) -> Iterator[None]:
    """A model may keep statistics in its buffers. Each step seeds the random numbers anew."""
    module = engine.unwrapped
    state = module.state_dict(keep_vars=True)
    before = [(buffer, buffer.clone()) for name, buffer in module.named_buffers() if name in state]
    with torch.no_grad(), engine.computing():
        yield
        for buffer, values in before:
            buffer.copy_(values)
