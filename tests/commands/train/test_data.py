import codecs
import copy
import csv
import gzip
import io
import json
import random
import re
import time
import tracemalloc

import numpy as np
import pytest
import torch

from liger_dist.commands.train.data import batches, store
from liger_dist.commands.train.data.lines import MAX_ROW
from liger_dist.commands.train.data.preview import show
from liger_dist.commands.train.data.rows import Layout
from liger_dist.commands.train.data.samples import Samples, samples_of
from liger_dist.commands.train.data.store import Store
from tests.commands.train.support import encode, sample_rows, sentence, write_rows

ROWS = [
    {"prompt": "the cat,", "completion": " sat; on\na mat"},
    {"prompt": 'a "dog"', "completion": " café"},
]
SHOWN = ["<s>the cat,[[ sat; on\na mat</s>]]", '<s>a "dog"[[ café</s>]]']
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TALK = [
    {"role": "system", "content": "the log"},
    {"role": "user", "content": "a cat"},
    {"role": "assistant", "content": "a cat"},
    {"role": "user", "content": "then"},
    {"role": "assistant", "content": "slept"},
]


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


FORMS = {
    "lines.jsonl": LINES,
    "blank lines.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "joined.jsonl": LINES.replace("}\n", "}\n\ufeff"),
    "case.JSONL": LINES.replace('"prompt"', '"Prompt"').replace('"completion"', '" COMPLETION"'),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "lines.json": LINES,
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "title.csv": 'Prompt, and "its answer\n,,\nsep=;\n' + table(";", ("Prompt", "COMPLETION")) + ";\n\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "joined.csv": table().replace('"a ""dog', '\ufeffprompt,completion\n"a ""dog'),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them_give_the_same_tokens(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            assert read(name, FORMS[name].replace("\n", end).encode(encoding)) == SHOWN, (encoding, end)
    assert read(name + ".gz", gzip.compress(FORMS[name].encode(), mtime=0)) == SHOWN
    assert read(name, FORMS[name].replace("\ufeff", "").encode("cp1252"), encoding="cp1252") == SHOWN


def test_a_fence_is_dropped_only_where_it_closes_one_above_the_header(read):
    assert read("a.csv", "```\ntext\nthe cat\n```\n") == ["<s>[[the cat</s>]]"]
    assert read("a.csv", "text\nthe cat\n```\n") == ["<s>[[the cat</s><s>```</s>]]"]


def test_a_weight_may_be_written_as_text(read):
    turns = [{"role": "assistant", "content": it, "weight": str(at)} for at, it in enumerate(("cat", "dog"))]
    (shown,) = read("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "a"}, *turns]}))
    assert re.findall(r"\[\[(.*?)]]", shown) == ["dog</s>"]


@pytest.mark.parametrize("start", ["一个人", "\u3000\u3000天下", "“So”", "%PDF-1.4", "# coding: cp1252"])
def test_no_first_word_misleads_about_the_encoding(read, start):
    text = f"{start} café\nthe cat sat"
    for encoding in ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert read("a.txt", text.encode(encoding)) == [f"<s>[[{text}</s>]]"], encoding


def test_only_a_byte_order_mark_overrules_the_named_encoding(read):
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert read("a.jsonl", LINES.encode(encoding), encoding="cp1252") == SHOWN
    with pytest.raises(ValueError, match="line 2: this is not UTF-8"):
        read("a.jsonl", codecs.BOM_UTF8 + LINES.encode("cp1252"), encoding="cp1252")
    assert read("a.txt", "体の機能は最小限".encode("utf-16-be"), encoding="utf-16-be") == [
        "<s>[[体の機能は最小限</s>]]"
    ]


def test_documents_are_packed_with_an_end_token_between_them(read, tmp_path):
    assert read("a.jsonl", '{"text": "a cat sat"}\n{"text": "a dog"}', seq_len=4) == [
        "<s>[[a cat sat]]",
        "</s>[[<s>a dog]]",
    ]
    clean = read("a.txt", "the cat\n\nthe dog")
    assert clean == ["<s>[[the cat\n\nthe dog</s>]]"]
    assert read("b.txt", codecs.BOM_UTF8 + b"\r\n\r\nthe cat\r\n\r\nthe dog\r\n \r\n") == clean


def test_a_long_text_file_is_one_document_with_nothing_lost(read, tokenizer, tmp_path):
    generator = random.Random(0)
    text = "\n".join(sentence(generator) + "\n" * generator.randint(0, 1) for _ in range(5000)).strip()
    shown = "".join(read("long.txt", text, seq_len=10**6))
    assert shown == f"<s>[[{text}</s>]]" and read.summary.rows == 1


def test_a_comma_is_text_in_a_table_of_one_column(read):
    assert read("a.csv", 'Text\nthe cat, a dog\n"a ""mat"""\n') == ['<s>[[the cat, a dog</s><s>a "mat"</s>]]']


def test_cells_arrive_as_written(read):
    for comma in (",", ", "):
        table = f"prompt{comma}completion\n  a cat{comma}   sat\nPrompt{comma}Completion\n"
        assert read("a.csv", table) == ["<s>  a cat[[   sat</s>]]", "<s>Prompt[[Completion</s>]]"]
    assert read("a.tsv", 'prompt\tcompletion\na\t"so" it ran\nb\t2"\n') == ['<s>a[["so" it ran</s>]]', '<s>b[[2"</s>]]']


def test_a_row_may_have_a_list_called_data(read):
    rows = "".join(json.dumps({"data": [{"a": 1}]} | row) + "\n" for row in ROWS)
    assert read("a.jsonl", rows) == SHOWN and '2 with a column "data" that is not used' in str(read.summary)


def test_pairs_that_are_the_same_once_cut_are_dropped_and_counted(read):
    rows = [
        {"prompt": "a", "chosen": " cat sat on a " + end, "rejected": " cat sat on a log"} for end in ("mat", "log")
    ]
    rows.append({"prompt": "a", "chosen": " cat", "rejected": " dog"})
    assert len(read("a.json", json.dumps(rows), seq_len=5, pairs=True)) == 2
    assert "2 dropped because chosen and rejected are the same within --seq-len 5" in str(read.summary)


def test_columns_chooses_and_renames(read):
    row = json.dumps({"text": "a log", "Question": "a cat", "answer": " sat"})
    columns = Layout.parse_columns("prompt=question, completion=Answer")
    assert read("a.jsonl", row, columns=columns) == ["<s>a cat[[ sat</s>]]"]


def test_a_folder_is_read_in_order_of_name_without_its_readme(read, tmp_path):
    (tmp_path / "set" / "more").mkdir(parents=True)
    write_rows(tmp_path / "set" / "a.jsonl", ROWS[:1])
    write_rows(tmp_path / "set" / "more" / "b.jsonl", ROWS[1:])
    for name in ("README.md", "._a.jsonl", "logo.png"):
        (tmp_path / "set" / name).write_text("no data")
    assert read("set") == SHOWN


def test_parquet(read, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([row | {"id": 1} for row in ROWS]), tmp_path / "a.parquet")
    assert read("a.parquet") == SHOWN
    with pytest.raises(ValueError, match=r"b\.parquet: cannot be read as Parquet"):
        read("b.parquet", (tmp_path / "a.parquet").read_bytes()[:-9])


def test_a_hub_name_is_streamed_through_datasets(tmp_path, tokenizer, monkeypatch):
    datasets = pytest.importorskip("datasets")
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        return datasets.Dataset.from_list(ROWS).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    summary = encode("owner/name/subset:test", tokenizer, tmp_path)
    assert calls == [(("owner/name", "subset"), {"split": "test", "streaming": True})]
    assert summary.rows == 2 and show(summary.first[0], tokenizer) == SHOWN[0]


def test_chat_trains_on_every_answer_and_nothing_else(read):
    expected = (
        "<s><turn>system\nthe log</s><turn>user\na cat</s><turn>assistant\n[[a cat</s>]]"
        "<turn>user\nthen</s><turn>assistant\n[[slept</s>]]"
    )
    assert read("a.jsonl", json.dumps({"messages": TALK}), seq_len=99) == [expected]
    assert read("a.csv", 'messages\n"' + json.dumps(TALK).replace('"', '""') + '"', seq_len=99) == [expected]
    last_only = read("b.jsonl", json.dumps({"prompt": TALK[:-1], "completion": TALK[-1:]}), seq_len=99)
    assert last_only == [expected.replace("[[a cat</s>]]", "a cat</s>")]


def test_chat_with_a_template_that_rewrites_earlier_turns(read, tokenizer):
    thinking = copy.deepcopy(tokenizer)
    thinking.chat_template = tokenizer.chat_template.replace(
        "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}hm {% endif %}{{ m.content }}"
    )
    (shown,) = read("a.jsonl", json.dumps({"messages": TALK}), seq_len=99, using=thinking)
    assert re.findall(r"\[\[(.*?)\]\]", shown) == ["a cat</s>", "hm slept</s>"]


def test_pairs_as_text_and_as_whole_conversations(read):
    row = {"prompt": "a cat", "chosen": " sat", "rejected": " ran"}
    assert read("a.jsonl", json.dumps(row), pairs=True) == ["<s>a cat[[ sat</s>]]", "<s>a cat[[ ran</s>]]"]
    row = {"chosen": TALK, "rejected": [*TALK[:-1], {"role": "assistant", "content": "ran"}]}
    shown = read("b.jsonl", json.dumps(row), seq_len=99, pairs=True)
    assert [re.findall(r"\[\[(.*?)\]\]", side) for side in shown] == [["slept</s>"], ["ran</s>"]]


def test_odd_text_is_kept_as_it_is_and_counted(read):
    assert read("a.csv", "prompt,completion\n,cafe\u0301\n") == ["<s>[[cafe\u0301</s>]]"]
    assert re.search("1 kept with an empty prompt.*\n.*1 kept with text that is not .* NFC", str(read.summary))


def test_cut_and_dropped_rows_are_counted(read, tmp_path):
    rows = [("a", " cat"), ("a", " cat" * 9), ("a" + " cat" * 9, " sat"), ("a", ""), ("a", None)]
    write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in rows])
    assert read("a.jsonl", seq_len=5) == ["<s>a[[ cat</s>]]", "<s>a[[ cat cat cat]]"]
    report = str(read.summary)
    assert report.startswith("5 rows, 2 sequences, 9 tokens, 5 trained on")
    for count, what, line in ((1, "cut", 2), (1, "dropped because the prompt", 3), (2, "dropped as empty", 4)):
        assert re.search(rf"{count} {what}.*a\.jsonl, line {line}\)", report)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", LINES + '\n{"prompt": "a"\n' + LINES, "line 4: broken JSON"),
        ("a.jsonl", LINES + '{"prompt": "a', "line 3: broken JSON"),
        ("a.json", json.dumps(ROWS)[:-1], 'line 1: broken JSON: "," or "]"'),
        ("a.jsonl", LINES + '"a cat"', "line 3: a row must be a JSON object"),
        ("a.jsonl", LINES + '{"prompt": "a"}', 'line 3: no "completion"'),
        ("a.jsonl", '{"body": "a"}', 'line 1: no column to train on among "body"'),
        ("a.jsonl", '{"text": "a", "text": "b"}', 'line 1: the key "text" is there twice'),
        ("a.jsonl", '{"text": "a", "Text": "b"}', 'line 1: there are two columns called "text"'),
        ("a.jsonl", '{"text": "a", "prompt": "b", "completion": "c"}', "line 1: this row can be read in 2 ways"),
        ("a.jsonl", '{"text": ["a"]}', 'line 1: "text" must be text'),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* is half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "line 1: .*recursion"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "line 1: message 1 .* role 'robot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "nothing to train on(?s:.*)no answer"),
        ("a.jsonl", LINES.encode("cp1252"), "line 2: this is not UTF-8 text.*--encoding"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot read on"),
        ("a.jsonl", "", "nothing to train on"),
        ("a.csv", table() + "a,b,c\n", "line 5: 3 cells under a header of 2"),
        ("a.csv", table() + 'a,"b\nc,d\n', "line 5: broken CSV"),
        ("a.csv", "title\nprompt;answer\na;b\n", 'line 2: no "completion" among "prompt", "answer"'),
        ("a.csv", "id,kind,body\n1,text,a cat\n2,text,a dog\n", "line 1: no column to train on.*--columns"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', "line 2: a quote joins this line"),
        ("a.csv", "text,Text\na,b\n", 'line 1: there are two columns called "text"'),
        ("a.txt", "the cat sat on a mat\nand then a dog ran\0", "line 2: there is a NUL"),
        ("a.xlsx", "", "cannot tell the format"),
        ("a.txt", None, "no such file"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_broken_names_the_file_the_line_and_the_cause(read, name, content, complaint):
    with pytest.raises(ValueError, match=re.escape(name) + ".*" + complaint):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}\n{"prompt": "a", "chosen": "b"}', 'no "rejected"'),
        ("a.csv", "prompt,chosen,rejected\na,b,\n", '"rejected" is empty'),
    ],
)
def test_a_pair_without_rejected_is_named(read, name, content, complaint):
    with pytest.raises(ValueError, match=f"{name}, line 2: {complaint}"):
        read(name, content, pairs=True)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.txt", "a\n", "a"), ("a.jsonl", '\n{"text": "', "a"), ("a.csv", 'text\n"', "a" * 99 + "\n")],
    ids=["text", "json", "csv"],
)
def test_an_overlong_row_is_refused_without_reading_all_of_it(read, name, start, filler):
    # Were it read to its end, the complaint would be about the last byte.
    content = (start + filler * (3 * MAX_ROW // len(filler))).encode() + b"\xff"
    with pytest.raises(ValueError, match=f"{name}, line 2: this row is longer than the limit of 10,000,000"):
        read(name, content)


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "json", "csv"])
def test_ten_times_the_data_takes_the_same_memory_and_linear_time(tmp_path, tokenizer, suffix):
    texts = [row["text"] * 30 for row in sample_rows(["text"], 350)]

    def cost(copies):
        rows = [{"text": text} for text in texts] * copies
        lines = {"jsonl": map(json.dumps, rows), "json": [json.dumps(rows)]}.get(suffix, ["text", *texts * copies])
        (path := tmp_path / f"data.{suffix}").write_text("\n".join(lines))
        tracemalloc.start()
        began = time.process_time()
        encode(str(path), tokenizer, tmp_path / "store", 128)
        costs = time.process_time() - began, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return costs

    (small_time, small_memory), (large_time, large_memory) = cost(1), cost(10)
    assert large_memory < 1.5 * small_memory
    assert large_time < 2 * 10 * small_time  # twice, for the noise of a shared machine; quadratic would be 100


@pytest.mark.parametrize("count", [1, 2, 7, 256, 1000])
def test_each_pass_takes_every_sample_once_in_its_own_order(count):
    order = [index for step in range(1, 2 * count + 1) for index in samples_of(step, 1, count, seed=0)]
    assert sorted(order[:count]) == sorted(order[count:]) == list(range(count))
    assert samples_of(1, 2 * count, count, seed=0) == order
    if count > 2:
        assert order[:count] != order[count:] and samples_of(1, count, count, seed=1) != order[:count]


def test_the_order_never_changes_between_releases():
    assert samples_of(3, 4, 1000, seed=0) == [203, 781, 735, 366]


def rows_of(lengths):
    return [[[np.r_[~5, np.full(length - 1, 5)].astype(np.int32)]] for length in lengths]


@pytest.mark.parametrize("as_documents", [False, True])
def test_ranks_and_forwards_share_out_a_step_exactly_and_evenly(as_documents):
    generator = random.Random(0)
    for _ in range(100):
        size, ranks, forwards = (generator.randint(1, most) for most in (30, 4, 3))
        lengths = [2 + int(generator.lognormvariate(3, 0.8)) for _ in range(size)]
        most = generator.choice([None, -(-size // (ranks * forwards))])
        samples = rows_of(lengths)
        shares, whole = batches.spread(samples, ranks, forwards, most), batches.Size.of(samples)
        parts = [part for share in shares for part in share]
        assert [len(share) for share in shares] == [forwards] * ranks and max(map(len, parts)) <= (most or size)
        assert sorted(id(sample) for part in parts for sample in part) == sorted(map(id, samples))
        loads = [batches.Size.of(part).tokens for part in parts]
        assert most or max(loads) - min(loads) <= max(lengths)
        made = [batches.collate(part, samples[0], whole, torch.device("cpu"), as_documents) for part in parts]
        assert sum(batch.row_share for batch in made) == pytest.approx(1)
        for batch, load in zip(made, loads, strict=True):
            labelled = int((batch.labels[:, 1:] != -100).sum()) if load else 0
            assert batch.token_share == pytest.approx(labelled / (sum(lengths) - size))
            assert not (as_documents and load) or batch.input_ids.numel() == load


def test_packs_hold_every_row_once_and_are_nearly_full(tmp_path):
    generator = random.Random(0)
    lengths = [min(128, 2 + int(generator.lognormvariate(3, 0.8))) for _ in range(5000)]
    store.write(tmp_path, (np.full(length, row, np.int32) for row, length in enumerate(lengths)))
    rows = Store(tmp_path, pairs=False)
    count = Samples(rows, 0, range(500, 5000)).pack(128, tmp_path / "packs")
    packs, held_out = Samples(rows, 0, packs=tmp_path / "packs"), Samples(rows, 0, range(500))
    sizes = [batches.Size.of([packs[index]]).tokens for index in range(count)]
    assert len(packs) == count and max(sizes) <= 128 and sum(sizes) > 0.98 * 128 * count
    found = [row[0] for data in (packs, held_out) for index in range(len(data)) for row in data[index]]
    assert sorted((int(it[0]), len(it)) for it in found) == list(enumerate(lengths))
