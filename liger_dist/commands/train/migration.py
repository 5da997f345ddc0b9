"""Runs that began in an older format. Nothing else knows of those, and this is imported only when one is met.

A record becomes today's `Record`, and the next that the run writes has today's format. The run itself keeps the `Rules`
of the format in which it began, because its checkpoints and the digest of its tokens rest on them.
"""

import json
import uuid
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from liger_dist.commands import adapters
from liger_dist.commands.models import AutoClass
from liger_dist.commands.train.data.answers import Span
from liger_dist.commands.train.data.arrow_rows import ArrowReader
from liger_dist.commands.train.data.csv_rows import CsvReader
from liger_dist.commands.train.data.encode import Encoder
from liger_dist.commands.train.data.examples import SIDES, Example, string
from liger_dist.commands.train.data.marks import common_length
from liger_dist.commands.train.data.messages import Message
from liger_dist.commands.train.data.rows import Layout, Notice, Row, empty, plain
from liger_dist.commands.train.data.samples import Sample
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.data.store import Tokens
from liger_dist.commands.train.job import Job, Origin, Stored, TrainingRecipe
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.records import Damaged, Record
from liger_dist.commands.train.rules import Rules, Targets
from liger_dist.config import JsonObject

_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_STAND_IN = "\ue000"


def record_of(values: dict, path: Path) -> Record:
    """Formats 2 and 3 have today's keys. Format 1 has no origin, no checksums, and fewer flags."""
    if values["format"] in (2, 3):
        return Record.of(values)
    if values["format"] != 1:
        raise ValueError(f"there has been no format {values['format']}")
    identity = values["identity"] | {"--qlora": False, "--lora-targets": None, "--pack": False, "--eval-share": None}
    if identity["--lora"]:
        rank = identity["--lora-rank"] or 16
        identity |= {"--lora-rank": rank, "--lora-alpha": 2 * rank, "--lora-dropout": 0}
    # It kept no date, but TensorBoard names a file after the time at which each launch began to train.
    times = [int(file.name.split(".")[3]) for file in path.parent.glob("tensorboard/events.out.tfevents.*")]
    day = date.fromtimestamp(max(times)) if times else date.today()
    return _Record1(values["step"], values["ranks"], identity, Origin(1, day.isoformat(), uuid.uuid4().hex))


class _Record1(Record):
    def identity_of(self, job: Job) -> dict[str, object]:
        """It knows a model by its name, and not by its files."""
        names = {"--model": job.options.model, "--teacher": job.options.teacher}
        folders = {flag: str(Path(name).resolve()) for flag, name in names.items() if name and Path(name).is_dir()}
        return job.identity | names | folders

    def verify(self, checkpoint: Path) -> None:
        """What `torch.save` writes is a zip file, which has checksums of its own."""
        for path in checkpoint.rglob("*.pt"):
            try:
                with zipfile.ZipFile(path) as archive:
                    fault = archive.testzip() and "a checksum in it is wrong"
            except zipfile.BadZipFile:
                fault = "it is cut short or overwritten"
            if fault:
                raise Damaged(f"{path} is damaged: {fault}")


class _Csv1(CsvReader):
    """It drops a header in any letter case and all spaces after a delimiter, and questions no title or quote."""

    def _repeats(self, cells: list[str], written: list[str], header: list[str]) -> bool:
        return list(map(plain, cells[: len(header)])) == header

    def _keep_spaces(self, line: str, delimiter: str) -> str:
        return line

    def _check_quotes(self, where: str, cells: list[str], raw: list[str]) -> Iterable[Notice]:
        return ()

    def _starts_table(self, cells: list[str], below: list[str]) -> bool:
        return False


class _Arrow1(ArrowReader):
    """A map is a list of pairs, and nulls stay."""

    maps = None

    def _cleaned(self, value: object) -> object:
        return value


class _Source1(Source):
    csv, arrow = _Csv1, _Arrow1

    def __init__(self, name: str | None, others: tuple[Path, ...]) -> None:
        super().__init__(name)  # a folder is read whole, with whatever another flag names in it


class _Layout1(Layout):
    published = ()


class _Encoder1(Encoder):
    """It uses no further columns and no weights, finds answers in a way of its own, and keeps pairs that are alike."""

    def _alike(self, sides: list[Tokens]) -> bool:
        return False

    def _row(self, row: Row) -> tuple[Example, ...]:
        values, _ = self._layout.select(row)
        try:
            return self._examples(values)
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}") from None
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{row.where}: the run cannot have begun with this row; restore its data") from error

    def _examples(self, values: JsonObject) -> tuple[Example, ...]:
        if "chosen" in values:
            prompt, answers = values.get("prompt"), [values[side] for side in SIDES]
            if all(isinstance(answer, list) for answer in answers):
                chosen, rejected = map(_messages, answers)
                differing = (at for at, (a, b) in enumerate(zip(chosen[:-1], rejected[:-1], strict=False)) if a != b)
                if count := next(differing, min(len(chosen), len(rejected)) - 1):
                    prompt, answers = chosen[:count], [chosen[count:], rejected[count:]]
            return tuple(self._answer(prompt, answer) for answer in answers)
        role = next(role for role in ("completion", "text", "messages") if role in values)
        if empty(value := values[role]):
            return ()
        if role == "completion":
            return (self._answer(values["prompt"], value),)
        return (Example(string(value, role), None) if role == "text" else self._chat(_messages(value), 0),)

    def _answer(self, prompt: object, answer: object) -> Example:
        if isinstance(prompt, list) or isinstance(answer, list):
            before, after = (
                _messages(value) if isinstance(value, list) else [{"role": role, "content": str(value)}]
                for value, role in ((prompt, "user"), (answer, "assistant"))
            )
            return self._chat(before + after, len(before))
        return Example(text := f"{prompt}{answer}", [(len(str(prompt)), len(text))])

    def _chat(self, messages: list[Message], first: int) -> Example:
        text, spans = self._render(messages), list[Span]()
        for index, message in list(enumerate(messages))[first:]:
            if spans and spans[-1][1] > self._horizon:
                break
            if message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message):
                spans.append(self._span(messages, index, text))
        return Example(text, spans, opens=False, closes=False)

    def _span(self, messages: list[Message], index: int, text: str) -> Span:
        """What the message adds to the prompt before it, or else what changes with the message."""
        if index:
            before = self._render(messages[:index], add_generation_prompt=True)
            if text.startswith(after := self._render(messages[: index + 1])) and after.startswith(before):
                return len(before), len(after)
        other = self._render([*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]])
        start = common_length(text, other)
        end = len(text) - common_length(text[start:][::-1], other[::-1])
        mark = len(text) - len(text[end:].lstrip())
        ends = [mark + len(token) for token in self._tokenizer.get_added_vocab() if text.startswith(token, mark)]
        return start, max(ends, default=end)

    def _render(self, messages: list[Message], **options: bool) -> str:
        try:
            source = self._template.choose(None)
            return self._tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses these messages: {error}") from error


def _messages(value: Any) -> list[Message]:
    messages = []
    for given in json.loads(value) if isinstance(value, str) else value:
        message = {plain(key): it for key, it in given.items() if it is not None}
        role, content = plain(message["role"]), message.get("content", "")
        content = "".join(part["text"] for part in content) if isinstance(content, list) else content
        messages.append(message | {"role": _ALIASES.get(role, role), "content": content})
    return messages


class _Rules3(Rules):
    packs_experts = False


class _Rules2(_Rules3):
    def with_ties(self, model: Stored, recipe: TrainingRecipe) -> Stored:
        """Under ZeRO-3 its checkpoints have one weight for both."""
        return replace(model, untied=False) if recipe.engine == "zero3" else model

    def lora_targets(self, options: Options, model: PreTrainedModel, stored: Stored | None) -> Targets:
        """PEFT chooses. A weight that the files lack stays frozen."""
        spared = adapters.unreached_layers(model) or None
        return {"target_modules": options.targets or adapters.EVERY_LINEAR, "exclude_modules": spared}

    def balance(self, name: str, config: PreTrainedConfig, forward: Callable[[], ModelOutput]) -> None:
        return None


class _Rules1(_Rules2):
    source, layout, encoder = _Source1, _Layout1, _Encoder1

    def auto_class(self, config: PreTrainedConfig) -> AutoClass:
        return AutoModelForCausalLM

    def freeze(self, model: PreTrainedModel) -> PreTrainedModel:
        """Its optimizer holds a vision tower too."""
        return model

    def lora_targets(self, options: Options, model: PreTrainedModel, stored: Stored | None) -> Targets:
        return super().lora_targets(options, model, stored) | {"exclude_modules": None}

    def joining(
        self, options: Options, configs: Mapping[str, PreTrainedConfig], recipe: TrainingRecipe
    ) -> tuple[bool, bool]:
        """Rows are padded, unless ranks now share each sequence."""
        return super().joining(options, configs, recipe) if options.sequence_parallel > 1 else (False, False)

    def shares(self, samples: list[Sample], recipe: TrainingRecipe, joined: bool) -> list[list[list[Sample]]]:
        """Samples are dealt to the ranks in turn. Dropout depends on a sample's position."""
        ranks, forwards = recipe.groups, recipe.forwards
        return [[samples[rank::ranks][forward::forwards] for forward in range(forwards)] for rank in range(ranks)]


RULES: dict[int, type[Rules]] = {1: _Rules1, 2: _Rules2, 3: _Rules3}
