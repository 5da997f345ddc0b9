"""The parts of a rendered conversation that the assistant would generate, each with the token that stops it."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby

from liger_dist.commands.train.data.marks import Marks, Piece, common_length
from liger_dist.commands.train.data.messages import Message
from liger_dist.commands.train.data.template import Template

Span = tuple[int, int]

_UNFINISHED = re.compile(r"<[^<>\s]*\Z")


class Answers:
    """Between the words of two messages stands the template's own text: the end of one turn, the start of the next.

    `text` may gain a stop token at its end. `stops` has the token that ends each answer, or "" where none does.
    """

    def __init__(self, template: Template, marks: Marks, arguments: Mapping[str, object], rendered: str) -> None:
        self._template, self._marks, self._arguments = template, marks, arguments
        self.text, self._pieces = marks.find(rendered)
        self.stops: set[str] = set()

    def spans(self, trained: set[int], horizon: int) -> Iterator[Span]:
        """Each span costs a rendering, so those that start past `horizon` characters are not looked for."""
        runs = [list(run) for _, run in groupby(self._pieces, lambda piece: piece.message)]
        begun: set[int] = set()
        for at, run in enumerate(runs):
            index, after = run[0].message, runs[at + 1][0] if at + 1 < len(runs) else None
            previous = runs[at - 1][-1].end if at else 0
            if index in trained and (previous <= horizon or not begun):
                # A template may put a tool's result in the middle of the message that called for it.
                start = run[0].start if index in begun else self._start(index, previous, run[0].start)
                begun.add(index)
                yield start, self._end(run[-1], after)

    def _start(self, index: int, previous: int, own: int) -> int:
        """Where the prompt for this message ends, between the words before it and its own."""
        between, earlier = self.text[previous:own], self._marks.messages[:index]
        prompt = self._tail(earlier, prompt=True)
        if prompt is not None and between.startswith(prompt):
            return previous + len(prompt)
        # The turns before are written in another way once this one follows, or the prompt opens a thought.
        header = self._template.header
        if prompt is not None and (closed := self._tail(earlier)) is not None:
            common = _common_prefix(prompt, closed)
            length = _common_prefix(prompt, between)
            if length >= common and (length > common or len(between) == length or not prompt[common:].strip()):
                return previous + length
            header = prompt[common:]
        for length in range(len(header), 0, -1):
            if (
                _common_prefix(header, header[:length]) == length
                and header[:length].strip()
                and header[:length] in between
            ):
                return previous + between.rindex(header[:length]) + length
        return own

    def _end(self, last: Piece, after: Piece | None) -> int:
        template, messages = self._template, self._marks.messages[: last.message + 1]
        between = self.text[last.end : after and after.start]
        ends = list(template.ends.finditer(between))
        if after is None:
            ends.sort(key=lambda end: not template.should_stop_at(end[0]))
        if ends:
            self.stops.add(ends[0][0])
            return last.end + ends[0].end()
        if after is None:
            return self._close(last, messages, between)
        length = _common_prefix(self._tail(messages, last) or "", between)
        specials = [it for it in template.special.finditer(between) if not between[it.end() : length].strip()]
        if specials and not between[length : specials[0].start()].strip():
            return last.end + specials[0].end()
        if self._marks.messages[after.message]["role"] != "assistant":
            self.stops.add("")
        return last.end + length

    def _close(self, last: Piece, messages: list[Message], rest: str) -> int:
        """The text ends with no stop token. It gets the one that the next turn would start with, or the end token."""
        calls = messages[-1].get("tool_calls")
        following = {
            "role": "tool" if calls else "user",
            "content": "sample",
            "tool_call_id": calls and calls[0].get("id"),
        }
        tail = (self._tail([*messages, following], last) or "").partition("sample")[0]
        if (end := self._template.ends.search(tail)) and tail.startswith(rest.rstrip()):
            self.text = self.text[: last.end] + tail[: end.end()]
            self.stops.add(end[0])
        elif not any(rest.rstrip().endswith(it) for it in self._template.special.findall(rest)) or not calls:
            self.text += self._template.eos or ""
            self.stops.add(self._template.eos or "")
        return len(self.text)

    def _tail(self, messages: list[Message], piece: Piece | None = None, prompt: bool = False) -> str | None:
        """What follows `piece`, or else the last words, when these messages are all that there is."""
        try:
            text, pieces = self._marks.find(self._template.render(messages, self._arguments, prompt))
        except ValueError:  # a template may refuse half a conversation
            return None
        if piece is not None:
            words = self.text[piece.start : piece.end]
            pieces = [it for it in pieces if it.message == piece.message and text[it.start : it.end] == words]
        return text[pieces[-1].end :] if pieces else None if piece else text


def _common_prefix(first: str, second: str) -> int:
    """The length of what both start with, less a tag or a word that only begins alike."""
    length = common_length(first, second)
    if length == len(first):
        return length
    if (tag := _UNFINISHED.search(first, 0, length)) is not None:
        return tag.start()
    while length and first[length - 1 : length + 1].isalnum():
        length -= 1
    return length
