"""The rows of the benchmarks: full rectangles, and rows of log-normal length that are padded or packed."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Tensor]
PADDED_ROWS, PACKED_TOKENS, PROMPT, IMAGE_PIXELS = 16, 16384, 0.4, 448


def lengths(rows: int, seed: int) -> list[int]:
    """With a median of 400 and a sigma of 0.8, from 32 to 2048."""
    return np.random.default_rng(seed).lognormal(np.log(400), 0.8, rows).clip(32, 2048).astype(int).tolist()


def batches(words: list[str], rows: int, length: int, model: Any) -> Iterator[tuple[Batch, int]]:
    """Each with its real tokens. They are new in each step, and the same for all variants and processes."""
    vocabulary, has_tower = model.config.get_text_config().vocab_size, hasattr(model.config, "vision_config")
    for seed in count():
        draw = partial(torch.randint, vocabulary, generator=torch.Generator().manual_seed(seed))
        if "padded" in words or "two rows" in words:
            sizes = torch.tensor(lengths(PADDED_ROWS if "padded" in words else 2, seed))[:, None]
            places = torch.arange(int(sizes.max()))
            ids, real = draw((len(sizes), len(places))), places < sizes
            batch = {"attention_mask": real.long(), "labels": ids.masked_fill(~real | (places < PROMPT * sizes), -100)}
        elif "packed" in words:
            places = torch.cat([torch.arange(size) for size in lengths(PACKED_TOKENS // 32, seed)])[
                None, :PACKED_TOKENS
            ]
            ids = draw(places.shape)
            batch = {"position_ids": places, "labels": ids.masked_fill(places == 0, -100)}
        else:
            ids = draw((rows, length))
            batch = {"labels": ids} | ({"attention_mask": torch.ones_like(ids)} if "mask of ones" in words else {})
        batch["input_ids"] = ids
        if has_tower:
            batch = _after_an_image(batch, model.config)
        elif hasattr(model, "score"):
            batch = _scored(batch, model.config.pad_token_id, model.dtype)
        yield {name: tensor.cuda() for name, tensor in batch.items()}, int(_real(batch).sum())


def _real(batch: Batch) -> Tensor:
    return batch.get("attention_mask", batch["input_ids"] >= 0).bool()


def _scored(batch: Batch, pad: int, dtype: torch.dtype) -> Batch:
    """With one label for each row. The model scores the last token that is not `pad`."""
    ids = batch["input_ids"].masked_fill(~_real(batch), pad)
    return batch | {"input_ids": ids, "labels": torch.randn(len(ids), dtype=dtype)}


def _after_an_image(batch: Batch, config: Any) -> Batch:
    """Each row starts with a square image, as Qwen-VL's processor gives it."""
    tower, ids = config.vision_config, batch["input_ids"] % config.vision_start_token_id
    rows, side = len(ids), IMAGE_PIXELS // tower.patch_size
    image = [config.image_token_id] * (side // tower.spatial_merge_size) ** 2
    start = torch.tensor([[config.vision_start_token_id, *image, config.vision_end_token_id]] * rows)
    ids, patch = torch.cat((start, ids), 1), tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    return {
        "input_ids": ids,
        "attention_mask": F.pad(_real(batch).long(), (start.shape[1], 0), value=1),
        "labels": F.pad(batch["labels"], (start.shape[1], 0), value=-100),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
        "pixel_values": torch.randn(rows * side**2, patch),
        "image_grid_thw": torch.tensor([[1, side, side]] * rows),
    }
