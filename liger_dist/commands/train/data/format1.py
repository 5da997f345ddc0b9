"""Rows as the runs of format 1 read them. Such a run resumes only on the very tokens and labels that it began with."""

import json
from typing import Any

from liger_dist.commands.train.data.answers import Span
from liger_dist.commands.train.data.examples import SIDES, Example, string
from liger_dist.commands.train.data.marks import shared
from liger_dist.commands.train.data.messages import Message
from liger_dist.commands.train.data.rows import empty, plain
from liger_dist.commands.train.data.template import Template

_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_STAND_IN = "\ue000"


class Format1:
    def __init__(self, tokenizer: Any, template: Template, horizon: int) -> None:
        self._tokenizer, self._template, self._horizon = tokenizer, template, horizon

    def examples(self, values: dict[str, Any]) -> tuple[Example, ...]:
        try:
            return self._examples(values)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError("the run cannot have begun with this row; restore its data") from error

    def _examples(self, values: dict[str, Any]) -> tuple[Example, ...]:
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

    def _answer(self, prompt: Any, answer: Any) -> Example:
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
        start = shared(text, other)
        end = len(text) - shared(text[start:][::-1], other[::-1])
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
