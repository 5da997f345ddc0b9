"""A step or two of each trainer's own code, on the model and the data in `folder`. `liger` sets its flag for Liger."""

import json
import os
import runpy
import shutil
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from tests.support import padded

_TRAINER = {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "output_dir": "output", "seed": 0}


def _command(module, *arguments):
    shutil.rmtree("output", ignore_errors=True)
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _config(path, **values):
    path.write_text(json.dumps(values))  # which is YAML too
    return path


def _import_with(module, **absent):
    """`absent` stands in for packages that come only for a GPU, while the one module that needs them is imported."""
    sys.modules.update(absent)
    import_module(module)
    for name in absent:
        del sys.modules[name]


def llama_factory(folder, liger):
    _import_with("llamafactory.data.mm_plugin", torchaudio=mock.Mock(__spec__=None))
    columns = {"prompt": "prompt", "query": None, "response": "chosen"}
    pairs = {"ranking": True, "columns": columns | {"chosen": "chosen", "rejected": "rejected"}}
    datasets = {"sft": {"columns": columns}, "dpo": pairs}
    _config(folder / "dataset_info.json", **{name: it | {"file_name": "rows.jsonl"} for name, it in datasets.items()})
    usual = _TRAINER | {"model_name_or_path": "model", "dataset_dir": ".", "template": "default", "do_train": True}
    usual |= {"per_device_train_batch_size": 4, "report_to": "none", "overwrite_output_dir": True}
    for stage, more in (
        ("sft", {"finetuning_type": "full"}),
        ("sft", {"finetuning_type": "lora", "neat_packing": True, "cutoff_len": 64}),
        ("dpo", {"finetuning_type": "lora"}),
    ):
        settings = usual | more | {"stage": stage, "dataset": stage, "enable_liger_kernel": liger}
        _command("llamafactory.launcher", _config(folder / "job.yaml", **settings))


def ms_swift(folder, liger):
    usual = _TRAINER | {"model": "model", "model_type": "llama", "template": "default", "check_model": False}
    usual |= {"dataset": "rows.jsonl", "torch_dtype": "float32", "per_device_train_batch_size": 4, "use_hf": True}
    usual |= {"gradient_accumulation_steps": 1, "dataloader_num_workers": 0, "report_to": "none", "lora_dropout": 0}
    columns = {"prompt": "query", "chosen": "response", "rejected": "rejected_response"}
    usual |= {"use_liger_kernel": liger, "columns": json.dumps(columns), "bf16": False, "fp16": False}
    for command, more in (
        ("sft", {"tuner_type": "full", "use_logits_to_keep": False}),
        ("sft", {"tuner_type": "lora"}),  # it keeps the last logits
        ("sft", {"tuner_type": "lora", "per_device_train_batch_size": 1}),  # it picks them with a mask
        ("rlhf", {"tuner_type": "lora", "rlhf_type": "dpo"}),
    ):
        _command(f"swift.cli.{command}", *(it for name, value in (usual | more).items() for it in (f"--{name}", value)))


def _axolotl_settings(liger):
    fields = {"field_instruction": "prompt", "field_output": "chosen", "format": "{instruction}"}
    settings = _TRAINER | {"base_model": "model", "datasets": [{"path": "rows.jsonl", "type": fields}]}
    settings |= {"sequence_len": 64, "micro_batch_size": 4, "gradient_accumulation_steps": 1, "learning_rate": 1e-4}
    settings |= {"bf16": False, "attn_implementation": "sdpa", "dataset_num_proc": 1, "optimizer": "adamw_torch"}
    if liger:
        flags = "rope", "rms_norm", "glu_activation", "fused_linear_cross_entropy"
        settings |= {"plugins": ["axolotl.integrations.liger.LigerPlugin"]} | {f"liger_{it}": True for it in flags}
    return settings


def axolotl(folder, liger):
    for more in ({}, {"sample_packing": True, "micro_batch_size": 2, "gradient_checkpointing": True}):
        _command("axolotl.cli.train", _config(folder / "job.yaml", **_axolotl_settings(liger) | more))


def axolotl_distilling(folder, liger):
    settings, rows = _axolotl_settings(liger), map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    teacher = {"target_token_ids": [[3, 4, 5], [6, 7, 8]], "logprobs": [[-1.0, -2.0, -3.0]] * 2}  # of the last tokens
    chats = (
        {"messages": [{"role": "user", "content": it["prompt"]}, {"role": "assistant", "content": it["chosen"]}]}
        for it in rows
    )
    (folder / "chats.jsonl").write_text("\n".join(json.dumps(it | teacher) for it in chats))
    data = {"path": "chats.jsonl", "type": "axolotl.integrations.kd.chat_template", "field_messages": "messages"}
    distilling = {"kd_trainer": True, "kd_ce_alpha": 0.5, "kd_alpha": 0.5, "kd_temperature": 1.0, "datasets": [data]}
    distilling |= {"plugins": [*settings.get("plugins", ()), "axolotl.integrations.kd.KDPlugin"], "sequence_len": 256}
    _command("axolotl.cli.train", _config(folder / "job.yaml", **settings | distilling))


def axolotl_compiled(folder, liger):
    settings = _axolotl_settings(liger) | {"torch_compile": True}
    if liger:
        settings["liger_kernel_impl"] = os.environ["LIGER_KERNEL_IMPL"] = "cutile"
        import_module("liger_kernel.ops")  # as Axolotl's own kernels do. It then checks which back end is loaded.
    _command("axolotl.cli.train", _config(folder / "job.yaml", **settings))


def lightning(folder, liger):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(folder / "model").train()

        def configure_model(self):
            if self.device_mesh is not None:
                for unit in (*self.model.model.layers, self.model):
                    fully_shard(unit, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    rank = int(os.environ["RANK"])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for strategy in ("ddp", ModelParallelStrategy(2, 1)):
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
        trainer.fit(Module(), iter([padded([11, 4], seed=rank + seed) for seed in (0, 2)]))


def _rollouts(seed):
    """Three answers to a prompt of five tokens, and their advantages."""
    generator = torch.Generator().manual_seed(seed)
    prompt, *answers = (torch.randint(3, 100, (length,), generator=generator) for length in (5, 7, 2, 4))
    return [torch.cat((prompt, it)) for it in answers], torch.randn(3, 1, generator=generator)


def _attend_by_positions(q, k, v, *_, position_ids, softmax_scale, **__):
    """In place of FlashAttention, on one packed row."""
    documents = (position_ids[0] == 0).cumsum(0)
    mask, heads_first = (documents[:, None] == documents).tril(), (it.transpose(1, 2) for it in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def verl(folder, liger):
    from verl.plugin.platform import platform_cuda, set_platform

    class Cpu(platform_cuda.PlatformCUDA):
        device_name, device_module = "cpu", torch.cpu

        def current_device(self):
            return "cpu"

    set_platform(Cpu())
    from verl.models.transformers import monkey_patch
    from verl.trainer.config import CheckpointConfig
    from verl.utils.tensordict_utils import get_tensordict
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    dist.init_process_group("gloo")
    monkey_patch._flash_attention_forward = _attend_by_positions

    def loss(model_output, **_):
        logprobs, entropy = (model_output[name].to_padded_tensor(0)[:, 4:] for name in ("log_probs", "entropy"))
        return (logprobs * advantages - 0.1 * entropy).mean(), {}

    # This replaces the forward of the class for good, so it comes last.
    own_head = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "liger" if liger else "torch"}}
    for more, ulysses in (({}, 1), ({"use_remove_padding": False, "lora_rank": 4}, 1), ({}, 2), (own_head, 1)):
        torch.manual_seed(0)
        rows, advantages = _rollouts(dist.get_rank() // ulysses)
        columns = {"input_ids": rows, "position_ids": [torch.arange(len(it)) for it in rows]}
        columns["loss_mask"] = [it >= 5 for it in columns["position_ids"]]
        columns = {name: torch.nested.nested_tensor(it, layout=torch.jagged) for name, it in columns.items()}
        usual = {"use_liger": liger, "use_fused_kernels": False, "override_config": {"attn_implementation": "sdpa"}}
        model = HFModelConfig(path=str(folder / "model"), **usual | more)
        sharding = FSDPEngineConfig(
            strategy="fsdp2", mixed_precision={"param_dtype": "fp32"}, ulysses_sequence_parallel_size=ulysses
        )
        optimizer = FSDPOptimizerConfig(total_training_steps=1, clip_grad=1e9)
        (engine := FSDPEngineWithLMHead(model, sharding, optimizer, CheckpointConfig())).initialize()
        if ulysses > 1:  # its exchange lies beneath transformers' call of FlashAttention
            engine.module.config._attn_implementation = "flash_attention_2"
        settings = {name: model[name] for name in ("use_remove_padding", "use_fused_kernels")}
        settings |= {"temperature": 0.7, "calculate_entropy": True, "use_dynamic_bsz": False}
        with engine.train_mode():
            engine.train_batch(get_tensordict(columns, settings | {"micro_batch_size_per_gpu": 3}), loss)


def openrlhf(folder, liger):
    import deepspeed
    import einops
    from transformers import modeling_flash_attention_utils as flash

    from liger_dist._internals.engines import skip_cpu_all_reduce

    padding = {"pad_input": flash._pad_input, "unpad_input": flash._unpad_input, "rearrange": einops.rearrange}
    absent = {"bert_padding": SimpleNamespace(**padding, index_first_axis=lambda x, index: x[index])}
    absent["utils.distributed"] = mock.Mock()
    _import_with("openrlhf.models.ring_attn_utils", **{f"flash_attn.{name}": it for name, it in absent.items()})
    from openrlhf.models import Actor, PolicyLoss
    from openrlhf.utils.deepspeed.deepspeed_utils import get_train_ds_config

    skip_cpu_all_reduce(deepspeed)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    rows, advantages = _rollouts(dist.get_rank())
    sequences = F.pad(torch.nn.utils.rnn.pad_sequence(rows, True), (2, 0))
    for more in ({"packing_samples": True}, {"lora_rank": 4, "target_modules": "all-linear"}):
        torch.manual_seed(0)
        actor = Actor(str(folder / "model"), "sdpa", temperature=0.7, use_liger_kernel=liger, **more).float().train()
        actor.gradient_checkpointing_enable({"use_reentrant": "lora_rank" in more})  # as stock's ZeRO-3 needs it
        config = get_train_ds_config(False, False, 3, "fp32", max_norm=0, zpg=1)
        config |= {"train_micro_batch_size_per_gpu": 3, "zero_allow_untested_optimizer": True}
        optimizer = torch.optim.SGD([it for it in actor.parameters() if it.requires_grad], 0.1)
        actor.model = deepspeed.initialize(model=actor.model, optimizer=optimizer, config=config)[0]
        attended, answers = (sequences > 0).long(), (sequences > 0)[:, 7:]
        logprobs, output = actor(sequences, answers, attended, return_output=True, return_entropy=True)
        policy = PolicyLoss()(logprobs, logprobs.detach(), advantages.expand_as(logprobs), answers)[0]
        actor.model.backward(policy - 0.1 * output.entropy[:, 6:][answers].mean())
        actor.model.step()
