"""Batches whose prefixes differ in number and length are replayed from one graph."""

import random

import pytest
import torch

import liger_dist
from liger_dist.fuse.trunk import SHARED
from tests.graphs.support import DEVICE, assert_same, backward_of, twins
from tests.support import batch, noted
from tests.tokens.test_prefixes import batch_of


def groups(seed):
    """They have between 128 and 192 tokens, of which fewer than 128 run."""
    draw = random.Random(seed)
    prompts = [[draw.randrange(3, 90) for _ in range(draw.randint(18, 22))] for _ in range(2)]
    return [prompts[min(row % 3, seed % 2)] + [10 + row] * draw.randint(5, 9) for row in range(6)]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("right", {"dtype": torch.bfloat16, "lora": {}, "checkpointing": True}),
        ("left, with positions", {"kind": "mistral", "sliding_window": 9, "dtype": torch.bfloat16}),
        ("packed", {}),
        ("full", {"dtype": torch.bfloat16}),
    ],
)
def test_a_replay_gives_the_gradients_of_an_eager_call_that_shares_nothing(counts, form, options):
    *models, report = twins(**options)
    liger_dist.apply(models[0], graphs=False, share_prefixes=False)
    for seed in range(7):
        before = counts.replays, counts.captures
        assert_same(models, backward_of(batch_of(groups(seed), form, DEVICE)))
    assert (counts.replays, counts.captures) == (before[0] + 2, before[1])
    assert SHARED in report.notes and not noted(report, "CUDA graph")


def test_full_rows_are_not_joined_for_attention_that_is_not_causal(counts):
    *models, _ = twins()
    for model in models:
        model.model.layers[1].self_attn.is_causal = False
    for seed in range(5):
        assert_same(models, backward_of(batch(2, 9 + seed, seed, DEVICE)))
