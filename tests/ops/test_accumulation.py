"""Nodes add to `.grad` by themselves, unless somebody could tell."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from tests.compare import assert_close
from tests.engines.support import launch
from tests.support import Counted, batch, padded, pair

DENSE, ADD = torch.ops.aten.embedding_dense_backward, torch.ops.aten.add_


def models(device, kind="llama", level="lean", **settings):
    options = {"activations": level, "mlp_tile_tokens": 8}
    return pair(kind, options, device, **{"tie_word_embeddings": True, "num_hidden_layers": 1} | settings)[:2]


def assert_same_gradients(stock, fused):
    for (name, right), found in zip(stock.named_parameters(), fused.parameters(), strict=True):
        assert (right.grad is None) == (found.grad is None), name
        right.grad is None or assert_close(found.grad, right.grad, 1e-4, name)


@pytest.mark.parametrize(
    ("kind", "level", "settings"),
    [
        ("llama", "lean", {"pad_token_id": 5}),
        ("llama", "mlp", {"tie_word_embeddings": False}),
        ("gemma2", "layer", {}),
        ("granite", "keep", {"residual_multiplier": 0.3, "embedding_multiplier": 2.0}),
    ],
)
def test_a_later_batch_makes_no_second_gradient(triton_device, kind, level, settings):
    stock, fused = models(triton_device, kind, level, **settings)
    for seed in range(2):
        inputs = padded([7, 4], 7, seed=seed, device=triton_device)
        inputs["input_ids"] = inputs["input_ids"] % 4 + 3  # so that ids come again, the padding's too
        stock(**inputs).loss.backward()
        with Counted(DENSE, rows=100) as dense, Counted(ADD, rows=128) as added:
            fused(**inputs).loss.backward()
        assert_same_gradients(stock, fused)
    assert dense.calls == added.calls == 0


def _on_the_tensor(parameter, seen):
    parameter.register_hook(lambda grad: 2 * grad)


def _after(parameter, seen):
    parameter.register_post_accumulate_grad_hook(lambda it: (it.grad.mul_(2), None)[1])


def _before_the_accumulator(parameter, seen):
    seen.append(node := get_gradient_edge(parameter).node)
    node.register_prehook(lambda grads: (2 * grads[0],))


def _after_the_accumulator(parameter, seen):
    seen.append(node := get_gradient_edge(parameter).node)
    node.register_hook(lambda _, given: (parameter.grad.add_(given[0]), None)[1])


@pytest.mark.parametrize("hook", [_on_the_tensor, _after, _before_the_accumulator, _after_the_accumulator])
def test_any_hook_gets_the_gradient_of_its_batch(triton_device, hook):
    (stock, fused), kept = models(triton_device), []
    for model in (stock, fused):
        for parameter in model.parameters():
            hook(parameter, kept)
        for seed in range(2):
            model(**batch(1, 6, seed, triton_device)).loss.backward()
    assert_same_gradients(stock, fused)


def test_asking_for_gradients_or_for_some_leaves_the_others_as_they_were(triton_device):
    stock, fused = models(triton_device)
    inputs, asked = batch(1, 6, device=triton_device), []
    for model in (stock, fused):
        model(**inputs).loss.backward()
        asked.append(torch.autograd.grad(model(**inputs).loss, list(model.parameters())))
        torch.autograd.grad(model(**inputs).loss, model.model.layers[0].input_layernorm.weight)
        model(**inputs).loss.backward(inputs=[model.model.layers[0].mlp.up_proj.weight])
    assert_same_gradients(stock, fused)
    for right, found in zip(*asked, strict=True):
        assert_close(found, right, 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint_round_the_whole_model_and_beside_a_penalty(triton_device, reentrant):
    stock, fused = models(triton_device)
    inputs, start = batch(1, 6, device=triton_device), torch.ones((), requires_grad=True)
    for model in (stock, fused):
        for _ in range(2):
            loss = checkpoint(lambda x, model=model: x.item() * model(**inputs).loss, start, use_reentrant=reentrant)
            (loss + sum(it.square().sum() for it in model.parameters()) / 100).backward()
    assert_same_gradients(stock, fused)


def test_under_each_engine_on_two_ranks(triton_device):
    launch("tests.engines.accumulating")


@pytest.mark.gpu
def test_on_any_stream_under_each_engine():
    launch("tests.engines.streams", ranks=1)
