"""One of two ranks, whose batches make the model call different modules, or whose script reads the padding."""

import io
import re
from contextlib import nullcontext, redirect_stderr
from copy import deepcopy
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import CONFIG_MAPPING

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.report import fused_layers
from tests import families
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.support import batch, gradients_of, noted, packed, padded, tiny, with_lora


def check_steps(name, build, losses, options=None):
    """`losses` has, for each step, a function of the model and the rank. The weights end as in one stock process."""
    right, engine = build(), Engine(name, build(), device, options)
    optimizer = torch.optim.SGD(right.parameters(), LEARNING_RATE)
    for loss in losses:
        sum(loss(right, each) / 2 for each in range(2)).backward()
        optimizer.step(), optimizer.zero_grad()
        engine.backward_and_step(loss(engine.model, rank))
    weights = engine.weights()
    for key, wanted in right.named_parameters():
        assert_close(weights[key], wanted, 1e-4, f"{name}: {key}")
    return engine


def check_images_on_one_rank():
    def with_images_on(ranks):
        def loss(model, rank):
            inputs, ids = families.batch(example, seed=rank), batch(seed=rank)["input_ids"] % 80
            return model(
                **inputs if rank in ranks else {"input_ids": ids, "labels": ids, "token_type_ids": 0 * ids}
            ).loss

        return loss

    def build(frozen):
        model = families.build("gemma3")
        for part in frozen:
            model.model.get_submodule(part).requires_grad_(False)
        return model

    example, steps = build(()), [with_images_on(it) for it in ([0], [], [1], [0, 1])]
    for name in ("fsdp1 with the original parameters", "fsdp2", "zero2"):
        check_steps(name, lambda: build(("vision_tower", "multi_modal_projector")), steps)
    for name in ("fsdp1", "fsdp2"):
        check_steps(name, lambda: build(()), steps, {"activations": "fit"})

    def adapted():
        return with_lora(build(()), target_modules=["q_proj"])

    check_steps("fsdp1 with the original parameters", adapted, steps)
    engine = check_steps("fsdp1", adapted, [steps[3], steps[1]])
    with pytest.raises(RuntimeError, match=r"only some ranks have images.*use_orig_params=True"):
        steps[0](engine.model, rank)
    model = liger_dist.fsdp.shard(build(()))
    with_images_on([])(model, rank).backward()
    assert all(it.grad is None for it in model.model.vision_tower.parameters())  # or weight decay would shrink it


def check_documents_as_rows(name):
    """Rank 0 has documents of three sizes, and rank 1 has one. The reference gets them as rows."""

    def loss(model, rank):
        inputs = packed(lengths := [[9, 2, 5], [16]][rank], seed=rank)
        inputs["labels"][inputs["position_ids"] == 0] = -100
        if report_of(model):
            return model(**inputs).loss
        ids, labels = (inputs[key][0].split(lengths) for key in ("input_ids", "labels"))
        return model(input_ids=pad_sequence(ids, True), labels=pad_sequence(labels, True, -100)).loss

    if "qwen4_text" in CONFIG_MAPPING:
        check_steps(name, lambda: deepcopy(_qwen4()), [loss] * 2)


@cache
def _qwen4():
    return families.build("qwen4_text", num_hidden_layers=2, layer_types=["linear_attention", "indexed_attention"])


def check_adapters_sharded_apart():
    """One rank has a hook, and so runs PEFT's own code. The collectives must still pair up."""
    for level, targets, hooked in (("lean", "all-linear", 0), ("layer", "all-linear", 1), ("lean", ["down_proj"], 1)):
        right, model = (with_lora(tiny(), target_modules=targets) for _ in range(2))
        wanted = gradients_of(right, sum(right(**padded([11, 4], seed=it)).loss / 2 for it in range(2)))
        report, layers = liger_dist.apply(model, activations=level), model.get_base_model().model.layers
        for unit in (
            *(it for key, it in model.named_modules() if re.search(r"lora_[AB]\.default$", key)),
            *layers,
            model,
        ):
            fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
        for module in (layers[0].self_attn, layers[0].mlp) if rank == hooked else ():
            module.register_forward_hook(lambda *_: None)
        model(**padded([11, 4], seed=rank)).loss.backward()
        for key, parameter in model.named_parameters():
            assert not parameter.requires_grad or not assert_close(parameter.grad.full_tensor(), wanted[key], 1e-4, key)
        assert fused_layers(report) == (2 - (rank == hooked), 2)


def check_router_logits(name):
    """Only rank 0 has padding."""

    def loss(weight):
        def of(model, rank):
            output = model(**padded([11, 4 + 7 * rank], seed=rank), output_router_logits=True)
            return output.loss + (
                weight and weight * sum(it.logsumexp(-1).square().mean() for it in output.router_logits)
            )

        return of

    engine = check_steps(name, lambda: tiny("mixtral"), [loss(0.1)] * 2)
    assert bool(noted(report_of(engine.model), "router_logits")) == (rank == 0)
    late = [loss(0), loss(0), loss(0.1)]  # one that starts later can be given a second run only with whole weights
    engine = check_steps(name, lambda: tiny("mixtral"), late if name == "zero2" else late[:2], {"strict": True})
    if name != "zero2":
        assert not noted(report_of(engine.model), "unpad")
        with pytest.raises(RuntimeError, match=r'sharded.*"unpad": false') if rank == 0 else nullcontext():
            late[2](engine.model, rank)


def check_the_rank_that_fails_under_strict_says_so_at_once():
    """The other cannot know, and rank 0 is not the one. ZeRO-2's forward has no collective, so here both go on."""
    engine, failure = Engine("zero2", tiny(), device, {"strict": True}), pytest.raises(RuntimeError, match="cache")
    with redirect_stderr(io.StringIO()) as said, failure if rank == 1 else nullcontext():
        engine.model(**padded([11, 11 - 7 * rank]), use_cache=True)
    assert bool(re.search(r'on rank 1, "strict".*\n.*"unpad": false', said.getvalue())) == (rank == 1)


def check_ddp_that_clones_its_outputs():
    def loss(model, seed):
        output = model(**padded([11, 4], seed=seed), output_router_logits=True)
        return output.loss + output.router_logits[1].square().mean()

    right, model = tiny("mixtral"), tiny("mixtral")
    liger_dist.apply(model)
    wanted = gradients_of(right, (loss(right, 0) + loss(right, 1)) / 2)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    found = gradients_of(model, loss(wrapped, rank))
    for key in wanted.keys() - {"loss"}:
        assert_close(found[key], wanted[key], 1e-4, key)


def check_a_second_backward_under_fsdp1_raises_as_in_stock():
    loss = Engine("fsdp1", tiny(), device).model(**batch()).loss
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="FSDP1 has freed"):
        loss.backward()


def check_apply_before_deepspeeds_own_initialize():
    import deepspeed

    def build(model, **entry):
        zero = {"stage": 3, "reduce_bucket_size": 100}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **entry}
        return deepspeed.initialize(model=model, config=config)[0]

    liger_dist.apply(plain := tiny()), liger_dist.apply(chosen := tiny(), activations="mlp")
    for model, level in ((plain, "layer"), (chosen, "mlp")):
        report = report_of(build(model, liger_dist={"activations": "layer"}))
        assert report.activations == level and noted(report, "reduce_bucket_size")
    assert report_of(build(tiny(), liger_dist=True)) is None


if __name__ == "__main__":
    device, rank = start(), dist.get_rank()
    check_ddp_that_clones_its_outputs()
    check_images_on_one_rank()
    check_adapters_sharded_apart()
    check_a_second_backward_under_fsdp1_raises_as_in_stock()
    check_the_rank_that_fails_under_strict_says_so_at_once()
    for engine_name in ("fsdp1", "fsdp2", "zero2", "zero3"):  # ZeRO-3 replaces `F.linear` for good
        check_documents_as_rows(engine_name)
        check_router_logits(engine_name)
    check_apply_before_deepspeeds_own_initialize()
    finish()
