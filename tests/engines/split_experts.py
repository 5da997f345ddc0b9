"""One rank of `test_parallel.py`. Pairs of ranks split the experts, and each rank has its own padded rows."""

import gc
import sys
from dataclasses import dataclass, replace
from functools import cache
from tempfile import TemporaryDirectory
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.layers.experts import FusedExperts
from tests.compare import assert_close
from tests.engines.fitting import tighten
from tests.engines.parallel import engine_of
from tests.engines.support import LEARNING_RATE, finish, start
from tests.planner.test_plan import fit_of
from tests.support import noted, padded, tiny

STEPS, EXPERTS = 2, 4
SIZES = {"mixtral": {"intermediate_size": 16}, "qwen3_moe": {"moe_intermediate_size": 16, "num_experts_per_tok": 2}}
SIZES["gpt_oss"] = {"intermediate_size": 16, "head_dim": 8, "num_experts_per_tok": 2}


@dataclass(frozen=True)
class Case:
    level: str = "lean"
    kind: str = "mixtral"
    variant: str = ""

    def model(self):
        """Every token has a large first feature, for which the first layer's router picks the first rank's experts."""
        balanced = {"output_router_logits": "balanced" in self.variant}
        model = tiny(self.kind, num_local_experts=EXPERTS, **SIZES[self.kind], **balanced)
        model.model.embed_tokens.weight.data[:, 0] = 2
        router = next(it for it in model.model.layers[0].mlp.parameters() if it.ndim == 2)
        router.data[EXPERTS // 2 :, 0] = -1
        return model

    def loss(self, model, step, rank):
        """One rank has no padding, and in the first step one has hardly any tokens."""
        lengths = [11, 11] if rank == 0 else [3, 0] if step == 0 and rank == 1 else [4 + rank, 9]
        inputs = padded(lengths, seed=10 * step + rank)
        return model(**inputs, use_cache=False, num_items_in_batch=10).loss


@cache
def stock_update(case):
    model = case.model()
    before, optimizer = weights_of(model), torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        for rank in range(dist.get_world_size()):
            (case.loss(model, step, rank) / dist.get_world_size()).backward()
        assert not model.model.layers[0].mlp.experts.down_proj.grad[EXPERTS // 2 :].any()
        optimizer.step()
        optimizer.zero_grad()
    return before, weights_of(model)


def weights_of(model):
    return {name: getattr(it, "full_tensor", it.clone)().detach() for name, it in model.named_parameters()}


class EpSize:
    def __init__(self, case, options):
        with TemporaryDirectory() as folder:
            with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 would write
                (model := case.model()).save_pretrained(folder)
            split = DistributedConfig(fsdp_size=dist.get_world_size(), ep_size=2)
            self.model = self.engine = type(model).from_pretrained(folder, distributed_config=split).train()
        liger_dist.apply(self.model, options)

    def step(self, loss):
        loss.backward()
        with torch.no_grad():
            for weight in self.model.parameters():
                weight -= LEARNING_RATE * weight.grad
        self.model.zero_grad()

    def weights(self):
        return weights_of(self.model)


class AutoEp:
    def __init__(self, case, options):
        self.model, split = case.model(), {"enabled": True, "autoep_size": 2, "preset_model": case.kind}
        self.engine = engine_of(self.model, 3 if "zero3" in case.variant else 2, options, expert_parallel=split)

    def step(self, loss):
        self.engine.backward(loss)
        self.engine.step()

    def weights(self):
        """Under stock's names, with the experts of both ranks of a pair."""
        own, everyone = {}, [None] * dist.get_world_size()
        for name, weight in self.model.named_parameters():
            with deepspeed.zero.GatheredParameters([weight]):
                own[name.replace("router.gate", "gate")] = weight.detach().clone()
        dist.all_gather_object(everyone, own)
        for path in [name.removesuffix("w1") for name in own if name.endswith(".w1")]:
            gate, down, up = (torch.cat([it[path + name] for it in everyone[:2]]) for name in ("w1", "w2", "w3"))
            own |= {f"{path}gate_up_proj": torch.cat((gate, up), 1), f"{path}down_proj": down}
        return own


BOTH = [*map(Case, ("lean", "mlp", "layer", "fit")), Case(kind="qwen3_moe", variant="checkpointing")]
BOTH += [Case(kind="qwen3_moe", variant="balanced")]
WAYS = {
    EpSize: [*BOTH, Case("layer", "gpt_oss")],
    AutoEp: [*BOTH, *(Case(it, variant="zero3") for it in ("lean", "fit"))],
}


def check(way, case):
    options = {} if "checkpointing" in case.variant else {"activations": case.level}
    run = way(case, options | ({"memory_budget": "1GiB"} if case.level == "fit" else {}))
    if "checkpointing" in case.variant:
        run.model.gradient_checkpointing_enable()
    if case.level == "fit" and dist.get_rank() == 1:  # alone, this rank would recompute and the others would not
        tighten(fit_of(run.model), 0, length=None)
    rows = []
    compute = FusedExperts.compute
    with mock.patch.object(FusedExperts, "compute", lambda *it, **more: rows.append(it[3]) or compute(*it, **more)):
        for step in range(STEPS):
            run.step(case.loss(run.engine, step, dist.get_rank()))
    report = report_of(run.model)
    assert len(rows) >= 2 * STEPS and not noted(report, "has no effect") and not report.skipped, str(report)
    weights, (before, after) = run.weights(), stock_update(replace(case, level="lean"))
    for name, right in after.items():
        assert_close(weights[name] - before[name], right - before[name], 2e-4, name)


def main(*only):
    start()
    for way, cases in WAYS.items():
        # The variants have run on two ranks.
        for case in cases if dist.get_world_size() == 2 else [it for it in cases if it.level == "fit"]:
            if all(word in f"{way.__name__} {case}" for word in only):
                print("running", way.__name__, case)
                gc.freeze()
                check(way, case)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
