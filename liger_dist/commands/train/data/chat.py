"""Conversations: the tokenizer's template renders them, and we find the assistant's words in the result."""

import json
from os.path import commonprefix
from typing import Any

from liger_dist.commands.train.data.rows import plain

Message = dict[str, Any]
Span = tuple[int, int]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_STAND_IN = "\ue000"


def parse(value: Any, column: str) -> list[Message]:
    """Checked messages, from a list or from the JSON of one (a CSV cell)."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ValueError(f'"{column}" must be a JSON list of objects such as {{"role": "user", "content": "..."}}')
    return [_message(message, f'message {number} of "{column}"') for number, message in enumerate(value, start=1)]


def _message(given: Message, which: str) -> Message:
    message = {plain(key): value for key, value in given.items() if value is not None}
    if "role" not in message:
        raise ValueError(f'{which} has no "role"')
    role = _ALIASES.get(plain(message["role"]), plain(message["role"]))
    if role not in _ROLES:
        raise ValueError(f"{which} has the role {message['role']!r}, which is none of {', '.join(_ROLES)}")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'{which} needs text as its "content"')
    return message | {"role": role, "content": content}


def render(tokenizer: Any, messages: list[Message], first: int, horizon: int) -> tuple[str, list[Span]]:
    """The conversation's text, and the spans of the answers from message `first` on, each with its end-of-turn mark.

    Each answer costs a rendering, so those that start past `horizon` characters are not looked for.
    """
    if not tokenizer.chat_template:
        raise ValueError(
            "the tokenizer has no chat template; give --chat-template a Jinja file or a model that has one"
        )
    text = _apply(tokenizer, messages)
    spans: list[Span] = []
    for index in range(first, len(messages)):
        message = messages[index]
        if spans and spans[-1][1] > horizon:
            break
        if message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message):
            spans.append(_by_prefix(tokenizer, messages, index, text) or _by_change(tokenizer, messages, index, text))
    return text, spans


def _by_prefix(tokenizer: Any, messages: list[Message], index: int, text: str) -> Span | None:
    """What the model would generate: all that this message adds to the prompt before it."""
    if index == 0:
        return None
    before = _apply(tokenizer, messages[:index], add_generation_prompt=True)
    after = _apply(tokenizer, messages[: index + 1])
    return (len(before), len(after)) if text.startswith(after) and after.startswith(before) else None


def _by_change(tokenizer: Any, messages: list[Message], index: int, text: str) -> Span:
    """Some templates write a turn differently once another follows. There, the answer is what changes with it."""
    other = _apply(tokenizer, [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]])
    if _STAND_IN not in other:
        raise ValueError(f"the chat template leaves out message {index + 1}; give another with --chat-template")
    start = len(commonprefix([text, other]))  # noqa: RUF071 (these are no paths)
    end = len(text) - len(commonprefix([text[start:][::-1], other[::-1]]))  # noqa: RUF071 (these are no paths)
    mark = len(text) - len(text[end:].lstrip())
    ends = [mark + len(token) for token in tokenizer.get_added_vocab() if text.startswith(token, mark)]
    return start, max(ends, default=end)


def _apply(tokenizer: Any, messages: list[Message], **options: bool) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception as error:  # a template is a program, and raises what it likes
        raise ValueError(f"the chat template refuses these messages: {error}") from error
