"""One rank of `test_training.py`: train each case under each engine, and hold the update against one stock process."""

import gc
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
import torch.distributed as dist

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.fuse.apply import report_of
from tests.compare import error, worst
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.memory.test_tiles import ScaledByToken
from tests.support import batch, noted, tiny, with_lora

STEPS, ACCUMULATION = 2, 2
RECURRENT = ("qwen3_5_text", "jamba")


@dataclass(frozen=True)
class Case:
    kind: str = "llama"
    level: str = "lean"
    variant: str = "plain"

    def __str__(self):
        return f"{self.kind}-{self.level}-{self.variant}"


LORA_FORMS = {
    "saved head": {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]},
    "adapted head": {"target_modules": ["up_proj", "lm_head"]},
    "patterns": {"rank_pattern": {"k_proj": 3}, "use_rslora": True},
    "experts": {
        "target_modules": ["q_proj"],
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    },
}
VARIANTS = ("plain", "lora", "autocast", "lora+autocast", "dropout", "lora+dropout", "checkpointing", "reentrant")
CASES = [
    *(Case(kind) for kind in ("gemma2", "granite", "mixtral")),
    *(Case(kind, variant="frozen trunk") for kind in ("llama", "gemma2")),
    Case("gemma2", "layer"),
    Case("mixtral", "mlp"),
    Case(level="mlp", variant="mlp only"),
    Case(level="mlp", variant="own projection"),
    Case(level="layer", variant="two forwards"),
    Case(variant="zero.Init"),
    Case("qwen3", variant="rank 0 watches"),
    Case("gemma2", "mlp", "rank 0 watches"),
    Case("llama", "keep", "rank 0 watches"),
    Case("phi", variant="rank 0 reads logits"),
    Case("phi", variant="rank 0 repeats"),
    *(Case(level=level, variant=f"lora, {form}") for level in ("lean", "layer") for form in [*LORA_FORMS][:3]),
    *(Case(level=level, variant="uneven") for level in (*LEVELS, "fit")),
    *[Case(level="mlp", variant="qlora")] * bool(find_spec("bitsandbytes")),
    Case(variant="uneven+checkpointing"),
    *(Case(variant=f"uneven+{kind} that stays") for kind in ("checkpointing", "reentrant")),
    Case("qwen3", variant="uneven+lora"),
    Case("qwen3", variant="uneven, no norm"),
    Case("mixtral", "layer", "uneven"),
    Case("qwen3_5_text", variant="uneven, with the config's cache"),
    Case("qwen3_5_text", "layer", "uneven+lora"),
    Case("jamba", variant="uneven"),
    Case("gemma4_text", "layer", "uneven"),
    *(Case("llama", level, "rank 0 pads") for level in ("lean", "layer")),
    *(Case("mixtral", level, "lora, experts") for level in ("lean", "layer")),
    Case("mixtral", variant="rank 0 routes to two"),
    *(Case(level=level, variant=variant) for level in LEVELS for variant in VARIANTS),
]


def build(case):
    if case.variant == "qlora":
        from tests.layers.test_four_bit import quantised

        return with_lora(quantised(bnb_4bit_quant_storage=torch.float32), r=2)
    settings = {"attention_dropout": 0.2} if "dropout" in case.variant else {}
    model = tiny(case.kind, **{"attn_implementation": "eager"} if case.variant == "rank 0 pads" else settings)
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # at 1.4, their last bit is more than the error that is allowed
            weight.data /= 100
    if "lora" in case.variant:
        form = LORA_FORMS.get(case.variant.removeprefix("lora, "), {})
        return with_lora(model, r=2, lora_alpha=2, lora_dropout=0.2 * ("dropout" in case.variant), **form)
    if case.variant == "own projection":  # which is probed while the engine has its weights
        model.model.layers[1].mlp.up_proj.__class__ = ScaledByToken
    if case.variant == "frozen trunk":
        model.requires_grad_(False).lm_head.requires_grad_(True)
    if case.variant == "mlp only":  # the first trained module's input needs no gradient
        model.requires_grad_(False).model.layers[0].mlp.requires_grad_(True)
    return model


def micro_batch(step, micro, rank, device):
    """The ranks differ in length and in their number of tiles, and in the first step one has no labels."""
    inputs = batch(2, 19 - 12 * rank + micro, 100 * step + 10 * micro + rank, device)
    if step == 0 and rank == 1:
        inputs["labels"].fill_(-100)
    return inputs


def made_uneven(inputs, step, micro, rank):
    """One rank drops padding, once all that it has, while the other has packed rows or a full rectangle."""
    rows, length = inputs["labels"].shape
    places = torch.arange(length, device=inputs["labels"].device).expand(rows, length)
    if rank == micro == 1 - step:
        return inputs
    if rank != micro:
        return inputs | {"position_ids": places % 5}
    real = (places >= places.new_tensor([[0], [4]])) & bool(step)
    return inputs | {"attention_mask": real.long(), "labels": inputs["labels"].masked_fill(~real, -100)}


@cache
def counted_tokens(step):
    everything = [micro_batch(step, m, r, "cpu") for m in range(ACCUMULATION) for r in range(dist.get_world_size())]
    return sum((inputs["labels"][:, 1:] >= 0).sum() for inputs in everything)


def loss_of(model, case, step, micro, rank, device):
    """This micro-batch's share of the mean over all tokens of the step."""
    inputs = micro_batch(step, micro, rank, device) | {"num_items_in_batch": counted_tokens(step), "use_cache": False}
    # Its tokens are all alike, so two experts get none. On a lone rank not in all batches, or q and k get no gradient.
    if case.variant == "rank 0 routes to two" and rank == 0 and (micro == 0 or dist.get_world_size() > 1):
        inputs["input_ids"].fill_(7)
    if "uneven" in case.variant:
        inputs = made_uneven(inputs, step, micro, rank)
    if case.variant == "rank 0 pads" and rank == 0:  # only its attention gets the padding, and takes a node more
        inputs["attention_mask"] = torch.ones_like(inputs["labels"]).tril(12)
        inputs["labels"].masked_fill_(inputs["attention_mask"] == 0, -100)
    if "config's cache" in case.variant:  # which no engine may read, since that would run the layers again
        del inputs["use_cache"]
    if case.variant == "rank 0 reads logits" and rank == 0:
        inputs["skip_logits"] = False
    torch.manual_seed(100 * step + 10 * micro + rank)
    with torch.autocast(device.type, torch.bfloat16, enabled="autocast" in case.variant):
        return sum(model(**inputs).loss for _ in range(1 + (case.variant == "two forwards")))


def stock_update(case, device):
    model = build(case).to(device)
    # Our masks are not PEFT's, and stock lets documents mix in recurrent layers.
    if case.variant == "lora+dropout" or case.kind in RECURRENT:
        liger_dist.apply(model, activations="keep")
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for step in range(STEPS):
        for micro in range(ACCUMULATION):
            for rank in range(dist.get_world_size()):
                loss_of(model, case, step, micro, rank, device).backward()
        optimizer.step()
        optimizer.zero_grad()
    return update(case, dict(model.named_parameters()))


@cache
def first_weights(kind, variant):
    """Not the packed ones, whose bits are no numbers."""
    named = build(Case(kind, variant=variant)).named_parameters()
    return {name: weight.detach().cpu() for name, weight in named if not hasattr(weight, "quant_state")}


def update(case, weights):
    return {
        name: weights[name].detach().cpu() - start for name, start in first_weights(case.kind, case.variant).items()
    }


def our_update(engine_name, case, device):
    model = build(case)
    if case.variant.endswith(("checkpointing", "reentrant")):
        model.gradient_checkpointing_enable({"use_reentrant": case.variant == "reentrant"})
    if case.variant == "zero.Init" and engine_name == "zero3":
        import deepspeed

        deepspeed.zero.Init(module=model.to(device), dtype=torch.float32)
    options = {"activations": case.level, "mlp_tile_tokens": 16}
    if case.variant.endswith("that stays"):  # since it has options of its own, and no level is asked for
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in case.variant, "preserve_rng_state": True})
        del options["activations"]
    if case.variant == "rank 0 repeats" and dist.get_rank() == 0:  # as `fit` may choose
        options["activations"] = "layer"
    options |= {"norm": "no norm" not in case.variant, "loss_scratch_mib": 0.005}
    # A hook and eager attention are meant to cost a fast path. In the other cases `strict` shows that nothing does.
    strict = case.variant not in ("rank 0 watches", "rank 0 pads")
    engine = Engine(engine_name, model, device, options | {"strict": strict}, ACCUMULATION)
    if case.variant == "rank 0 watches" and dist.get_rank() == 0:  # as a logger does
        for module in model.model.layers[0].modules():
            module.register_forward_hook(lambda *_: None)
    for step in range(STEPS):
        for micro in range(ACCUMULATION):
            loss = loss_of(engine.model, case, step, micro, dist.get_rank(), device)
            engine.backward_and_step(loss * dist.get_world_size())
    assert case.variant != "own projection" or "not in tiles" not in str(report_of(model)), report_of(model)
    if "lora" in case.variant and case.kind not in RECURRENT:
        assert re.search(r"2 x \w+ runs \w+( and \w+ fused$| fused, .* experts$)", str(report_of(model)), re.M), (
            report_of(model)
        )
    assert not noted(report_of(model), "lm_head"), report_of(model)
    assert case.variant != "rank 0 pads" or not noted(report_of(model), "unpad"), report_of(model)
    # ZeRO-3 ties a weight that is read outside its module to the caller, and then holds it whole for all of that call.
    head = id(next(model.get_output_embeddings().parameters())) if engine_name == "zero3" else None
    assert not any(head in vars(module).get("_external_params", ()) for module in model.modules())
    return update(case, engine.weights())


def main(output, *engines):
    device, results, updates = start(), {}, {}

    def stock(case):
        key = Case(case.kind, variant=case.variant)
        return updates.get(key) or updates.setdefault(key, stock_update(case, device))

    for engine in engines:
        for case in (case for case in CASES if os.environ.get("CASES", "") in str(case)):
            print("running", engine, case)
            gc.freeze()  # DeepSpeed collects garbage often, and would walk all imports and earlier engines each time
            ours = our_update(engine, case, device)
            if dist.get_rank() == 0 and "autocast" in case.variant:
                exact = stock(Case(variant=case.variant.replace("autocast", "").rstrip("+") or "plain"))
                flat = [torch.cat([t.flatten() for t in each.values()]) for each in (ours, stock(case), exact)]
                results[f"{engine} {case}"] = error(flat[0], flat[2]), 1.5 * error(flat[1], flat[2])
            elif dist.get_rank() == 0:
                errors = (error(ours[name], right) for name, right in stock(case).items())
                results[f"{engine} {case}"] = worst(errors), 1e-4
    finish(results, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
