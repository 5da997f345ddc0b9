"""On each rank: under each engine, a step in FP8 gives the weights that one process gives on all the ranks' rows."""

import sys

import torch.distributed as dist

import liger_dist
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, start
from tests.layers.test_float8 import SIZES
from tests.leaving import leave
from tests.support import padded, tiny, with_lora


def build(kind):
    return with_lora(tiny(kind, **SIZES)) if kind == "cohere" else tiny(kind, **SIZES)


def rows(rank):
    return padded([11, 3 + rank], seed=rank)


def alone(kind):
    liger_dist.apply(model := build(kind), fp8=True)
    for rank in range(dist.get_world_size()):
        (model(**rows(rank)).loss / dist.get_world_size()).backward()
    return {name: -LEARNING_RATE * it.grad for name, it in model.named_parameters() if it.requires_grad}


if __name__ == "__main__":
    device, right = start(), {kind: alone(kind) for kind in ("llama", "cohere")}
    for name in sys.argv[1:]:
        for kind, updates in right.items():
            before = {key: it.detach().clone() for key, it in build(kind).named_parameters()}
            engine = Engine(name, build(kind), device, {"fp8": True})
            engine.backward_and_step(engine.model(**rows(dist.get_rank())).loss)
            found = engine.weights()
            for key, update in updates.items():
                assert_close(found[key] - before[key], update, 1e-3, f"{name} {kind} {key}")  # 16 bits are 0.1 away
        print(f"{name} holds")
    leave()
