"""Seeded mixtures of a model, a level, frozen parts, a kind of batch and side losses: each equals stock."""

import random

import pytest
import torch

from liger_dist.config import LEVELS
from tests.compare import assert_close
from tests.support import batch, pair

KINDS = ("llama", "qwen2", "qwen3", "gemma2", "granite", "mixtral", "phi", "phi3")


def side_loss(output, asked):
    tensors = [tensor for name in asked for tensor in output[name]]
    return sum(tensor.square().mean() for tensor in tensors)


@pytest.mark.parametrize("seed", range(60))
def test_a_mixture_equals_stock(seed):
    draw = random.Random(seed)
    kind, level = draw.choice(KINDS), LEVELS[seed % len(LEVELS)]
    asked = [name for name in ("hidden_states", "attentions", "router_logits") if draw.random() < 0.4]
    asked = [name for name in asked if name != "router_logits" or kind == "mixtral"]
    options = {"activations": level, "mlp_tile_tokens": draw.choice([3, 16, 8192]), "loss_scratch_mib": 0.005}
    *models, _ = pair(kind, options, attn_implementation="eager" if "attentions" in asked else None)
    rows, length = draw.randint(1, 3), draw.randint(4, 13)
    inputs = batch(rows, length, seed) | {f"output_{name}": True for name in asked}
    inputs["labels"][:, 1] = 5
    if draw.random() < 0.5:
        inputs["attention_mask"] = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    embeddings = torch.randn(length, rows, 32).transpose(0, 1) if draw.random() < 0.3 else None
    if embeddings is not None and kind == "mixtral":  # stock's own experts take no other
        embeddings = embeddings.contiguous()
    share = draw.choice([0, 0.3, 0.8])
    frozen = {name for name, _ in models[0].named_parameters() if draw.random() < share and "layers.1" not in name}

    results = []
    for model in models:
        tensors = {name: p.requires_grad_(name not in frozen) for name, p in model.named_parameters()}
        given = inputs
        if embeddings is not None:
            tensors["embeddings"] = embeddings.clone().requires_grad_()
            given = inputs | {"input_ids": None, "inputs_embeds": tensors["embeddings"]}
        output = model(**given)
        (3 * output.loss + side_loss(output, asked)).backward()
        results.append({"loss": output.loss} | {name: t.grad for name, t in tensors.items() if t.grad is not None})
    right, found = results
    assert found.keys() == right.keys()
    for name in right:
        assert_close(found[name], right[name], 2e-5, name)
