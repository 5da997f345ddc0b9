"""The usual decoder layer runs as two nodes, and anything that is only nearly that layer does not."""

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import liger_dist
from liger_dist.ops._heads import HeadSettings, turned_heads, turned_heads_backward
from tests.compare import assert_close
from tests.support import assert_same_step, batch, pair, tiny


def blocks(model, **inputs):
    """How many layers ran as two nodes."""
    seen, pending = set(), [model(**inputs).loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sum(type(node).__name__ == "_AfterBackward" for node in seen)


@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma", {}),
    ],
)
def test_the_usual_layers_match_and_equal_stock(device, kind, settings, level):
    options = {"activations": level, "mlp_tile_tokens": 6, "loss": False}
    stock, fused, _ = pair(kind, options, device, **settings, head_dim=8, num_hidden_layers=1, intermediate_size=24)
    inputs = batch(2, 5, device=device) | {"position_ids": torch.arange(10, device=device).view(2, 5)}
    assert_same_step(stock, fused, **inputs)
    assert blocks(fused, **inputs) == 1


@pytest.mark.parametrize(
    "trained", ["q_proj", "k_norm", "o_proj", "input_layernorm", "post_attention", "down_proj", "embed"]
)
def test_any_one_part_may_be_the_only_one_trained(trained):
    stock, fused, _ = pair("qwen3")
    for model in (stock, fused):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_same_step(stock, fused, **batch())
    assert blocks(fused, **batch()) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "rows", "offset"), [(8, 1, 0.0), (24, 3, 1.0), (128, 1, 0.0)])
@torch.no_grad()
def test_head_norms_with_rope_equal_float64(triton_device, size, rows, offset, dtype):
    settings = HeadSettings(((1e-3, offset, False, True),) * 2, (False, 2, None))
    shapes = [(3, 7, 5, size), (3, 7, 2, size)] * 2 + [(size,)] * 2 + [(rows, 7, size)] * 2
    tensors, results = [torch.randn(shape, device=triton_device).to(dtype) for shape in shapes], []
    for q, k, grad_q, grad_k, *weights, cos, sin in (tensors, [tensor.double() for tensor in tensors]):
        grads = grad_q.transpose(1, 2).contiguous().transpose(1, 2), grad_k
        backward = turned_heads_backward(settings, grads, (q, k), weights, cos, sin, (True, True))
        results.append((*turned_heads(settings, (q, k), weights, cos, sin), *backward))
    for found, right in zip(*results, strict=True):
        assert_close(found, right)


def _hook(name):
    return lambda layer: layer.get_submodule(name).register_forward_pre_hook(
        lambda _, args, kwargs: (tuple(2 * x for x in args), kwargs), with_kwargs=True
    )


CHANGES = {
    **{
        name: (_hook(name), 1)
        for name in ("input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.q_norm", "mlp")
    },
    "another child": (
        lambda layer: setattr(layer.self_attn, "o_proj", nn.Sequential(layer.self_attn.o_proj, nn.Tanh())),
        1,
    ),
    "another eps": (lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.5), 1),
    "another scaling": (lambda layer: setattr(layer.self_attn, "scaling", 2.0), 2),
    "dropout": (lambda layer: setattr(layer.self_attn, "attention_dropout", 0.5), 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_step_is_followed(change):
    stock, fused, _ = pair("qwen3")
    assert blocks(fused, **batch()) == 2
    make, remaining = CHANGES[change]
    make(stock.model.layers[0]), make(fused.model.layers[0])
    assert_same_step(stock, fused, **batch())
    assert blocks(fused, **batch()) == remaining


class Usual(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        h = self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0] + x
        return self.mlp(self.post_attention_layernorm(h)) + h


class Parallel(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        h = x + self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0]
        return h + self.mlp(self.post_attention_layernorm(x))


class ByLength(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        h = x + self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0]
        return h if x.shape[1] == 12 else h + self.mlp(self.post_attention_layernorm(h))


class ByMask(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        mask = None if attention_mask is None else attention_mask[:, :1]
        h = x + self.self_attn(self.input_layernorm(x), position_embeddings, mask)[0]
        return h + self.mlp(self.post_attention_layernorm(h))


class ExtraCall(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        h = x + self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0]
        self.mlp(h)
        return h + self.mlp(self.post_attention_layernorm(h))


class Remembers(LlamaDecoderLayer):
    def forward(self, x, attention_mask=None, position_embeddings=None, **kwargs):
        self.seen = h = x + self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0]
        return h + self.mlp(self.post_attention_layernorm(h))


@pytest.mark.parametrize("kind", [Usual, Parallel, ByLength, ByMask, ExtraCall, Remembers])
def test_only_the_exact_dataflow_matches(kind):
    stock, fused = tiny(), tiny()
    stock.model.layers[0].__class__ = fused.model.layers[0].__class__ = kind
    liger_dist.apply(fused)
    assert blocks(fused, **batch()) == 1 + (kind in (Usual, ByMask))
    assert_same_step(stock, fused, **batch(length=12))


def test_a_layer_that_works_on_its_mask_runs_its_own_forward():
    stock, fused = tiny(), tiny()
    stock.model.layers[0].__class__ = fused.model.layers[0].__class__ = ByMask
    liger_dist.apply(fused)
    inputs = batch() | {"attention_mask": torch.arange(11).expand(2, 11) < torch.tensor([[11], [7]])}
    assert (blocks(fused, **batch()), blocks(fused, **inputs)) == (2, 1)
    assert_same_step(stock, fused, **inputs)


def test_a_data_parallel_replica_runs_on_its_own_weights():
    norm = pair()[1].model.norm
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(32)
    assert not replica(torch.randn(2, 32)).any()
