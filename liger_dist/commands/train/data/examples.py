"""From a row's values to text with the trained parts marked."""

from typing import NamedTuple

from liger_dist.commands.train.data import chat
from liger_dist.commands.train.data.answers import Span
from liger_dist.commands.train.data.marks import common_length
from liger_dist.commands.train.data.messages import Message, decoded, parse
from liger_dist.commands.train.data.rows import empty, strings
from liger_dist.commands.train.data.template import Template
from liger_dist.config import JsonObject

SIDES = ("chosen", "rejected")

_CONVERSATIONS = ("messages", "conversations", "conversation")
_RESERVED = ("messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message")


class Example(NamedTuple):
    text: str
    answers: list[Span] | None  # None: a document, all of which is trained on
    opens: bool = True  # it gets the tokenizer's start token
    closes: bool = True  # and its end token


class RowReader:
    """One row. Whatever is used is taken out of `values`, so that the rest can be reported."""

    def __init__(self, values: JsonObject, template: Template, horizon: int) -> None:
        self.values, self._template, self._horizon = dict(values), template, horizon
        self.notices: set[str] = set()
        self.stops: set[str] = set()  # that generation should stop at

    def single(self) -> tuple[Example, ...]:
        """One example, or none for an empty row."""
        role = next(role for role in ("text", "completion", "output", *_CONVERSATIONS) if role in self.values)
        if empty(value := self.values.pop(role)):
            return ()
        if role == "text":
            return (Example(string(value, role), None),)
        if role in _CONVERSATIONS:
            return self._conversations([], [parse(value, role)])
        if role == "output":
            return self._instructed({role: value})
        return self._answers(self.values.pop("prompt"), {role: value})

    def pair(self) -> tuple[Example, ...]:
        sides = {side: self.values.pop(side) for side in SIDES}
        for side, value in sides.items():
            if empty(value):
                raise ValueError(f'"{side}" is empty; a preference needs both answers')
        sides = {side: _as_list(value) for side, value in sides.items()}
        if all(isinstance(value, list) for value in sides.values()):
            return self._whole_conversations(*(parse(value, side) for side, value in sides.items()))
        if (prompt := self._prompt()) is not None:
            return self._answers(prompt, sides)
        if "instruction" in self.values:
            return self._instructed(sides)
        texts = [string(value, side) for side, value in sides.items()]
        # The prompt is what they share, in whole words. A space belongs to the word after it, as in a token.
        common = texts[0][: common_length(*texts)]
        length = max(map(common.rfind, " \n")) if " " in common else len(common)
        if not length:
            raise ValueError('no "prompt", and "chosen" and "rejected" do not begin alike; add the prompt')
        return tuple(Example(text, [(length, len(text))]) for text in texts)

    def _prompt(self) -> object:
        if self.values.get("prompt") is not None:
            return self.values.pop("prompt")
        return next((decoded(self.values.pop(role)) for role in _CONVERSATIONS if role in self.values), None)

    def _whole_conversations(self, chosen: list[Message], rejected: list[Message]) -> tuple[Example, ...]:
        """The turns that they share belong to the prompt. They may repeat the prompt's own column."""
        count = 0
        while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
            count += 1
        prompt = chosen[:count]
        if not any(message["role"] == "user" for message in prompt):
            given = self._prompt()
            if given is None and "instruction" in self.values:
                given = self._instruction()
            if given is None and not prompt:
                raise ValueError('no "prompt"; a row needs prompt, chosen and rejected')
            prompt = ([] if given is None else _turns(given, "prompt", "user")) + prompt
        elif isinstance(given := self.values.get("prompt"), list):
            prompt = [turn for turn in parse(given, "prompt") if turn not in prompt] + prompt
            del self.values["prompt"]
        return self._conversations(prompt, [chosen[count:], rejected[count:]])

    def _instruction(self) -> list[Message]:
        """Alpaca's layout as turns."""
        history = decoded(self.values.pop("history", []))
        if not isinstance(history, list) or not all(isinstance(it, list) and len(it) == 2 for it in history):
            raise ValueError('"history" must be a list of [question, answer] pairs')
        parts = [(self.values.pop(role, None), role) for role in ("instruction", "input")]
        texts = [string(it, "history") for pair in history for it in pair]
        texts.append("\n\n".join(string(value, role) for value, role in parts if not empty(value)))
        return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]

    def _instructed(self, answers: JsonObject) -> tuple[Example, ...]:
        turns = self._instruction()
        if self._template.exists:
            return self._answers(turns, answers)
        return self._answers("".join(f"{turn['content']}\n\n" for turn in self._with_system(turns)), answers)

    def _answers(self, prompt: object, answers: JsonObject) -> tuple[Example, ...]:
        if isinstance(prompt, list) or any(isinstance(answer, list) for answer in answers.values()):
            endings = [_turns(answer, column, "assistant") for column, answer in answers.items()]
            return self._conversations(_turns(prompt, "prompt", "user"), endings)
        prompt = string(prompt, "prompt")
        texts = (prompt + string(answer, column) for column, answer in answers.items())
        return tuple(Example(text, [(len(prompt), len(text))]) for text in texts)

    def _conversations(self, prompt: list[Message], endings: list[list[Message]]) -> tuple[Example, ...]:
        arguments, found = self._arguments(), []
        system = self._with_system(prompt + endings[0])[: -len(prompt + endings[0]) or None]
        for ending in endings:
            messages = system + prompt + ending
            text, answers, stops, lost = chat.render(
                self._template, messages, arguments, len(messages) - len(ending), self._horizon
            )
            self.notices |= {f"with {what} that the chat template leaves out or alters" for what in lost}
            self.stops |= set(filter(self._template.should_stop_at, stops))
            if any(message["role"] == "user" and empty(message["content"]) for message in messages):
                self.notices.add("kept with an empty prompt")
            if "" in stops:
                self.notices.add("with an answer that the chat template ends with no stop token")
            if any(self._template.special.search(words) for words in strings(messages)):
                self.notices.add("kept with a special token in a message, which is read as that token")
            found.append(Example(text, answers, opens=False, closes=False))  # the template writes those itself
        return tuple(found)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        """A conversation's own system message goes before the column."""
        if "system" not in self.values or any(message["role"] in ("system", "developer") for message in messages[:1]):
            return messages
        return [{"role": "system", "content": string(self.values.pop("system"), "system")}, *messages]

    def _arguments(self) -> JsonObject:
        arguments = decoded(self.values.pop("chat_template_kwargs", {}))
        if not isinstance(arguments, dict) or arguments.keys() & _RESERVED:
            raise ValueError(f'"chat_template_kwargs" must be a JSON object, without {", ".join(_RESERVED)}')
        for name in ("tools", "documents"):
            value = decoded(self.values.pop(name, arguments.get(name)))
            arguments = {key: it for key, it in arguments.items() if key != name}
            if not empty(value):
                arguments[name] = [decoded(it) for it in (value if isinstance(value, list) else [value])]
                if not all(isinstance(it, dict) for it in arguments[name]):
                    raise ValueError(f'"{name}" must be a JSON list of objects')
        return arguments


def _as_list(value: object) -> object:
    """ShareGPT gives an answer as one message."""
    return [value] if isinstance(value, dict) else value


def _turns(value: object, column: str, role: str) -> list[Message]:
    return parse(value, column) if isinstance(value, list) else [{"role": role, "content": string(value, column)}]


def string(value: object, column: str) -> str:
    if type(value) not in (str, int):
        raise ValueError(f'"{column}" must be text, not {"null" if value is None else repr(value)[:60]}')
    return str(value)
