"""Chat data as it is published, under templates of many shapes."""

import copy
import json
import random
import re

import pytest

from tests.commands.train.support import sentence

TAGS = ["<go>", "<halt>", "<you>", "<me>", "<it>", "<wait>"]
TEXT = "{{ m.content or '' }}"


def calls(arguments="c.function.arguments | tojson"):
    return "{% for c in m.tool_calls or [] %}({{ c.function.name }}={{ " + arguments + " }}){% endfor %}"


def framed(body, first="", prompt=""):
    turns = "{% for m in messages %}<go>{{ m.role }}|" + body + "<halt>\n{% endfor %}"
    return first + turns + "{% if add_generation_prompt %}<go>assistant|" + prompt + "{% endif %}"


LATEST = "'user' not in messages[loop.index:] | map(attribute='role') | list"
# Each with the tokens that generation stops at, apart from the end token.
SHAPES = {
    "lists tools": (framed(TEXT + calls(), "{% if tools %}<go>tools|{{ tools | tojson }}<halt>{% endif %}"), "<halt>"),
    "joins arguments on": (framed("{{ (m.content or '') | trim }}" + calls("'' + c.function.arguments")), "<halt>"),
    "walks arguments": (
        framed(TEXT + "{% for c in m.tool_calls or [] %}({{ c.function.name }}={{ '{' }}"
               '{% for k, v in c.function.arguments.items() %}"{{ k }}": "{{ v }}"{% endfor %}}){% endfor %}'),
        "<halt>",
    ),
    "wants parts": (framed("{% for p in m.content or [] %}{{ p.text }}{% endfor %}" + calls()), "<halt>"),
    "has tags only": (
        "{% for m in messages %}{{ {'assistant': '<me>', 'tool': '<it>'}.get(m.role, '<you>') }}" + TEXT + calls()
        + "{% endfor %}{% if add_generation_prompt %}<me>{% endif %}",
        "<you> <it>",
    ),
    "brackets questions": (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + TEXT + calls()
        + "</s>{% else %}[ASK]{{ m.content }}[/ASK]{% endif %}{% endfor %}",
        "",
    ),
    "puts results inside": (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<me>{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<go>{{ m.role }}|{% endif %}" + TEXT + calls()
        + "{{ '<wait>' if m.tool_calls else '<halt>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<go>assistant|{% endif %}",
        "<halt> <wait>",
    ),
    "keeps the latest thought": (
        framed("{% if m.thinking and " + LATEST + " %}<think>{{ m.thinking }}</think>{% endif %}" + TEXT + calls()),
        "<halt>",
    ),
}  # fmt: skip


def user(content="a cat"):
    return {"role": "user", "content": content}


def answer(content="sat", **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, content=None):
    return answer(content, tool_calls=[{"type": "function", "function": {"name": "look", "arguments": arguments}}])


@pytest.fixture
def chat(read, tokenizer):
    """Reads rows under a template. Returns what is trained on in each; `chat.text` and `chat.said` have the rest."""
    own = copy.deepcopy(tokenizer)
    own.add_special_tokens({"additional_special_tokens": TAGS})

    def chat(template, *rows, stops="<halt>", name="a.json", **options):
        own.chat_template, ids = template, own.convert_tokens_to_ids(stops.split())
        shown = read(name, json.dumps(rows) if rows else None, using=own, seq_len=2000, stops=ids, **options)
        chat.text, chat.said = re.sub(r"\[\[|\]\](?!\])", "", "".join(shown)), str(read.summary)
        chat.stops = own.convert_ids_to_tokens(read.summary.stops)
        return [re.findall(r"(?s)\[\[(.*?)\]\]", each) for each in shown]

    return chat


@pytest.mark.parametrize("shape", SHAPES)
def test_just_what_the_assistant_wrote_is_trained_on_with_its_stop_token(chat, shape):
    (template, stops), generator, rows, expected = SHAPES[shape], random.Random(0), [], []
    for _ in range(25):
        # Every role says the same few words, so that only their places tell them apart.
        messages, written = [], []
        for _ in range(generator.randint(1, 3)):
            messages.append(user(sentence(generator, 1, 2)))
            if generator.random() < 0.5:
                arguments, words = {"at": sentence(generator, 1, 2)}, generator.choice([None, "", "the cat"])
                messages.append(call(generator.choice([arguments, json.dumps(arguments)]), words))
                messages.append({"role": "tool", "content": sentence(generator, 1, 2)})
                written.append(f"{words or ''}(look={json.dumps(arguments, ensure_ascii=False)})")
            messages.append(answer(sentence(generator, 1, 2), weight=int(not written or generator.random() < 0.7)))
            written += [messages[-1]["content"]] * messages[-1]["weight"]
        rows.append({"messages": messages})
        expected.append(written)
    stop = re.compile(f"({'|'.join(['</s>', *stops.split()])})$")
    trained = chat(template, *rows, stops=stops)
    assert all(stop.search(run) for runs in trained for run in runs)
    assert [[stop.sub("", run).replace("\\u00e9", "é") for run in runs] for runs in trained] == expected
    assert "\n" not in chat.said


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"messages": [user(), answer(reasoning_content="hm")]}, "reasoning"),
        ({"messages": [user(), answer("<think>hm</think>sat")]}, "reasoning"),
        ({"messages": [user(), call({"at": "mat"}, "sat")]}, "tool calls"),
        ({"messages": [user(), answer()], "tools": [{"name": "look"}]}, '"tools"'),
        ({"messages": [user(), answer(mood="glad")]}, '"mood" of a message'),
        ({"messages": [user(), answer()], "chat_template_kwargs": {"tone": "dry"}}, '"tone"'),
        ({"messages": [user(), answer()], "system": "be brief"}, "system text"),
        ({"messages": [user(), answer()], "context": "the log"}, 'a column "context"'),
    ],
)
def test_what_never_reaches_the_tokens_is_counted(chat, row, lost):
    template = framed("{{ m.content.split('</think>')[-1] if m.role != 'system' }}")
    assert chat(template, row, {"messages": [user(), answer()]}, row) == [["sat<halt>"]] * 3
    assert re.findall(r"\n  (\d+) with (.*?) that", chat.said) == [("2", lost)]


def test_reasoning_is_trained_on_under_any_of_its_names(chat):
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "sat"}]
    last = [answer(reasoning_content="hm"), answer(reasoning="hm"), answer(parts)]
    rows = [{"messages": [user(), answer("ran", thinking="so"), user(), each]} for each in last]
    assert chat(SHAPES["keeps the latest thought"][0], *rows) == [["ran<halt>", "<think>hm</think>sat<halt>"]] * 3
    assert "3 with reasoning that the chat template leaves out" in chat.said


def test_what_the_prompt_opens_is_not_trained_on(chat):
    template = framed("{{ '<think>' ~ m.reasoning ~ '</think>' if m.reasoning }}" + TEXT, prompt="<think>")
    assert chat(template, {"messages": [user(), answer(reasoning="hm")]}) == [["hm</think>sat<halt>"]]


def test_tools_a_system_column_arguments_and_the_date_reach_the_template(chat):
    template = "{{ tone }} {{ strftime_now('%d %b %Y') }}" + SHAPES["lists tools"][0]
    tools = [{"type": "function", "function": {"name": "look"}}]
    row = {"messages": [user(), answer()], "system": "be brief", "chat_template_kwargs": {"tone": "dry"}}
    assert chat(template, row | {"tools": json.dumps(tools)}) == [["sat<halt>"]] and "\n" not in chat.said
    assert chat.text.startswith(f"dry 03 Feb 2001<go>tools|{json.dumps(tools)}<halt><go>system|be brief<halt>")


def test_calls_are_spelt_as_the_template_wants(chat):
    if_null = framed("{% if m.content is none %}" + calls() + "{% else %}{{ m.content }}{% endif %}")
    assert chat(if_null, {"messages": [user(), call({"at": 1}, "")]}) == [['(look={"at": 1})<halt>']]
    by_key = framed("{{ raise_exception('no call') if 'tool_calls' in m else m.content }}")
    rows = [{"messages": [user(), answer(tool_calls=none)]} for none in (None, [])]
    assert chat(by_key, *rows) == [["sat<halt>"]] * 2


def test_parquet_gives_a_call_no_arguments_of_another(chat, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"messages": [user(), call(arguments, "")]} for arguments in ({"at": "mat"}, {"times": 2})]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    trained = chat(SHAPES["lists tools"][0], name="a.parquet")
    assert trained == [['(look={"at": "mat"})<halt>'], ['(look={"times": 2})<halt>']]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "a\n\ncat"}, {"from": "gpt", "value": "sat"}]},
        {"instruction": "a", "input": "cat", "output": "sat"},
        {"instruction": "a\n\ncat", "input": "", "output": "sat"},
        {"messages": [user([{"type": "text", "text": "a\n\ncat"}]), answer([{"type": "text", "text": "sat"}])]},
    ],
)
def test_published_layouts_are_one_conversation(chat, row):
    assert chat(framed(TEXT), row) == [["sat<halt>"]] and "\n" not in chat.said
    assert chat.text.replace(">\n", ">") == "<go>user|a\n\ncat<halt><go>assistant|sat<halt>"


def test_a_question_that_is_missing_is_counted(chat):
    assert chat(framed(TEXT), {"instruction": None, "output": "sat"}) == [["sat<halt>"]]
    assert "1 kept with an empty prompt" in chat.said


def test_pairs_have_their_prompt_once(chat):
    sides = {"chosen": [answer()], "rejected": [answer("ran")]}
    whole = {side: [user(), *messages] for side, messages in sides.items()}
    trained = chat(framed(TEXT), {"prompt": "a cat"} | sides, {"prompt": "a cat"} | whole, pairs=True)
    assert trained == [["sat<halt>"], ["ran<halt>"]] * 2 and chat.text.count("a cat") == 4
    assert chat("", {"chosen": "a cat sat", "rejected": "a cat slept"}, pairs=True) == [[" sat</s>"], [" slept</s>"]]


def test_a_base_model_learns_the_templates_end_of_turn(chat):
    assert chat(framed(TEXT), {"messages": [user(), answer()]}, stops="") == [["sat<halt>"]]
    assert chat.stops == ["<halt>"]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [(answer(weight=0.5), "has the weight 0.5"), (answer([{"type": "image"}]), "has a part of type 'image'")],
)
def test_what_cannot_be_trained_on_as_asked_is_refused(chat, message, complaint):
    with pytest.raises(ValueError, match=f"line 1: message 2 .* {complaint}"):
        chat(framed(TEXT), {"messages": [user(), message]})
