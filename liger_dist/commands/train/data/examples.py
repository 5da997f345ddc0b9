"""From a row's values to text with the trained parts marked."""

from typing import Any, NamedTuple

from liger_dist.commands.train.data import chat
from liger_dist.commands.train.data.lines import MAX_ROW, NOT_TEXT, too_long
from liger_dist.commands.train.data.rows import Layout, Passage, Row

_LONG_TOKEN = 32  # characters; no text averages more


class Example(NamedTuple):
    text: str
    answers: list[chat.Span] | None  # None: a document, all of which is trained on
    opens: bool = True  # it gets the tokenizer's start token
    closes: bool = True  # and its end token


def examples(row: Row | Passage, layout: Layout, tokenizer: Any, seq_len: int) -> tuple[Example, ...]:
    """One example, or chosen and rejected, or none for an empty row."""
    if isinstance(row, Passage):
        if layout.pairs:
            raise ValueError(f'{row.where}: plain text has no "chosen" and "rejected"; use JSON Lines, CSV or Parquet')
        return (Example(row.text, None, row.first, row.last),)
    values = layout.select(row)
    try:
        found = (_pair if layout.pairs else _single)(values, tokenizer, _LONG_TOKEN * seq_len)
    except ValueError as error:
        raise ValueError(f"{row.where}: {error}") from None
    for example in found:
        if len(example.text) > MAX_ROW:
            raise too_long(row.where)
        if (bad := NOT_TEXT.search(example.text.replace("\0", ""))) is not None:
            raise ValueError(f"{row.where}: {bad[0]!r} is half of a character; remove it or complete the pair")
    return found


def _single(values: dict[str, Any], tokenizer: Any, horizon: int) -> tuple[Example, ...]:
    if "prompt" in values:
        empty = _empty(values["completion"])
        return () if empty else (_answer(values, "completion", tokenizer, horizon),)
    if all(map(_empty, values.values())):
        return ()
    if "text" in values:
        return (Example(_string(values["text"], "text"), None),)
    return (_conversation(chat.parse(values["messages"], "messages"), 0, tokenizer, horizon),)


def _pair(values: dict[str, Any], tokenizer: Any, horizon: int) -> tuple[Example, ...]:
    sides = ("chosen", "rejected")
    for side in sides:
        if _empty(values[side]):
            raise ValueError(f'"{side}" is empty; a preference needs both answers')
    if all(isinstance(values[side], list) for side in sides):
        chosen, rejected = (chat.parse(values[side], side) for side in sides)
        # Whole conversations hold their own prompt: the turns that they share.
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        if shared:
            values = {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}
    if "prompt" not in values:
        raise ValueError('no "prompt"; a row needs prompt, chosen and rejected')
    return tuple(_answer(values, side, tokenizer, horizon) for side in sides)


def _answer(values: dict[str, Any], column: str, tokenizer: Any, horizon: int) -> Example:
    prompt, answer = values["prompt"], values[column]
    if isinstance(prompt, list) or isinstance(answer, list):
        before, after = _turns(prompt, "prompt", "user"), _turns(answer, column, "assistant")
        return _conversation(before + after, len(before), tokenizer, horizon)
    prompt = _string(prompt, "prompt")
    text = prompt + _string(answer, column)
    return Example(text, [(len(prompt), len(text))])


def _turns(value: Any, column: str, role: str) -> list[chat.Message]:
    return chat.parse(value, column) if isinstance(value, list) else [{"role": role, "content": _string(value, column)}]


def _conversation(messages: list[chat.Message], first: int, tokenizer: Any, horizon: int) -> Example:
    # The template writes the start and end tokens itself.
    return Example(*chat.render(tokenizer, messages, first, horizon), opens=False, closes=False)


def _empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _string(value: Any, column: str) -> str:
    if type(value) not in (str, int):
        raise ValueError(f'"{column}" must be text, not {"null" if value is None else repr(value)[:60]}')
    return str(value)
