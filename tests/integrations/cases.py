"""What a user's scripts do with Trainer, Accelerate, PEFT and TRL. It runs with and without us."""

import contextlib
import copy
import gc
import io
import json
import os
import re
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.integrations import shim
from tests.leaving import leave

ROOT = Path(__file__).parents[2]
TRAINER = [
    *(f"{engine} plain" for engine in ("zero2", "zero3", "fsdp1", "fsdp2")),
    *(f"{engine} {variant}" for engine in ("zero3", "fsdp1", "fsdp2") for variant in ("lora", "bf16", "smoothing")),
    *("zero3 checkpointing", "fsdp2 checkpointing", "zero3 liger", "fsdp2 liger", "zero2 lora+smoothing"),
    *("zero3 loss_func", "zero2 liger+loss_func", "zero3 reader", "zero2 subclass", "ddp bf16"),
]
TRL = ["zero3 trl", "fsdp1 trl", "fsdp2 trl", "zero2 trl+lora", "zero2 trl+liger", "zero2 trl+smoothing"]
EXAMPLES = [
    *("zero3 with_trainer", "fsdp2 with_trainer", "zero3 with_lora", "zero3 with_trl", "fsdp2 with_fsdp"),
    *(f"{engine} with_accelerate" for engine in ("zero3", "fsdp1", "fsdp2")),
    *(f"{name} with_deepspeed" for name in ("zero2", "zero3", "zero3_offload")),
]


def available(case):
    needs = [name for word, name in (("trl", "trl"), ("trl", "datasets"), ("lora", "peft")) if word in case]
    # As the one rank on a GPU FSDP1 doesn't shard, and then fails on this case with or without us.
    return all(map(find_spec, needs)) and not (case == "fsdp1 lora" and torch.cuda.is_available())


def engine_arguments(engine):
    if engine.startswith("zero"):
        config = json.loads((ROOT / "configs/zero3_auto.json").read_text())
        config["zero_optimization"] |= {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "torch_adam": True}}
        return {"deepspeed": config | {"liger_dist": {"activations": "mlp"}}}
    if engine == "ddp":
        return {"ddp_find_unused_parameters": False}
    return {"fsdp": True, "fsdp_config": {"version": int(engine[-1]), "sync_module_states": False}}


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 200, (count, 12), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.3, -100)
    return [{"input_ids": row.tolist(), "labels": masked.tolist()} for row, masked in zip(ids, labels, strict=True)]


def own_loss(outputs, labels, num_items_in_batch=None):
    loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
    return loss / num_items_in_batch


def trainer_class(variant):
    from transformers import Trainer

    class Reader(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + 0.1 * outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    class Halved(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (outputs.loss / 2, outputs) if return_outputs else outputs.loss / 2

    if "trl" in variant:
        from trl import SFTTrainer

        return SFTTrainer
    return {"reader": Reader, "subclass": Halved}.get(variant, Trainer)


def build_trainer(engine, variant, model_folder, output):
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

    arguments = engine_arguments(engine) | {
        "output_dir": output,
        "max_steps": 3,
        "logging_steps": 1,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,  # else Adam makes a full step of a gradient that is only rounding
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": "bf16" in variant,
        "label_smoothing_factor": 0.2 * ("smoothing" in variant),
        "gradient_checkpointing": "checkpointing" in variant,
        "use_liger_kernel": "liger" in variant and "liger_dist" in sys.modules,
    }
    more = {"train_dataset": rows(24, 0), "eval_dataset": rows(4, 1)}
    if "trl" in variant:
        from datasets import Dataset
        from trl import SFTConfig as TrainingArguments

        more = {name: Dataset.from_list(data) for name, data in more.items()}
        more["processing_class"] = AutoTokenizer.from_pretrained(model_folder)
    arguments = TrainingArguments(**arguments)
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    assert hasattr(model.lm_head.weight, "ds_id") == (engine == "zero3"), "zero.Init"
    if "lora" in variant:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    if "loss_func" in variant:
        more["compute_loss_func"] = own_loss
    return model, trainer_class(variant)(model, arguments, **more)


def logged(trainer):
    keys = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "eval_loss", "eval_largest_logit")
    return {key: found for key in keys if (found := [row[key] for row in trainer.state.log_history if key in row])}


def train(engine, variant, model_folder, output):
    model, trainer = build_trainer(engine, variant, model_folder, output)
    seen, built = [], {}
    model.register_forward_hook(
        lambda _, __, out: seen.append(type(out.get("logits")) is torch.Tensor and out["logits"].ndim == 3)
    )

    def phase(name, action):
        seen.clear()
        action()
        built[name] = any(seen)

    phase("training", trainer.train)
    phase("loss only", trainer.evaluate)
    trainer.compute_metrics = lambda predictions: {"largest_logit": predictions.predictions.max(-1).mean().item()}
    phase("metrics", trainer.evaluate)
    trainer.save_model()
    result = {"numbers": logged(trainer), "logits": built}
    model.eval()
    prompt = torch.tensor([[5, 6, 7]], device=trainer.args.device)
    if engine != "fsdp1":  # which can't generate, with or without us
        result["generated"] = model.generate(input_ids=prompt, max_new_tokens=3, min_new_tokens=3).tolist()
    if engine == "ddp":  # Accelerate has wrapped the forward in autocast
        twin = copy.deepcopy(model)
        twin.lm_head.weight.data.zero_()
        bare = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        result["numbers"]["unwrapped loss"] = [each.train()(prompt, labels=prompt).loss.item() for each in (bare, twin)]
    return result


def example(engine, name, model_folder, output):
    arguments = ["--steps", 3]
    if name in ("with_trainer", "with_lora", "with_trl"):
        arguments = ["--max_steps=3", "--logging_steps=1", "--per_device_train_batch_size=1", "--bf16=False"]
        arguments += ["--output_dir", output, "--save_strategy=no", "--disable_tqdm=True", "--learning_rate=1e-3"]
        arguments += ["--deepspeed", ROOT / "configs/zero3_auto.json"] if engine == "zero3" else ["--fsdp"]
    elif name == "with_deepspeed":
        arguments += ["--config", ROOT / f"configs/{engine}.json"]
    elif name == "with_accelerate" and engine == "zero3":
        os.environ["ACCELERATE_USE_DEEPSPEED"] = os.environ["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = "true"
        os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(ROOT / "configs/zero3_auto.json")
    elif name == "with_accelerate":
        os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": engine[-1], "FSDP_USE_ORIG_PARAMS": "true"}
        os.environ["FSDP_AUTO_WRAP_POLICY"] = "TRANSFORMER_BASED_WRAP"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        names = shim.run(ROOT / f"examples/{name}.py", "--model", model_folder, *arguments)
    if "trainer" in names:
        return {"numbers": logged(names["trainer"])}
    return {"numbers": {"loss": list(map(float, re.findall(r"step \d+ loss (\S+)", printed.getvalue())))}}


@contextlib.contextmanager
def as_a_fresh_process():
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    before = dict(os.environ)
    gc.freeze()  # DeepSpeed collects often, and would walk all that has been imported
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    os.environ.clear()
    os.environ.update(before)


class Tee(io.StringIO):
    def write(self, text):
        sys.__stderr__.write(text)
        return super().write(text)


def main(model_folder, folder, *cases):
    shim.install()
    results = {}
    for case in cases:
        engine, variant = case.split()
        print("running", case, flush=True)
        run = example if variant.startswith("with_") else train
        with as_a_fresh_process(), contextlib.redirect_stderr(Tee()) as said:
            try:
                results[case] = run(engine, variant, model_folder, f"{folder}/{case}")
            except Exception:  # the other cases still tell us something
                results[case] = {"error": traceback.format_exc()}
        results[case]["said"] = said.getvalue()
        Path(folder, f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    leave()


if __name__ == "__main__":
    main(*sys.argv[1:])
