"""The options, and the files that hold them."""

import base64
import json
from dataclasses import fields

import pytest

import liger_dist
from liger_dist import Config
from liger_dist.config import parse_bytes
from liger_dist.engines.deepspeed_json import entry_of, read_object
from tests.engines.support import ROOT
from tests.support import tiny

FILE = {"train_batch_size": 8, "liger_dist": {"activations": "mlp", "rope": False, "memory_budget": "1.5 GiB"}}
MEANT = Config(activations="mlp", rope=False, memory_budget="1.5 GiB")
TEXT = json.dumps(FILE, indent=2)
HJSON = """
# no braces, quotes or commas
train_batch_size: 8
liger_dist: {
  activations: mlp
  rope: false  // for now
  memory_budget: 1.5 GiB
}
"""


@pytest.mark.parametrize(
    "entry, words",
    [
        ({"activation": "mlp"}, ['"activation"', 'did you mean "activations"', "loss_scratch_mib"]),
        ({"Loss": True}, ['did you mean "loss"']),
        ({"activations": "ofload"}, ["keep, lean, mlp, layer, offload, fit", 'did you mean "offload"']),
        ({"activations": "auto"}, ['"activations" must be one of']),
        ({"activations": ["mlp"]}, ['"activations" must be one of']),
        ({"loss": "false"}, ['"loss" must be true or false']),
        ({"strict": 1}, ['"strict" must be true or false']),
        ({"enabled": None}, ['"enabled" must be true or false']),
        *(({"loss_scratch_mib": bad}, ["positive number"]) for bad in (0, -1, True, "1024", float("nan"))),
        *(({"mlp_tile_tokens": bad}, ["positive integer"]) for bad in (0, 1.5, True, "auto")),
        *(({"memory_budget": bad}, ['"memory_budget"', "70GiB"]) for bad in ("70", "70G", "0GiB", "1,5GB", -1, 0.5)),
        *((bad, ["true, false or an object"]) for bad in ("true", 1, ["loss"])),
    ],
)
def test_a_bad_option_names_the_key_and_what_is_allowed(entry, words):
    with pytest.raises(ValueError) as error:
        entry_of({"liger_dist": entry})
    assert [word for word in words if word not in str(error.value)] == []


def test_one_error_lists_every_fault_and_nothing_is_fused():
    model = tiny()
    with pytest.raises(ValueError, match=r"nrom.*activations.*mlp_tile_tokens"):
        liger_dist.apply(model, {"nrom": True, "activations": "all"}, mlp_tile_tokens=0)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("key", ["liger-dist", "LigerDist", "Liger_Dist", "liger_dist ", "liger_dis", "ligre_dist"])
def test_a_misspelt_entry_is_not_passed_over(key):
    with pytest.raises(ValueError, match='spell it "liger_dist"'):
        entry_of({key: True})


def test_an_entry_in_the_wrong_place_is_not_passed_over():
    with pytest.raises(ValueError, match=r'inside "zero_optimization".*top level'):
        entry_of({"zero_optimization": {"stage": 3, "liger_dist": True}})


def test_the_entry_may_be_a_switch():
    assert entry_of({"liger_dist": True}) == entry_of({"liger_dist": {}}) == Config()
    assert entry_of({"liger_dist": False}) == Config(enabled=False)
    assert entry_of({"train_batch_size": 8, "liger": 1, "dist": 2}) is None


def test_keywords_go_on_top_of_the_entry():
    assert Config.parse(MEANT, rope=True, memory_budget=None) == Config(activations="mlp")


@pytest.mark.parametrize("size, count", [("70GiB", 70 << 30), (" 512 mb", 512 * 10**6), ("1.5KiB", 1536), (7, 7)])
def test_sizes(size, count):
    assert parse_bytes(size) == count


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace('GiB"', 'GiB",').encode(),
        HJSON.encode(),
        HJSON.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_files_as_people_save_them(data, tmp_path):
    (path := tmp_path / "config").write_bytes(data)
    assert read_object(path) == read_object(str(path)) == FILE
    assert entry_of(read_object(path)) == MEANT


def test_a_dict_text_and_base64():
    for source in (FILE, TEXT, base64.urlsafe_b64encode(TEXT.encode()).decode()):
        assert read_object(source) == FILE


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "one object"),
        (b"[1]", "one object"),
        (TEXT[:-3].encode(), "line"),
        (b'{"liger_dist": true, "liger_dist": false}', "twice"),
        ('{"name": "café"}'.encode("latin-1"), "UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(data, cause, tmp_path):
    (path := tmp_path / "broken.json").write_bytes(data)
    with pytest.raises(ValueError, match=rf"broken\.json.*{cause}"):
        read_object(path)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"zero9\.json does not exist"):
        read_object("configs/zero9.json")


def test_the_shipped_files_fuse():
    entries = [entry_of(read_object(path)) for path in ROOT.glob("configs/*.json")]
    assert len(entries) >= 4 and all(entry.enabled for entry in entries)


def test_the_manual_gives_every_key_with_its_default():
    page = (ROOT / "docs/configuration.md").read_text()
    for field in fields(Config):
        assert f"| `{field.name}` | `{json.dumps(field.default)}` |" in page
