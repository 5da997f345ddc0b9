"""Render a conversation in the spelling that its template understands, and check the text against the row."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from liger_dist.commands.train.data.answers import Answers, Span
from liger_dist.commands.train.data.marks import CALLS, Marks, shows
from liger_dist.commands.train.data.messages import REASONING, ROLES, Message, decoded
from liger_dist.commands.train.data.rows import strings
from liger_dist.commands.train.data.template import Template
from liger_dist.config import JsonObject

# The roles whose text gets marks, in the order in which they are tried.
# A template that acts on a message's exact text is disturbed by marks in it.
_MARKED = (ROLES, ("assistant", "tool"), ("assistant",), ())
# These are checked by their marks, or only tie a result to its call.
_KNOWN = ("role", "content", "tool_calls", "weight", "id", "tool_call_id", *REASONING)
_ABSENT = object()


class Chat(NamedTuple):
    text: str
    answers: list[Span]
    stops: set[str]  # the tokens that end them; "" where there is none
    lost: set[str]  # what the row has and the text lacks


class _Rendering(NamedTuple):
    faults: int  # that another spelling might mend
    text: str
    marks: Marks
    marked: str
    arguments: Mapping[str, object]
    lost: set[str]


def render(template: Template, messages: list[Message], arguments: JsonObject, first: int, horizon: int) -> Chat:
    """The answers are the assistant's messages from `first` on, but for those of weight 0."""
    best = _best(template, messages, arguments)
    trained = {
        index
        for index, message in enumerate(messages)
        if index >= first and message["role"] == "assistant" and message.get("weight", 1)
    }
    lost = best.lost | set(_unused(template, messages, best))
    if best.marked == best.text:
        return Chat(best.text, list(_by_prefix(template, best, trained, horizon)), set(), lost)
    answers = Answers(template, best.marks, best.arguments, best.marked)
    spans = list(answers.spans(trained, horizon))
    return Chat(answers.text, spans, answers.stops, lost)


def _best(template: Template, messages: list[Message], arguments: JsonObject) -> _Rendering:
    found, refusals = [], []
    for spelling in _spellings(messages, arguments):
        try:
            found.append(_try(template, *spelling))
        except ValueError as refusal:
            refusals.append(refusal)
        else:
            if not found[-1].faults:
                break
    if not found:
        raise refusals[0]
    return min(found, key=lambda it: it.faults)


def _spellings(messages: list[Message], arguments: JsonObject) -> Iterator[tuple[list[Message], JsonObject]]:
    """Templates differ in how they want one conversation. transformers' own spelling comes first."""
    calling = [message for message in messages if "tool_calls" in message]
    silences = ("", None, _ABSENT) if any(not message["content"] for message in calling) else ("",)
    tools = arguments.get("tools") or []
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    listings = [arguments] if wrapped == tools else [arguments, arguments | {"tools": wrapped}]
    forms = (dict, None, str) if calling else (None,)
    for as_parts, listing, silence, form in product((False, True), listings, silences, forms):
        yield [_respelt(message, as_parts, silence, form) for message in messages], listing


def _respelt(given: Message, as_parts: bool, silence: str | None, form: type | None) -> Message:
    message = {key: value for key, value in given.items() if key != "weight"}
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message:
        message["tool_calls"] = [
            call | {"function": _with_arguments_as(call["function"], form)} for call in given["tool_calls"]
        ]
        if not given["content"] and silence != "":
            message["content"] = silence
    return {key: value for key, value in message.items() if value is not _ABSENT}


def _with_arguments_as(function: JsonObject, form: type | None) -> JsonObject:
    arguments = function["arguments"]
    if form is str and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    if form is dict and isinstance(decoded(arguments), dict):
        arguments = decoded(arguments)
    return function | {"arguments": arguments}


def _try(template: Template, messages: list[Message], arguments: Mapping[str, object]) -> _Rendering:
    text = template.render(messages, arguments)
    for roles in _MARKED:
        marks = Marks(messages, roles)
        with suppress(ValueError):
            if marks.find(marked := template.render(marks.messages, arguments))[0] == text:
                break
    lost = marks.lost(marked)
    functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    faults = 2 * (CALLS in lost) + 4 * ("user text" in lost and "assistant text" in lost)
    faults += 4 * ("user text" in lost and not any(it["role"] == "assistant" and it.get("content") for it in messages))
    if any(_garbled(function["arguments"], text) for function in functions):
        faults, lost = faults + 1, lost | {"arguments of tool calls"}
    if isinstance(messages[0].get("content"), list) and "[{'type': 'text'" in text:
        raise ValueError("the chat template takes no content parts")
    return _Rendering(faults, text, marks, marked, arguments, lost)


def _garbled(arguments: object, text: str) -> bool:
    """Whether JSON was encoded a second time, or an object was printed as Python does, or not at all."""
    if isinstance(arguments, str):
        return any(json.dumps(arguments, ensure_ascii=ascii) in text for ascii in (False, True))
    if not isinstance(arguments, dict) or not arguments:
        return False
    return repr(arguments) in text or not all(shows(text, key) for key in arguments)


def _unused(template: Template, messages: list[Message], rendering: _Rendering) -> Iterator[str]:
    """The fields and template arguments that left no trace."""
    for message in messages:
        for key, value in message.items():
            if key in _KNOWN or (key, message["role"]) == ("name", "tool"):
                continue
            if key not in template.source or not all(shows(rendering.text, it) for it in strings(value)):
                yield f'"{key[:40]}" of a message'
    for name in rendering.arguments:
        others = {key: value for key, value in rendering.arguments.items() if key != name}
        if name not in ("tools", "documents"):
            yield from [f'"{name[:40]}"'] * (name not in template.source)
            continue
        with suppress(ValueError):
            if template.render(rendering.marks.messages, others) == rendering.marked:
                yield f'"{name}"'


def _by_prefix(template: Template, rendering: _Rendering, trained: set[int], horizon: int) -> Iterator[Span]:
    """Without marks, an answer is what its message adds to the prompt before it."""
    messages, text = rendering.marks.messages, rendering.text
    for index in sorted(trained):
        before = template.render(messages[:index], rendering.arguments, prompt=True)
        after = template.render(messages[: index + 1], rendering.arguments)
        if not (messages[index].get("content") or "tool_calls" in messages[index]) or len(after) <= len(before):
            continue
        if not (text.startswith(after) and after.startswith(before)):
            raise ValueError(f"cannot tell where the chat template puts message {index + 1}; give another template")
        yield len(before), len(after)
        if len(after) > horizon:
            return
