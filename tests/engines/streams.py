"""One rank on a GPU: gradients are stock's on whatever stream the engine is built, and forward and backward run."""

import contextlib
import itertools

import torch
from torch.nn.parallel import DistributedDataParallel

import liger_dist
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.support import padded, tiny

STEPS, BATCHES = 3, 2  # the first two steps compile, and rebuild DDP's buckets
ON_THE_SIDE = [("build",), ("backward",), ("build", "backward"), ("build", "forward", "backward")]


class Ddp:
    def __init__(self, model, **options):
        liger_dist.apply(model)
        self.model = DistributedDataParallel(model, **options)
        self._optimizer, self._calls = torch.optim.SGD(model.parameters(), LEARNING_RATE), 0

    def backward_and_step(self, loss):
        loss.backward()
        self._calls += 1
        if self._calls % BATCHES == 0:
            self._optimizer.step(), self._optimizer.zero_grad()

    def weights(self):
        return dict(self.model.module.named_parameters())


@contextlib.contextmanager
def on(stream, used):
    """As a careful script does it: each stream waits for the other."""
    if not used:
        yield
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def inputs(index):
    return padded([11, 4], seed=index, device="cuda")


def stock_weights(tied):
    model = tiny(tie_word_embeddings=tied).cuda()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        sum(model(**inputs(BATCHES * step + it)).loss / 8 for it in range(BATCHES)).backward()
        optimizer.step(), optimizer.zero_grad()
    return dict(model.named_parameters())


def check(name, side, tied):
    model, stream, batches = (
        tiny(tie_word_embeddings=tied).cuda(),
        torch.cuda.Stream(),
        [*map(inputs, range(STEPS * BATCHES))],
    )
    with on(stream, "build" in side):
        if name.startswith("ddp"):
            engine = Ddp(model, gradient_as_bucket_view=name == "ddp with views")
        else:
            engine = Engine(name, model, device, {"activations": "lean"}, BATCHES)
    for index, batch in enumerate(batches):
        with engine.model.no_sync() if name == "ddp" and index % BATCHES == 0 else contextlib.nullcontext():
            with on(stream, "forward" in side):
                loss = engine.model(**batch).loss / 8
            torch.cuda._sleep(60_000_000)  # so that the host runs ahead, as it does with a real model
            with on(stream, "backward" in side):
                engine.backward_and_step(loss)
    torch.cuda.synchronize()
    weights = engine.weights()
    for key, wanted in right[tied].items():
        assert_close(weights[key], wanted, 1e-5, f"{name} with {side} on a side stream: {key}")


if __name__ == "__main__":
    device = start()
    right = {tied: stock_weights(tied) for tied in (False, True)}
    engines = "ddp", "ddp with views", "fsdp1", "fsdp2", "zero2", "zero3"
    for case in itertools.product(engines, ON_THE_SIDE, right):
        check(*case)
    finish()
