"""Which flags must stay the same when a run resumes. Every flag is in one of the three lists below."""

from liger_dist.commands.train.job import TrainingRecipe
from liger_dist.commands.train.options import Options, flag
from liger_dist.config import JsonObject

FIXED = (
    *("engine", "precision", "batch_size", "weight_decay", "seq_len", "data", "model", "teacher", "seed"),
    *("random_init", "lora", "qlora", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("loss", "beta", "temperature", "hard_weight", "pack", "eval_share"),
)
# These may change, if the tokens, the kind of optimizer and the settings above stay the same.
INDIRECT = ("columns", "encoding", "chat_template", "config", "compact_optimizer")
FREE = (
    *("steps", "epochs", "lr", "schedule", "warmup_steps", "max_grad_norm", "micro_batch_size"),
    *("fuse", "fp8", "activations", "memory_budget", "sequence_parallel", "expert_parallel"),
    *("eval_data", "eval_every", "save_every", "keep_checkpoints", "report_to", "output", "resume", "overwrite"),
    *("dry_run", "preview", "json", "nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port"),
)


def identity(
    options: Options, recipe: TrainingRecipe, deepspeed: JsonObject | None, **resolved: object
) -> dict[str, object]:
    """The fixed settings by flag. Defaults are filled in, so giving one explicitly changes nothing."""
    values = {name: getattr(recipe if hasattr(recipe, name) else options, name) for name in FIXED} | resolved
    values |= {name: default for name, default in _defaults(options).items() if values[name] is None}
    values |= {"lora": options.adapted, "lora_targets": ",".join(options.targets) or None}
    optimizer = str((deepspeed or {}).get("optimizer", {}).get("type", "AdamW")).lower()
    optimizer = "compact adamw" if recipe.compact else optimizer
    return {flag(name): value for name, value in values.items()} | {"the optimizer of --config": optimizer}


def _defaults(options: Options) -> dict[str, object]:
    found: dict[str, object] = {}
    if options.adapted:
        found |= options.lora_settings
    if options.teacher:
        found |= {"beta": 0.5, "temperature": 1, "hard_weight": 0}
    if options.pairs:
        found["beta"] = 2 if options.loss == "simpo" else 0.1
    return found
