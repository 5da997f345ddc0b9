"""Everything that can be checked before a rank starts or a weight loads: the config, the models and the data."""

import math
from dataclasses import replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from liger_dist.commands import quantised
from liger_dist.commands.models import check_experts
from liger_dist.commands.train import models, pretrained, resume, saved_adapter, schedule
from liger_dist.commands.train import recipe as recipes
from liger_dist.commands.train.data.cache import cached
from liger_dist.commands.train.data.encode import Encoding, Summary, encode
from liger_dist.commands.train.data.lines import blocks
from liger_dist.commands.train.data.rows import Layout
from liger_dist.commands.train.data.samples import Samples
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.data.store import Store
from liger_dist.commands.train.data.template import Template
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.identity import identity
from liger_dist.commands.train.job import Data, Job, Origin, Stored, TrainingRecipe
from liger_dist.commands.train.options import Options
from liger_dist.report import say

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


class Inputs:
    """The models' configs, and all that turns the data into tokens."""

    def __init__(self, options: Options, origin: Origin) -> None:
        self._options, self._rules = options, origin.rules
        needed = not (options.dry_run or options.preview)
        layout = self._rules.layout(options.pairs, Layout.parse_columns(options.columns), options.encoding)
        self.model, tokenizer = _open_model("--model", options.model, origin, needed and not options.random_init)
        self.configs, self.teacher = {options.model: pretrained.config_of(self.model)}, None
        if options.teacher:
            self.teacher, theirs = _open_model("--teacher", options.teacher, origin, needed)
            self.configs[options.teacher] = pretrained.config_of(self.teacher)
            _check_same_tokens(options, tokenizer, theirs)
        if options.chat_template:
            tokenizer.chat_template = _chat_template(options.chat_template)
        stops = pretrained.stop_ids(pretrained.generation_config(self.model))
        self.texts = {name: config.get_text_config() for name, config in self.configs.items()}
        seq_len = options.seq_len or min(1024, *(_positions(text) or 1024 for text in self.texts.values()))
        template = Template(tokenizer, stops, date.fromisoformat(origin.date))
        self.encoding = Encoding(layout, tokenizer, template, seq_len, self._rules.encoder)

    def source(self, name: str | None) -> Source:
        """A folder is read without what other flags name in it."""
        options, folder = self._options, Folder(self._options.output)
        named = [options.data, options.eval_data, options.config, options.model, options.teacher]
        named += [model.base for model in (self.model, self.teacher) if model and model.adapter]
        others = [Path(it).expanduser().resolve() for it in named if it and it != name and len(it) < 4096]
        return self._rules.source(name, (*others, folder.path, *folder.parts()))


def prepare(options: Options, scratch: Path) -> tuple[Job, Summary, "PreTrainedTokenizerBase"]:
    """Check the job and tokenise its data. Returns the job, a summary of the data, and the tokenizer.

    A dry run writes to `scratch` at most.
    """
    _check_installed(options)
    origin, engine = resume.earlier_run(options)
    file = recipes.read_file(options)
    inputs = Inputs(options, origin)
    model, teacher = inputs.model, inputs.teacher
    options = saved_adapter.resolved(options) if model.adapter else options
    recipe = recipes.resolve(options, file, engine, quantised=_check_quantisation(options, model))
    # Its faults shouldn't wait for the data.
    recipes.deepspeed_config(options, file, recipe, options.steps or 1_000_000)
    if options.expert_parallel > 1:
        outline = models.outline(origin, inputs.configs[options.model], recipe.dtype)
        check_experts(options.model, outline, options.expert_parallel)
    if options.adapted:
        outline = models.outline(origin, inputs.configs[options.model], recipe.dtype)
        models.with_adapters(options, origin, outline, False, model)
    layout = origin.rules.joining(options, inputs.configs, recipe)

    tokens = scratch if options.dry_run else Folder(options.output).tokens / f"node-{options.node_rank}"
    summary = _tokenise(options, inputs, "data", options.data, tokens)
    held = _tokenise(options, inputs, "eval-data", options.eval_data, tokens) if options.eval_data else None
    if held and held.digest == summary.digest:
        say("note: --eval-data gives the same tokens as --data, so nothing is held out")
    count = summary.sequences // (2 if options.pairs else 1)
    data = Data(str(tokens), _held_out(options, count), *layout, summary.stops, held.digest if held else None)
    count -= data.held_out
    if options.pack:
        store = Store(tokens / "data", options.pairs)
        rows = Samples(store, options.seed, range(data.held_out, len(store)))
        count = rows.pack(inputs.encoding.seq_len, scratch / "packs")
        print(f"packed into {count:,} sequences", flush=True)

    steps = options.steps or math.ceil(round((options.epochs or 1) * count / recipe.batch_size, 9)) or 1
    deepspeed = recipes.deepspeed_config(options, file, recipe, steps)
    if not recipe.lr and options.lr is None and "scheduler" not in (deepspeed or ()):
        raise ValueError(f"{options.config}: a learning rate of 0 trains nothing; raise it, or give --lr")
    resolved = {"seq_len": inputs.encoding.seq_len, "data": f"(tokens with digest {summary.digest})"}
    if not options.dry_run:
        resolved["model"] = pretrained.fingerprint(model, weights=not options.random_init)
        resolved["teacher"] = teacher and pretrained.fingerprint(teacher, weights=True)
        pretrained.side_files(model)  # they are fetched now, while a failure costs nothing
        model = model if options.random_init else _checked_files(options, "--model", model, origin, recipe)
        teacher = teacher and _checked_files(options, "--teacher", teacher, origin, recipe)
    tokenizer = inputs.encoding.tokenizer
    template = tokenizer.chat_template if options.chat_template else None
    same = identity(options, recipe, deepspeed, **resolved)
    skipped = schedule.skipped_steps(options, file)
    job = Job(options, recipe, steps, deepspeed, template, same, str(scratch), origin, data, model, teacher, skipped)
    return job, summary, tokenizer


def _open_model(flag: str, name: str, origin: Origin, weights: bool) -> tuple[Stored, "PreTrainedTokenizerBase"]:
    model, tokenizer = pretrained.open_model(flag, name, weights)
    if model.adapter:
        outline = models.outline(origin, pretrained.config_of(model), torch.float32)
        model = replace(model, embeddings=saved_adapter.embedding_rows(model.adapter, outline))
        if flag == "--teacher":
            models.frozen(model, models.outline(origin, pretrained.config_of(model), torch.float32), in_fp32=False)
    return model, tokenizer


def _check_quantisation(options: Options, model: Stored) -> bool:
    """Returns whether the weights that the run loads are stored quantised."""
    if options.random_init or not (settings := pretrained.quantisation_of(model)):
        return False
    stored = f"the weights of {model.base} are stored in {quantised.format_name(settings)}"
    if quantised.by_bitsandbytes(settings) and find_spec("bitsandbytes") is None:
        raise ValueError(f"{stored}; pip install 'liger-dist[qlora]'")
    if obstacle := quantised.obstacle(settings):
        raise ValueError(f"{stored}: {obstacle}")
    return True


def _checked_files(options: Options, flag: str, model: Stored, origin: Origin, recipe: TrainingRecipe) -> Stored:
    Folder(options.output).check_not_overwritten(f"the base model of {flag},", model.base)
    model = pretrained.with_file_facts(
        flag, model, models.outline(origin, pretrained.stored_config(model), recipe.dtype)
    )
    model = origin.rules.with_ties(model, recipe)
    outline = models.outline(origin, pretrained.config_of(model), recipe.dtype)
    if (missing := pretrained.missing_weights(model, outline)) and not model.adapter:
        cause = f"the files of {flag} {model.base} have no {missing[0]}"
        cause += f" and {len(missing) - 1} more weights" * (len(missing) > 1)
        if outline.get_parameter(missing[0]) is getattr(outline.get_output_embeddings(), "weight", None):
            cause += ' (if the head is meant to be the embedding, set "tie_word_embeddings": true in config.json)'
        if flag == "--teacher":
            raise ValueError(f"{cause}; name a teacher that has all its weights")
        say(f"note: {cause}; what is missing starts from random values, and is trained")
    return model


def _check_installed(options: Options) -> None:
    for wanted, flag, package, extra in (
        (options.qlora, "--qlora", "bitsandbytes", "qlora"),
        (options.adapted, "LoRA", "peft", "lora"),
        *((True, f"--report-to {name}", name, name) for name in options.trackers),
    ):
        if wanted and find_spec(package) is None:
            raise ValueError(f"{flag} needs {package}: pip install 'liger-dist[{extra}]'")


def _tokenise(options: Options, inputs: Inputs, name: str, source: str | None, tokens: Path) -> Summary:
    if options.dry_run:
        summary, kept = encode(inputs.source(source), inputs.encoding, tokens / name if options.pack else None), False
    else:
        summary, kept = cached(inputs.source(source), inputs.encoding, tokens / name)
    print(f"{name}{' (tokenised before)' * kept}: {summary}", flush=True)
    for model, config in inputs.texts.items():
        _check_fits(model, config, summary)
    return summary


def _held_out(options: Options, count: int) -> int:
    if not options.eval_share:
        return 0
    if (held_out := max(1, round(options.eval_share * count))) >= count:
        raise ValueError(f"--eval-share {options.eval_share} leaves none of {count} sequences to train on; lower it")
    print(f"held out: {held_out:,} of {count:,}", flush=True)
    return held_out


def _chat_template(source: str) -> str:
    if Path(source).is_file():
        if not (text := "".join(blocks(Path(source), None, flag=False))).strip():
            raise ValueError(f"--chat-template {source}: the file is empty")
        return text
    if source.endswith(".jinja"):
        raise ValueError(f"--chat-template {source}: no such file")
    template = pretrained.open_model("--chat-template", source, weights=False)[1].chat_template
    if not template:
        raise ValueError(f"--chat-template {source}: that model has no chat template")
    return template


def _check_same_tokens(
    options: Options, student: "PreTrainedTokenizerBase", teacher: "PreTrainedTokenizerBase"
) -> None:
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


def _positions(config: "PreTrainedConfig") -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _check_fits(model: str, config: "PreTrainedConfig", summary: Summary) -> None:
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
