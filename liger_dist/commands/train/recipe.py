"""Settle the engine's settings: a flag that was given wins, then the DeepSpeed JSON, then the default."""

import copy
import math
from typing import Any

import torch

from liger_dist.commands.train.job import Recipe
from liger_dist.commands.train.options import Options
from liger_dist.config import Config, entry_for
from liger_dist.engines.deepspeed_json import DeepSpeedJson

# With these, ranks don't simply share a batch, or a checkpoint is still being written when its call returns.
_UNSUPPORTED = (
    "tensor_parallel",
    "sequence_parallel_size",
    "expert_parallel",
    "pipeline",
    "elasticity",
    "managed_gradient_accumulation",
    "checkpoint.writer",
    "checkpoint.load_universal",
    "checkpoint.use_node_local_storage",
)


def local_ranks(options: Options) -> int:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    wanted = options.nproc_per_node or gpus or 1
    if gpus and wanted > gpus:
        raise ValueError(
            f"--nproc-per-node {wanted} needs a GPU for each rank, and {gpus} can be seen here; "
            'ask for fewer, or set CUDA_VISIBLE_DEVICES="" to train on the CPU'
        )
    return wanted


def read_file(options: Options) -> DeepSpeedJson:
    """The user's DeepSpeed JSON, or an empty one."""
    file = DeepSpeedJson(options.config or {})
    for key in _UNSUPPORTED:
        if file.get(key):
            raise ValueError(f'{options.config}: `liger-dist train` does not support "{key}"; remove it')
    return file


def settle(options: Options, file: DeepSpeedJson) -> Recipe:
    def number(flag: float | None, key: str, default: float) -> float:
        written = file.number(key, float, default)
        return written if flag is None else flag

    ranks = local_ranks(options) * options.nnodes
    micro = file.number("train_micro_batch_size_per_gpu", int)
    forwards = file.number("gradient_accumulation_steps", int)
    whole = file.number("train_batch_size", int)
    product = (micro or options.micro_batch_size or 1) * (forwards or 1) * ranks
    if micro and forwards and whole not in (None, product) and not options.batch_size:
        raise ValueError(
            f'{options.config}: "train_batch_size" is {whole}, but {ranks} ranks with {forwards} accumulation steps '
            f"of {micro} make {product}; remove one of the three"
        )
    batch = options.batch_size or whole or (product if micro or forwards else 8)
    return Recipe(
        engine=_engine(options, file),
        ranks=ranks,
        precision=options.precision or _precision(file),
        batch_size=batch,
        micro_batch_size=options.micro_batch_size or micro or math.ceil(batch / (ranks * (forwards or 1))),
        lr=number(options.lr, "optimizer.params.lr", 2e-4 if options.lora else 2e-5),
        weight_decay=number(options.weight_decay, "optimizer.params.weight_decay", 0.0),
        max_grad_norm=number(options.max_grad_norm, "gradient_clipping", 1.0),
        fusion=_fusion(options, file),
    )


def deepspeed_config(options: Options, file: DeepSpeedJson, recipe: Recipe, steps: int) -> dict[str, Any] | None:
    """The file with the recipe written into it, and no "auto" left."""
    if recipe.engine == "fsdp2":
        return None
    if recipe.precision == "fp16" and not torch.cuda.is_available():
        raise ValueError("DeepSpeed's fp16 needs a GPU; give --precision fp32 or bf16")
    config = _without_auto(file.values)
    config.pop("train_batch_size", None)
    config.pop("bfloat16", None)
    config |= {
        "train_micro_batch_size_per_gpu": recipe.micro_batch_size,
        "gradient_accumulation_steps": recipe.forwards,
        "gradient_clipping": recipe.max_grad_norm,
        "liger_dist": recipe.fusion,
        "zero_force_ds_cpu_optimizer": False,
    }
    zero = _section(options, config, "zero_optimization")
    zero["stage"] = int(recipe.engine.removeprefix("zero"))
    zero.pop("compute_grad_norm", None)  # the norm is how a broken gradient is noticed
    # DeepSpeed's default is ten times this: a standing buffer of 1 GB in bf16, whatever the model's size.
    zero.setdefault("reduce_bucket_size", 50_000_000)
    for precision in ("bf16", "fp16"):
        _section(options, config, precision)["enabled"] = recipe.precision == precision
    if "optimizer" in config:
        optimizer = _section(options, config, "optimizer")
        parameters = _section(options, optimizer, "params")
        parameters["lr"] = recipe.lr
        if options.weight_decay is not None:
            parameters["weight_decay"] = options.weight_decay
        if str(optimizer.get("type")).lower() in ("adam", "adamw") and not torch.cuda.is_available():
            parameters.setdefault("torch_adam", True)  # DeepSpeed's own needs a compiler
    if options.schedule:
        config.pop("scheduler", None)
    if "scheduler" in config:
        parameters = _section(options, _section(options, config, "scheduler"), "params")
        for key, value, flag in (
            ("warmup_max_lr", recipe.lr, options.lr),
            ("warmup_num_steps", options.warmup_steps or 0, options.warmup_steps),
            ("total_num_steps", steps, None),
        ):
            written = file.get("scheduler.params", {}).get(key)
            if written == "auto" or (written is not None and flag is not None):
                parameters[key] = value
    if options.config:
        _validate(options.config, config)
    return config


def _engine(options: Options, file: DeepSpeedJson) -> str:
    stage = file.get("zero_optimization.stage")
    if stage not in (None, 1, 2, 3):
        raise ValueError(f'{options.config}: "zero_optimization.stage" must be 1, 2 or 3, not {stage!r}')
    if stage is not None and options.engine not in (None, f"zero{stage}"):
        raise ValueError(f"--engine {options.engine}, but {options.config} has ZeRO stage {stage}; leave out --engine")
    return options.engine or f"zero{3 if stage is None else int(stage)}"


def _precision(file: DeepSpeedJson) -> str:
    if any(file.halves.values()):
        return "bf16" if file.dtype == torch.bfloat16 else "fp16"
    if file.halves.get(torch.bfloat16) is False or not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _fusion(options: Options, file: DeepSpeedJson) -> dict[str, Any]:
    flags = {
        "enabled": options.fuse,
        "activations": "fit" if options.memory_budget else options.activations,
        "memory_budget": options.memory_budget,
    }
    return entry_for(Config.parse(file.entry, **{key: it for key, it in flags.items() if it is not None}))


def _validate(path: str, config: dict[str, Any]) -> None:
    """Let DeepSpeed object now, and not on every rank after the model has loaded."""
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except Exception as error:  # it asserts, or raises pydantic's errors
        raise ValueError(f"{path}: DeepSpeed refuses it: {error}") from error


def _section(options: Options, parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := parent.setdefault(key, {}), dict):
        raise ValueError(f'{options.config}: "{key}" must be an object, not {section!r}')
    return section


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {key: _without_auto(it) if isinstance(it, dict) else it for key, it in section.items() if it != "auto"}
