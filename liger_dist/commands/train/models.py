"""Load a model for training, and write it back in a form that `from_pretrained` opens."""

from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from liger_dist._internals.modules import whole_shape
from liger_dist.commands.train.job import Job


def load(job: Job, dtype: torch.dtype, teacher: bool = False) -> Any:
    """The model as it is before training, the same on every rank and in every launch."""
    transformers.logging.disable_progress_bar()
    options = job.options
    torch.manual_seed(options.seed)
    if options.random_init and not teacher:
        config = AutoConfig.from_pretrained(options.model)
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(options.teacher if teacher else options.model, dtype=dtype)


def with_adapters(job: Job, model: Any, in_fp32: bool) -> Any:
    if not job.options.lora:
        return model
    from peft import LoraConfig, get_peft_model

    rank = job.options.lora_rank or 16
    torch.manual_seed(job.options.seed)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, config, autocast_adapter_dtype=in_fp32)


def parameter_groups(job: Job, model: nn.Module) -> list[dict[str, Any]]:
    """Weight decay goes to matrices, and not to norms and biases."""
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            matrix = len(whole_shape(parameter)) > 1
            groups.setdefault(job.recipe.weight_decay if matrix else 0.0, []).append(parameter)
    return [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]


def export(job: Job, trained: Any, weights: dict[str, Tensor], path: Path) -> None:
    """Save through a fresh, stock model: the trained one is sharded, and FSDP2 has renamed its class."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(trained.config, dtype=job.recipe.dtype)
        model = with_adapters(job, model, in_fp32=False)
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    if job.options.lora:
        model.save_pretrained(path / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    for parameter in model.parameters():
        if job.recipe.engine == "fsdp2":  # it hands over its master weights
            parameter.data = parameter.data.to(job.recipe.dtype)
    model.save_pretrained(path)
    # Written as it came. `save_pretrained` refuses some that `from_pretrained` accepts, which would lose the run.
    trained.generation_config.to_json_file(path / "generation_config.json", use_diff=True)
    tokenizer = AutoTokenizer.from_pretrained(job.options.model)
    tokenizer.chat_template = job.chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(path)
