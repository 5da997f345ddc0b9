"""One of two ranks: with the kernels, nodes add to `.grad` by themselves wherever the engine lets them."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import liger_dist
from tests import interpreter
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.support import Counted, batch, tiny

BATCHES, DENSE = 3, torch.ops.aten.embedding_dense_backward


def model():
    return tiny(tie_word_embeddings=True, num_hidden_layers=1, intermediate_size=32)


def loss_of(model, rank, index, device):
    return model(**batch(1, 6, 2 * index + rank, device)).loss


def check_ddp(right, device, **options):
    fused = model().to(device)
    liger_dist.apply(fused)
    wrapped = DistributedDataParallel(fused, **options)
    with Counted(DENSE, rows=100) as dense:
        for index in range(BATCHES):
            with wrapped.no_sync() if index == 1 else nullcontext():
                loss_of(wrapped, dist.get_rank(), index, device).backward()
    assert dense.calls == 0
    for parameter, wanted in zip(fused.parameters(), right.parameters(), strict=True):
        assert_close(parameter.grad, wanted.grad, 1e-4)


def check_engine(name, right, device):
    engine = Engine(name, model(), device, {"activations": "lean"}, BATCHES)
    for index in range(BATCHES):
        if name == "fsdp2":
            engine.model.set_requires_gradient_sync(index == BATCHES - 1)
        engine.backward_and_step(loss_of(engine.model, dist.get_rank(), index, device))
    weights = engine.weights()
    for key, wanted in right.named_parameters():
        assert_close((wanted.cpu() - weights[key]) / LEARNING_RATE, wanted.grad.cpu(), 1e-4, f"{name}: {key}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        interpreter.install()
        os.environ["TRITON_INTERPRET"] = "1"  # which that has taken away
    device = start()
    right = model().to(device)
    sum(loss_of(right, rank, index, device) / 2 for rank in range(2) for index in range(BATCHES)).backward()
    check_ddp(right, device)
    check_ddp(right, device, gradient_as_bucket_view=True, find_unused_parameters=True)
    for name in ("fsdp2", "zero2", "zero3"):
        check_engine(name, right, device)
    finish()
