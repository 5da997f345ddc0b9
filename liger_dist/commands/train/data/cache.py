"""Keep tokenised data between launches, under a key of everything that it depends on."""

import inspect
import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path

import tokenizers
import transformers

from liger_dist.commands.train.data.encode import Encoding, Summary, encode
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.files import checksums

FORMAT = 1


def cached(source: Source, encoding: Encoding, folder: Path) -> tuple[Summary, bool]:
    """Have the source's tokens in `folder`. Returns their summary, and whether they were there already."""
    manifest, files = folder / "manifest.json", [folder / "tokens", folder / "ends"]
    key = _key(source, encoding)
    with suppress(OSError, ValueError, KeyError, TypeError):  # whatever is wrong with it, it can be made again
        kept = json.loads(manifest.read_text())
        if key and (kept["format"], kept["key"]) == (FORMAT, key) and kept["checksums"] == checksums(files):
            return Summary(**kept["summary"]), True
    shutil.rmtree(folder, ignore_errors=True)
    summary = encode(source, encoding, folder)
    kept = {"format": FORMAT, "key": key, "checksums": checksums(files), "summary": asdict(summary)}
    manifest.write_text(json.dumps(kept))
    return summary, False


def _key(source: Source, encoding: Encoding) -> str | None:
    if (version := source.version()) is None:
        return None
    tokenizer = encoding.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    settings = {key: it for key, it in tokenizer.init_kwargs.items() if isinstance(it, bool | int)}
    files = {*Path(__file__).parent.glob("*.py"), Path(inspect.getfile(encoding.encoder))}
    code = transformers.__version__, tokenizers.__version__, checksums(sorted(files))
    words = type(tokenizer).__name__, rules, settings, tokenizer.special_tokens_map, encoding.template.version
    return sha256(ascii((version, encoding.layout, encoding.seq_len, words, code)).encode()).hexdigest()
