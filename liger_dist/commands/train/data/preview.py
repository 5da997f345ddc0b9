"""Sequences as text again, to show what is trained on."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from liger_dist.commands.train.data.store import Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def show(tokens: Tokens | Sequence[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    """The text of the tokens, with [[ and ]] around the parts that are trained on."""
    return "".join(f"[[{text}]]" if trained else text for trained, text in _runs(tokens, tokenizer))


def described(tokens: Tokens, tokenizer: "PreTrainedTokenizerBase") -> dict[str, str | list[str]]:
    whole = _decode([max(token, ~token) for token in tokens.tolist()], tokenizer)
    return {"text": whole, "trained": [text for trained, text in _runs(tokens, tokenizer) if trained]}


def _runs(tokens: Tokens | Sequence[int], tokenizer: "PreTrainedTokenizerBase") -> Iterator[tuple[bool, str]]:
    before: list[int] = []
    for trained, run in groupby(map(int, tokens), lambda token: token >= 0):
        ids = [max(token, ~token) for token in run]
        # Many tokenizers drop the space that starts a text, so a run is decoded behind the token before it.
        lead, text = _decode(before, tokenizer), _decode(before + ids, tokenizer)
        yield trained, text[len(lead) :] if text.startswith(lead) else _decode(ids, tokenizer)
        before = ids[-1:]


def _decode(ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
