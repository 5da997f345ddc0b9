"""A tokenizer's chat template, and the tokens that end the assistant's turn in it."""

import re
from collections.abc import Iterable, Mapping
from datetime import date

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from liger_dist.commands.train.data.messages import REASONING, Message

_DIRECTIVES = ["%F", "%D", "%T", *(f"%{flag}{code}" for flag in ("", "-") for code in "aAbBdeHIjmMpSuUwWxXyYzZ")]


class Template:
    """`stops` are the ids at which the model's generation stops. The template is told that it is `today`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Iterable[int], today: date) -> None:
        self._tokenizer, self._variables = tokenizer, tokenizer.special_tokens_map
        self.source, self.eos = str(tokenizer.chat_template), tokenizer.eos_token
        self.exists, self.dated = bool(tokenizer.chat_template), "strftime_now" in self.source
        # A macro of this name hides transformers' function, which reads the clock.
        table = "".join(f"|replace('{it}', '{today.strftime(it)}')" for it in _DIRECTIVES)
        self._clock = "{% macro strftime_now(format) %}{{ format" + table + " }}{% endmacro %}" if self.dated else ""
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.special = _any_of(token.content for token in added.values() if token.special)
        self._added = _any_of(token.content for token in added.values())
        self._stops = {added[index].content for index in (*stops, tokenizer.eos_token_id) if index in added}
        self.header, self.ends, self._end_of_turn = "", _any_of(self._stops), ""
        self.version = self.source, self._clock, sorted(self._stops)  # all that its results depend on
        self._learn()

    def render(self, messages: list[Message], arguments: Mapping[str, object], prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant would start to write."""
        if not self.exists:
            raise ValueError(
                "the tokenizer has no chat template; give --chat-template a Jinja file or a model that has one"
            )
        try:
            source = self.choose(arguments.get("tools"))
            # `apply_chat_template` would drop a null content, which is what some templates know a tool call by.
            options = {**self._variables, **arguments, "chat_template": source, "add_generation_prompt": prompt}
            return render_jinja_template([list(map(_with_aliases, messages))], **options)[0][0]
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def choose(self, tools: object) -> str:
        """The template's text, with its clock stopped. A tokenizer may have another one for tools."""
        return self._clock + self._tokenizer.get_chat_template(None, tools)

    def should_stop_at(self, token: str) -> bool:
        """Whether generation should stop at this token, now that an answer has been trained with it."""
        return token in self._stops or token == self._end_of_turn

    def _learn(self) -> None:
        """Render a sample to find what opens an answer and what ends it. A base model does not stop at that end."""
        roles = ("user", "assistant", "user")
        talk = [{"role": role, "content": f"sample{index}"} for index, role in enumerate(roles)]
        for sample in (talk, [it | {"content": [{"type": "text", "text": it["content"]}]} for it in talk]):
            try:
                asked, last, followed = (self.render(sample[:count], {}) for count in (1, 2, 3))
                self.header = self.render(sample[:1], {}, prompt=True).removeprefix(asked).rpartition("sample0")[2]
            except ValueError:
                continue
            if "sample1" in last:
                last, followed = last.partition("sample1")[2], followed.partition("sample1")[2].partition("sample2")[0]
                end = self.special.search(followed) or self._added.match(last.lstrip())
                if end and not self.ends.search(followed):
                    # Where the last answer has a stop of its own, this token may also occur inside an answer.
                    self._end_of_turn = "" if self.ends.search(last) else end[0]
                    self.ends = _any_of({*self._stops, end[0]})
                return


def _with_aliases(message: Message) -> Message:
    """Templates know reasoning by several names."""
    return (
        message | dict.fromkeys(REASONING, message["reasoning_content"]) if "reasoning_content" in message else message
    )


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
