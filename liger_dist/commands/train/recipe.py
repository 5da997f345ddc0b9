"""Resolve the engine's settings: a flag that was given wins, then the DeepSpeed JSON, then the default."""

import copy
import inspect
import math
import os
from typing import Any

import torch

from liger_dist.commands.compact import against_compact
from liger_dist.commands.engines import REDUCE_BUCKET, check_engine, is_zero
from liger_dist.commands.train import schedule
from liger_dist.commands.train.job import TrainingRecipe
from liger_dist.commands.train.options import Options
from liger_dist.config import Config, JsonObject, entry_for, nearest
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
_MOST_BYTES, _MOST_DEPTH = 1 << 16, 32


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
    name = options.config
    if name and (os.path.getsize(name) if os.path.isfile(name) else len(name)) > _MOST_BYTES:
        raise ValueError(f"{name[:200]} is larger than {_MOST_BYTES >> 10} KiB; --config takes a DeepSpeed JSON")
    try:
        file = DeepSpeedJson(name or {})
        deep = _depth(file.values) > _MOST_DEPTH
    except RecursionError:
        deep = True
    if deep:
        raise ValueError(f"{name} is nested more than {_MOST_DEPTH} deep; --config takes a DeepSpeed JSON")
    for key in _UNSUPPORTED:
        if file.get(key):
            instead = f", and give --{key.partition('_')[0]}-parallel" * key.startswith(("sequence", "expert"))
            raise ValueError(f'{name}: `liger-dist train` does not support "{key}"; remove it{instead}')
    return file


def _depth(value: object) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


def resolve(
    options: Options, file: DeepSpeedJson, resumed: str | None = None, quantised: bool = False
) -> TrainingRecipe:
    """`resumed` is the engine of the run that goes on, and `quantised` says that the weights are stored so."""

    def number(flag: float | None, key: str, default: float) -> float:
        written = file.number(key, float, default)
        return written if flag is None else flag

    ranks = local_ranks(options) * options.nnodes
    groups, rest = divmod(ranks, options.sequence_parallel)
    if rest:
        raise ValueError(
            f"--sequence-parallel {options.sequence_parallel} must divide the number of ranks, which is {ranks}; "
            "change it, or --nproc-per-node"
        )
    micro = file.number("train_micro_batch_size_per_gpu", int)
    forwards = file.number("gradient_accumulation_steps", int)
    whole = file.number("train_batch_size", int)
    product = (micro or options.micro_batch_size or 1) * (forwards or 1) * groups
    if micro and forwards and whole not in (None, product) and not options.batch_size:
        raise ValueError(
            f'{options.config}: "train_batch_size" is {whole}, but {groups} ranks with {forwards} accumulation steps '
            f"of {micro} make {product}; remove one of the three"
        )
    batch = options.batch_size or whole or (product if micro or forwards else 8)
    recipe = TrainingRecipe(
        engine=_engine(options, file, ranks, resumed, quantised),
        ranks=ranks,
        precision=options.precision or _precision(file),
        batch_size=batch,
        micro_batch_size=options.micro_batch_size or micro or math.ceil(batch / (groups * (forwards or 1))),
        lr=number(options.lr, "optimizer.params.lr", 2e-4 if options.adapted else 2e-5),
        weight_decay=number(options.weight_decay, "optimizer.params.weight_decay", 0.0),
        max_grad_norm=number(options.max_grad_norm, "gradient_clipping", 1.0),
        fusion=_fusion(options, file),
        groups=groups,
        micro_batch_given=bool(options.micro_batch_size or micro),
    )
    if options.expert_parallel > 1:
        _check_split_experts(options, recipe)
    _check_compact(options, recipe, None)
    return recipe


def _check_split_experts(options: Options, recipe: TrainingRecipe) -> None:
    if recipe.precision == "fp16":
        raise ValueError("torch cannot scale the gradients of --expert-parallel for fp16; give --precision bf16")
    if options.adapted and options.fuse is False:
        raise ValueError("PEFT's own code cannot adapt the experts that --expert-parallel splits; leave out --no-fuse")


def _check_compact(options: Options, recipe: TrainingRecipe, zero: JsonObject | None) -> None:
    fused, file = recipe.fusion.get("enabled", True), None if zero is None else DeepSpeedJson(zero)
    if recipe.compact and (reason := against_compact(recipe.dtype, fused, options.adapted, file)):
        raise ValueError(reason)


def deepspeed_config(options: Options, file: DeepSpeedJson, recipe: TrainingRecipe, steps: int) -> JsonObject | None:
    """The file with the recipe written into it, and no "auto" left. None under another engine."""
    if not is_zero(recipe.engine):
        return None
    if recipe.engine == "zero0" and recipe.precision == "fp16":
        raise ValueError(
            f"{options.config}: at ZeRO stage 0, DeepSpeed unscales fp16 gradients wrongly in each step that raises "
            "the loss scale; use stage 1, or --precision bf16"
        )
    if recipe.precision == "fp16" and not torch.cuda.is_available():
        raise ValueError("DeepSpeed's fp16 needs a GPU; give --precision fp32 or bf16")
    config = _without_auto(file.values)
    config.pop("train_batch_size", None)
    config.setdefault("bf16", config.pop("bfloat16", {}))
    if isinstance(config.get("zero_optimization"), bool):  # its old form, which `recipe.engine` has taken in
        del config["zero_optimization"]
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
    zero.setdefault("reduce_bucket_size", REDUCE_BUCKET)
    if recipe.engine == "zero0" and not recipe.max_grad_norm:  # there, DeepSpeed takes the norm only to clip by it
        config["gradient_clipping"] = torch.finfo(torch.float32).max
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
        _check_optimizer(options, config)
    if options.schedule:
        config.pop("scheduler", None)
    if "scheduler" in config:
        _section(options, _section(options, config, "scheduler"), "params")
        config["scheduler"] = schedule.resolved(options, file, recipe.lr, steps)
    if options.config:
        _validate(options.config, config)
    _check_compact(options, recipe, config)
    return config


def _engine(options: Options, file: DeepSpeedJson, ranks: int, resumed: str | None, quantised: bool) -> str:
    named = file.get("zero_optimization.stage") is not None or isinstance(file.get("zero_optimization"), bool)
    stage = int(file.zero.stage) if named else None
    if stage is not None and options.engine not in (None, f"zero{stage}"):
        raise ValueError(f"--engine {options.engine}, but {options.config} has ZeRO stage {stage}; leave out --engine")
    if options.config:
        usual = resumed if resumed and is_zero(resumed) else "zero2" if options.qlora else "zero3"
    elif resumed:
        usual = resumed
    elif options.expert_parallel > 1:
        usual = "fsdp2"
    elif options.compact_optimizer and ranks == 1:  # any engine would hold gathered weights and gradients once more
        usual = "none"
    else:  # Under FSDP2 one rank alone dequantises, and weights that are stored in 4 bits can stay so.
        usual = "fsdp2" if quantised or options.qlora or (options.lora and ranks == 1) else "zero3"
    engine = options.engine or (usual if stage is None else f"zero{stage}")
    if engine == "none" and ranks > 1:
        cause = "--engine none runs" if options.engine else f"{options.output} has --engine none, which runs"
        other = ", or choose zero2, zero3, fsdp1 or fsdp2" * (resumed != "none")
        raise ValueError(f"{cause} as one process, not {ranks}; give --nproc-per-node 1 on one node{other}")
    check_engine(engine, ranks, options.qlora, options.expert_parallel)
    return engine


def _precision(file: DeepSpeedJson) -> str:
    if any(file.half_dtypes.values()):
        return "bf16" if file.dtype == torch.bfloat16 else "fp16"
    off = file.half_dtypes.get(torch.bfloat16) is False or file.get(
        "torch_autocast.enabled"
    )  # which keeps fp32 weights
    if off or not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _fusion(options: Options, file: DeepSpeedJson) -> JsonObject:
    flags = {
        "enabled": options.fuse,
        "activations": "fit" if options.memory_budget else options.activations,
        "memory_budget": options.memory_budget,
        "compact_optimizer": options.compact_optimizer or None,
        "fp8": options.fp8 or None,
    }
    return entry_for(Config.parse(file.entry, **{key: it for key, it in flags.items() if it is not None}))


def _check_optimizer(options: Options, config: JsonObject) -> None:
    """DeepSpeed looks at this section only once the model has loaded."""
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    name, parameters = str(config["optimizer"].get("type")), dict(config["optimizer"]["params"])
    if name.lower() in ("adam", "adamw"):
        # DeepSpeed's own Adams take some settings that torch's does not.
        known = [*inspect.signature(torch.optim.AdamW).parameters, "torch_adam", "adam_w_mode", "adamw_mode"]
        known += ["bias_correction", "set_grad_none", "fp32_optimizer_states"]
        for key in parameters.keys() - known:
            raise ValueError(f'{options.config}: the optimizer has no setting "{key}"{nearest(key, known)}')
        kind: Any = torch.optim.AdamW
        parameters = {key: it for key, it in parameters.items() if key in ("lr", "betas", "eps", "weight_decay")}
    elif name.lower() in DEEPSPEED_OPTIMIZERS:
        return
    elif not isinstance(kind := getattr(torch.optim, name, None), type):
        known = [*DEEPSPEED_OPTIMIZERS, *torch.optim.__all__]
        raise ValueError(
            f'{options.config}: neither DeepSpeed nor torch has an optimizer "{name}"{nearest(name, known)}'
        )
    elif kind not in ZERO_SUPPORTED_OPTIMIZERS and not config.get("zero_allow_untested_optimizer"):
        raise ValueError(
            f'{options.config}: ZeRO takes {name} only with "zero_allow_untested_optimizer": true; add that'
        )
    try:
        kind([torch.zeros(1, 1, requires_grad=True)], **parameters)
    except Exception as error:  # a wrong type shows in whatever first uses the value
        raise ValueError(f"{options.config}: the optimizer {name} refuses its settings: {error}") from error


def _validate(path: str, config: JsonObject) -> None:
    """Let DeepSpeed object now, and not on every rank after the model has loaded."""
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except Exception as error:  # it asserts, or raises pydantic's errors
        raise ValueError(f"{path}: DeepSpeed refuses it: {error}") from error


def _section(options: Options, parent: JsonObject, key: str) -> JsonObject:
    if not isinstance(section := parent.setdefault(key, {}), dict):
        raise ValueError(f'{options.config}: "{key}" must be an object, not {section!r}')
    return section


def _without_auto(section: JsonObject) -> JsonObject:
    return {key: _without_auto(it) if isinstance(it, dict) else it for key, it in section.items() if it != "auto"}
