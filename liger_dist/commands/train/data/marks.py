"""Where a template has put each message's words: it renders them once more, between numbered marks.

The marks go inside the whitespace and between the tags that templates strip or split at, so they change nothing else.
"""

import json
import re
from collections.abc import Container, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from liger_dist.commands.train.data.messages import Message

CALLS, REASONING = "tool calls", "reasoning"

# Unicode keeps these three for a program's own use. A template that writes JSON may escape them.
_MARK = re.compile(r"(?:(\ufdd0|\\ufdd0)|\ufdd1|\\ufdd1)(\d+)(?:\ufdd2|\\ufdd2)")
_TAG = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\])")
_THOUGHT_ENDS = re.compile(r"/[\w:]*(?:think|thought|reason)", re.IGNORECASE)


class Piece(NamedTuple):
    start: int
    end: int
    message: int


class _Words(NamedTuple):
    text: str
    message: int
    what: str  # for the user, should they be lost
    marked: bool


class Marks:
    """`messages` are the given ones, with marks round the words of those whose role is among `roles`."""

    def __init__(self, messages: list[Message], roles: Container[str]) -> None:
        self._words: list[_Words] = []
        self.messages = [self._message(it, index, it["role"] in roles) for index, it in enumerate(messages)]

    def find(self, rendered: str) -> tuple[str, list[Piece]]:
        """A rendering of `messages` without its marks, and the words in it, in order."""
        text, places = self._places(rendered)
        pieces = []
        for number, found in places.items():
            message = self._words[number].message
            # A function's name may appear again in the heading of its result, which the assistant does not write.
            own = self.messages[message]["role"] == "assistant"
            pieces += [Piece(start, end, message) for start, end in (found[:1] if own else found)]
        return text, sorted(pieces)

    def lost(self, rendered: str) -> set[str]:
        """The parts of the messages that this rendering leaves out or alters."""
        text, places = self._places(rendered)
        return {
            words.what
            for number, words in enumerate(self._words)
            if not any(shows(text[start:end], words.text) for start, end in places.get(number, ()))
            and (words.marked or not shows(text, words.text))
        }

    def _places(self, rendered: str) -> tuple[str, dict[int, list[tuple[int, int]]]]:
        text, removed = _MARK.sub("", rendered), 0
        places: dict[int, list[tuple[int, int]]] = {}
        opened: set[int] = set()
        for mark in _MARK.finditer(rendered):
            at, number = mark.start() - removed, int(mark[2])
            removed += len(mark[0])
            if number >= len(self._words):
                continue
            words, found = self._words[number].text, places.setdefault(number, [])
            if mark[1]:  # if the template cuts off its end, it reaches as far as it agrees
                found.append((at, at + common_length(words, text[at : at + len(words)])))
                opened.add(number)
            elif number in opened:
                found[-1] = found[-1][0], at
                opened.remove(number)
            else:
                found.append((at - common_length(words[::-1], text[max(at - len(words), 0) : at][::-1]), at))
        return text, places

    def _message(self, message: Message, index: int, marked: bool) -> Message:
        def mark(value: Any, what: str) -> Any:
            if isinstance(value, dict):
                return {key: it if key == "type" and what != CALLS else mark(it, what) for key, it in value.items()}
            if isinstance(value, list):
                return [mark(it, what) for it in value]
            return "".join(self._marked(value, index, what, marked)) if isinstance(value, str) else value

        copy = dict(message)
        if "reasoning_content" in message:
            copy["reasoning_content"] = mark(message["reasoning_content"], REASONING)
        if "content" in message:
            copy["content"] = mark(message["content"], f"{message['role']} text")
        if "tool_calls" in message:
            copy["tool_calls"] = [it | {"function": mark(it["function"], CALLS)} for it in message["tool_calls"]]
        return copy

    def _marked(self, value: str, message: int, what: str, marked: bool) -> Iterator[str]:
        parts = _TAG.split(value)  # the odd ones are tags
        if not "".join(parts[::2]).strip():
            parts = [value]
        thought = max((at for at in range(1, len(parts), 2) if _THOUGHT_ENDS.search(parts[at])), default=0)
        for at, part in enumerate(parts):
            if at % 2 == 0 and (core := part.strip()):
                number = len(self._words)
                self._words.append(_Words(core, message, REASONING if at < thought else what, marked))
                part = part.replace(core, f"\ufdd0{number}\ufdd2{core}\ufdd1{number}\ufdd2", 1) if marked else part
            yield part


def common_length(first: str, second: str) -> int:
    """How many characters the two have in common at their start."""
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def shows(text: str, words: str) -> bool:
    """Whether the words are in the text, as they are or as JSON writes them."""
    return words in text or any(json.dumps(words, ensure_ascii=ascii)[1:-1] in text for ascii in (False, True))
