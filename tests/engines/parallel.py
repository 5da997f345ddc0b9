"""One rank of `test_parallel.py`. Pairs of ranks split the sequence or the weights, and each pair has its own rows."""

import gc
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from tempfile import TemporaryDirectory
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from packaging.version import Version
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from transformers.distributed import DistributedConfig

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.fuse.apply import report_of
from tests.checks import fused_nodes
from tests.compare import assert_close
from tests.engines import ring
from tests.engines.collectives import Collectives
from tests.engines.fitting import tighten
from tests.engines.support import LEARNING_RATE, finish, start
from tests.planner.test_plan import fit_of
from tests.support import batch, noted, tiny, with_lora

STEPS, LENGTH = 2, 24


@dataclass(frozen=True)
class Case:
    level: str = "lean"
    kind: str = "llama"
    variant: str = "plain"

    def model(self):
        window = {"sliding_window": 7} if self.kind in ("mistral", "gemma2") else {}
        tied = {"tie_word_embeddings": True} if "tied" in self.variant else {}
        vocabulary = {"vocab_size": 101} if "odd" in self.variant else {}
        model = tiny(self.kind, num_key_value_heads=2, head_dim=8, **window, **tied, **vocabulary)
        if "checkpointing" in self.variant:
            model.gradient_checkpointing_enable()
        return with_lora(model) if "lora" in self.variant else model

    def options(self, **more):
        budget = {"memory_budget": "1GiB"} if self.level == "fit" else {}
        return {"activations": self.level, "mlp_tile_tokens": 8, **budget, **more}

    def rows(self, step, pair, device):
        """In the first step one rank has no labels, however the sequence is split, and nor has the second pair."""
        inputs = batch(2, LENGTH, 10 * step + pair, device)
        positions = torch.arange(LENGTH, device=device).repeat(2, 1)
        if "packed" in self.variant:  # one document ends where the ranks meet, and one reaches across
            positions = torch.stack([positions[0] % 12, positions[1] % 17])
        if step == 0:
            inputs["labels"][:, 6 * (pair == 0) :] = -100
        shifted = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
        return inputs | {"position_ids": positions, "shift_labels": shifted}

    def counted(self, step):
        return sum(int((self.rows(step, pair, "cpu")["shift_labels"] >= 0).sum()) for pair in range(pairs()))


def pairs():
    return dist.get_world_size() // 2


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@cache
def stock_update(case, device):
    model = case.model().to(device)
    optimizer = torch.optim.SGD(trained(model).values(), LEARNING_RATE)
    for step in range(STEPS):
        for pair in range(pairs()):
            model(
                **case.rows(step, pair, device), use_cache=False, num_items_in_batch=case.counted(step)
            ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach().cpu() for name, weight in trained(model).items()}


@cache
def start_weights(case):
    return {name: weight.detach() for name, weight in trained(case.model()).items()}


def loss_of(model, plain, inputs, counted, variant):
    if "alone" not in variant:
        return model(**inputs, num_items_in_batch=counted).loss
    del inputs["labels"]
    logits = model(**inputs).logits
    loss_from = partial(
        plain.loss_function, labels=None, vocab_size=plain.config.vocab_size, num_items_in_batch=counted
    )
    loss = loss_from(logits, shift_labels=inputs["shift_labels"])
    if "read" in variant:  # with a copy of the labels it is computed anew, from the logits
        loss = (loss + loss_from(logits, shift_labels=inputs["shift_labels"].clone())) / 2
    return loss


def engine_of(model, stage, options, **config):
    zero = {"stage": stage, "reduce_bucket_size": 40000, "stage3_param_persistence_threshold": 0}
    zero["reduce_scatter"] = not torch.cuda.is_available()  # see `support.Engine`
    mpu = config.pop("mpu", None)
    config |= {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.0, "zero_optimization": zero}
    config |= {"zero_allow_untested_optimizer": True, "liger_dist": options}
    if "tensor_parallel" in config:  # which replaces the weights, so the optimizer is built after it
        optimizer = lambda weights: torch.optim.SGD(weights, LEARNING_RATE)  # noqa: E731
    elif "expert_parallel" in config:
        optimizer = lambda weights: torch.optim.SGD(configure_moe_param_groups(weights), LEARNING_RATE)  # noqa: E731
    else:
        optimizer = torch.optim.SGD(trained(model).values(), LEARNING_RATE)
    return liger_dist.deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


class Way:
    """Of splitting. `model` is the plain one, and `engine` is what to call."""

    scale = property(lambda _: pairs())  # of a rank's loss, so that the engine's mean gives the sum

    def __init__(self, case, device, options):
        self.case, self.device = case, device
        self.model = case.model().to(device)
        self.engine = self.build(options)

    @contextmanager
    def part(self, inputs):
        yield inputs

    def step(self, step, **more):
        with self.part(self.case.rows(step, dist.get_rank() // 2, self.device) | more) as inputs:
            loss = loss_of(self.engine, self.model, inputs, self.case.counted(step), self.case.variant)
            self.nodes = fused_nodes(loss)
            self.backward(loss * self.scale)
        self.update()

    def backward(self, loss):
        self.engine.backward(loss)

    def update(self):
        self.engine.step()


class Native(Way):
    """With no engine object."""

    def backward(self, loss):
        loss.backward()

    def update(self):
        with torch.no_grad():
            for weight in trained(self.model).values():
                weight -= LEARNING_RATE * weight.grad
        self.model.zero_grad()

    def weights(self):
        return {name: w.full_tensor() if hasattr(w, "full_tensor") else w for name, w in trained(self.model).items()}


class Ulysses(Way):
    @staticmethod
    @cache
    def register():
        return UlyssesSPAttentionHF.register_with_transformers(Case().model(), "sdpa", 2, micro_batch_size=2)

    def build(self, options):
        stage = 2 if "zero2" in self.case.variant else 3
        return engine_of(self.model, stage, options, mpu=self.register(), sequence_parallel_size=2)

    @contextmanager
    def part(self, inputs):
        own = {name: value.chunk(2, 1)[dist.get_rank() % 2].contiguous() for name, value in inputs.items()}
        yield own | {"labels": own["shift_labels"]}  # as Trainer does

    def weights(self):
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            return {name: weight.detach().clone() for name, weight in trained(self.model).items()}


class Context(Native):
    scale = property(lambda _: dist.get_world_size())

    @staticmethod
    @cache
    def mesh():
        ring.install()
        return init_device_mesh("cpu", (pairs(), 2), mesh_dim_names=("dp", "cp"))["cp"]

    def build(self, options):
        liger_dist.apply(self.model, options)
        return liger_dist.fsdp.shard(self.model)

    @contextmanager
    def part(self, inputs):
        buffers = list(inputs.values())
        (context := context_parallel(self.mesh(), buffers=buffers, buffer_seq_dims=[1] * len(buffers))).__enter__()
        try:
            yield dict(inputs)
        finally:
            context.__exit__(None, None, None)  # after an error, torch 2.11's would leave SDPA replaced


class AutoTp(Way):
    def build(self, options):
        split = {"autotp_size": 2, "vocab_parallel_lm_head": "gathered" not in self.case.variant}
        return engine_of(self.model, 2 * (pairs() > 1), options, tensor_parallel=split)

    def weights(self):
        found = [self.engine._replace_module_consolidated_state_dict()]
        dist.broadcast_object_list(found)
        return found[0]


class TpPlan(Native):
    def build(self, options):
        with TemporaryDirectory() as folder:
            with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 would write
                self.model.save_pretrained(folder)
            split = DistributedConfig(tp_size=2, **{"fsdp_size": 2} if pairs() > 1 else {})
            self.model = type(self.model).from_pretrained(folder, distributed_config=split).train()
        liger_dist.apply(self.model, options)
        return self.model


class Zero3(Way):
    """Data parallelism alone, for the count of collectives."""

    def build(self, options):
        return engine_of(self.model, 3, options)


class Fsdp2(Native):
    def build(self, options):
        liger_dist.apply(self.model, options)
        return liger_dist.fsdp.shard(self.model)


EVERY_LEVEL = [Case(level) for level in (*LEVELS, "fit")]
SPLIT_WEIGHTS = [
    Case(variant="tied, odd"),
    Case("layer", "qwen3"),
    Case("mlp", "gemma2", "gathered"),
    Case(variant="packed"),
    Case(variant="alone"),
    Case(variant="alone, read, odd"),
]
WAYS = {
    Zero3: [],
    Fsdp2: [],
    TpPlan: [*EVERY_LEVEL, *SPLIT_WEIGHTS],
    Context: [*EVERY_LEVEL, Case("layer", variant="alone"), Case(variant="lora")],
    AutoTp: [*EVERY_LEVEL, *SPLIT_WEIGHTS, Case(variant="gathered"), Case("layer", variant="gathered, odd")],
    Ulysses: [
        *EVERY_LEVEL,
        *(Case(level, "mistral", "packed") for level in ("lean", "layer")),
        Case(variant="alone, zero2"),
        Case("offload", variant="alone"),
        Case("layer", "qwen3", "lora, packed"),
        Case(variant="checkpointing"),
    ],
}


def reference(case):
    return replace(case, level="lean")


def check_update(way, case, device):
    run = way(case, device, case.options())
    if case.level == "fit" and dist.get_rank() == 1:  # alone, this rank would recompute and the others would not
        tighten(fit_of(run.model), 0, length=None)
    for step in range(STEPS):
        run.step(step)
    builds = way is AutoTp and "read" in case.variant  # its own loss is an autograd function
    assert bool(noted(report_of(run.model), "logits")) == builds, report_of(run.model).notes
    assert len(run.nodes) > 4, run.nodes
    weights, before = run.weights(), start_weights(reference(case))
    for name, right in stock_update(reference(case), device).items():
        assert_close(weights[name].cpu() - before[name], right - before[name], 1e-4, name)


def sent(way, device, options):
    """In the second step."""
    run = way(Case(), device, options)
    run.step(1)
    with Collectives() as seen:
        run.step(1)
    return seen


def check_collectives(way, device):
    """They grow neither with the loss's chunks nor with the MLP's tiles, and a recompute repeats no all-to-all."""
    whole = sent(way, device, {"activations": "mlp"})
    with mock.patch("liger_dist.ops._chunks.largest_chunk", lambda *_: 4):
        pieces = sent(way, device, {"activations": "mlp", "mlp_tile_tokens": 4})
    assert whole.calls and (pieces.calls, pieces.bytes) == (whole.calls, whole.bytes), (pieces.calls, whole.calls)
    if way in (Zero3, Fsdp2):
        stock = sent(way, device, {"enabled": False})
        for ours in (whole, sent(way, device, {"activations": "layer"})):
            assert ours.calls.total() <= stock.calls.total(), (ours.calls, stock.calls)
            assert ours.bytes.total() <= stock.bytes.total(), (ours.bytes, stock.bytes)
    if way in (Ulysses, Context):
        recomputed, stock = (sent(way, device, it) for it in ({"activations": "layer"}, {"enabled": False}))
        for seen in (recomputed, stock):  # ours ask each other for a few flags, by all-reduce
            del seen.calls["allreduce"], seen.bytes["allreduce"]
        assert recomputed.calls <= stock.calls and recomputed.bytes <= stock.bytes, (recomputed.calls, stock.calls)


def check_refusals(way, device):
    if way is Context:
        for case, words in ((Case(variant="packed"), "documents"), (Case(kind="mistral"), "window")):
            with pytest.raises(RuntimeError, match=f"context parallelism cannot .*{words}"):
                way(case, device, {}).step(1)
    if way is Ulysses:
        holes = (torch.arange(LENGTH, device=device) % 12 > 0).long().repeat(2, 1)
        with pytest.raises(RuntimeError, match="pad on the right"):
            way(Case(variant="zero2"), device, {}).step(1, attention_mask=holes)


def main(*names):
    device = start()
    ways = {way: cases for way, cases in WAYS.items() if way.__name__ in names}
    if pairs() > 1:  # the variants have run on two ranks
        ways = {way: [it for it in cases if it in EVERY_LEVEL] for way, cases in ways.items()}
    if TpPlan in ways and Version(transformers.__version__) < Version("5.18"):
        # That release itself refuses an odd vocabulary, and fails to load a model for FSDP and tp_plan together.
        ways[TpPlan] = [it for it in ways[TpPlan] if "odd" not in it.variant]
        ways = {way: cases for way, cases in ways.items() if way is not TpPlan or pairs() == 1}
    if device.type == "cuda":  # DTensor's collectives crash gloo there
        ways = {way: cases for way, cases in ways.items() if not issubclass(way, Native)}
    for cases in ways.values():  # before Ulysses takes the place of SDPA for good
        for case in cases:
            stock_update(reference(case), device)
    for way, cases in ways.items():
        for case in cases:
            print("running", way.__name__, case)
            gc.freeze()
            check_update(way, case, device)
        check_collectives(way, device)
        check_refusals(way, device)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
