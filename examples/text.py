"""What the examples share: their flags, and a text that comes with Python."""

import argparse
from pydoc_data.topics import topics

from torch import Tensor
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"


def parser(description: str | None, steps: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    if steps:
        parser.add_argument("--steps", type=int, default=20)
    return parser


def paragraphs() -> list[str]:
    return [paragraph for topic in topics.values() for paragraph in topic.split("\n\n") if len(paragraph) > 200]


def rows(model: str, length: int = 128) -> list[dict[str, Tensor]]:
    """Rows of equal length, each its own labels."""
    ids = AutoTokenizer.from_pretrained(model)("\n\n".join(paragraphs()[:200]), return_tensors="pt").input_ids[0]
    return [{"input_ids": row, "labels": row} for row in ids.split(length)[:-1]]
