"""Everything that can be checked before a rank starts or a weight loads: the config, the tokenizers and the data."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from liger_dist.commands.train import recipe as recipes
from liger_dist.commands.train.data.encode import Summary, encode
from liger_dist.commands.train.data.rows import Layout
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options
from liger_dist.report import say


def prepare(options: Options, scratch: Path | None) -> tuple[Job, Summary, Any]:
    """Tokenise the data into `scratch`, if given. Returns the job, a summary of the data, and the tokenizer."""
    if options.lora and find_spec("peft") is None:
        raise ValueError("--lora needs peft: pip install 'liger-dist[lora]'")
    layout = Layout(options.pairs, Layout.parse_columns(options.columns), options.encoding)
    file = recipes.read_file(options)
    recipe = recipes.settle(options, file)
    recipes.deepspeed_config(options, file, recipe, options.steps or 1)  # its faults shouldn't wait for the data
    config, tokenizer = _open("--model", options.model, weights=not (options.random_init or options.dry_run))
    configs = {options.model: config}
    if options.teacher:
        configs[options.teacher], theirs = _open("--teacher", options.teacher, weights=not options.dry_run)
        _check_same_tokens(options, tokenizer, theirs)
    if options.chat_template:
        tokenizer.chat_template = _chat_template(options.chat_template)

    seq_len = options.seq_len or min(1024, *(_positions(config) or 1024 for config in configs.values()))
    sources = {"data": options.data} | ({"eval-data": options.eval_data} if options.eval_data else {})
    summaries = {
        name: encode(source, layout, tokenizer, seq_len, scratch and scratch / name) for name, source in sources.items()
    }
    for name, summary in summaries.items():
        print(f"{name}: {summary}", flush=True)
        for model, config in configs.items():
            _check_fits(model, config, summary)

    data = summaries["data"]
    steps = options.steps or math.ceil(data.sequences / (2 if options.pairs else 1) / recipe.batch_size)
    identity = {
        "--engine": recipe.engine,
        "--precision": recipe.precision,
        "--batch-size": recipe.batch_size,
        "--weight-decay": recipe.weight_decay,
        "--seq-len": seq_len,
        "--data": f"(tokens with digest {data.digest})",
        "--model": _name(options.model),
        "--teacher": options.teacher and _name(options.teacher),
    } | {
        f"--{name.replace('_', '-')}": getattr(options, name)
        for name in ("seed", "random_init", "lora", "lora_rank", "loss")
    }
    deepspeed = recipes.deepspeed_config(options, file, recipe, steps)
    template = tokenizer.chat_template if options.chat_template else None
    return Job(options, recipe, steps, deepspeed, template, identity, str(scratch)), data, tokenizer


def _open(flag: str, name: str, weights: bool) -> tuple[Any, Any]:
    folder = Path(name)
    if name.startswith((".", "/", "~")) and not folder.is_dir():
        raise ValueError(f"{flag} {name}: no such folder")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise ValueError(f"{flag} {name}: this folder has no config.json; name the folder that save_pretrained wrote")
    if folder.is_dir() and weights and not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        remedy = "; --random-init starts from new ones" if flag == "--model" else ""
        raise ValueError(f"{flag} {name}: this folder has no weights{remedy}")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the Hub's, the tokenizer library's and the config validator's own kinds
        raise ValueError(f"{flag} {name}: cannot read its config and tokenizer: {error}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{flag} {name}: transformers has no causal language model of type {config.model_type}")
    # Given no files, transformers builds a tokenizer of the model's class that knows only its special tokens.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{flag} {name}: it has no tokenizer; save one beside its config.json")
    return config.get_text_config(), tokenizer


def _name(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _chat_template(source: str) -> str:
    if Path(source).is_file() or source.endswith(".jinja"):
        return Path(source).read_text(encoding="utf-8-sig")
    template = _open("--chat-template", source, weights=False)[1].chat_template
    if not template:
        raise ValueError(f"--chat-template {source}: that model has no chat template")
    return template


def _check_same_tokens(options: Options, student: Any, teacher: Any) -> None:
    """Distillation compares probabilities id by id. The teacher may know more tokens, but no others."""
    theirs = {index: token for token, index in teacher.get_vocab().items()}
    wrong = [(index, token) for token, index in student.get_vocab().items() if theirs.get(index) != token]
    if wrong:
        index, token = min(wrong)
        raise ValueError(
            f"the tokenizer of --teacher {options.teacher} differs from that of --model {options.model} in "
            f"{len(wrong):,} ids: {index} is {token!r} to the student and {theirs.get(index)!r} to the teacher; "
            "choose a teacher with the same tokenizer"
        )


def _positions(config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _check_fits(model: str, config: Any, summary: Summary) -> None:
    if summary.largest_id >= getattr(config, "vocab_size", math.inf):
        raise ValueError(
            f"the data has token {summary.largest_id}, and {model} has a vocabulary of {config.vocab_size}; "
            "use the model's own tokenizer, or resize its embeddings"
        )
    positions = _positions(config)
    if positions and summary.longest > positions:
        complaint = f"sequences have up to {summary.longest} tokens, and {model} has {positions} positions"
        if not getattr(config, "rope_parameters", None):
            raise ValueError(f"{complaint}; give --seq-len {positions}")
        say(f"note: {complaint}")  # rotary positions go on, and training is how a model learns longer ones
