"""The usual decoder layer runs as two nodes, and anything that is only nearly that layer does not."""

import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.fuse.layer import LayerPatch
from liger_dist.layers.plan import expected_blocks
from liger_dist.ops._sink import GradientSink
from liger_dist.patches.patch import patch_of
from liger_dist.report import fused_layers
from tests.checks import flat, fused_nodes
from tests.compare import assert_close, error
from tests.support import assert_same_step, batch, noted, pair, step, tiny


def blocks(model, **inputs):
    """How many layers ran as two nodes, with no other between them but attention's. The report must agree."""
    seen, pending = set(), [model(**inputs).loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    count = sum(type(node).__name__ == "_SublayersBackward" and len(node.sublayers) == 2 for node in seen)
    assert fused_layers(report_of(model)) == (count, len(model.model.layers))
    return count


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma", {}),
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window": 4}),
        ("olmo2", {}),
        ("phi3", {}),
        ("granite", {"residual_multiplier": 0.3}),
        ("llama", {"mlp_bias": True}),
        ("glm4", {}),
        ("smollm3", {"no_rope_layers": [0]}),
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
    shapes = [(3, 7, 5, size), (3, 7, 2, size)] * 2 + [(size,)] * 2 + [(rows, 7, size)] * 2
    tensors, results = [torch.randn(shape, device=triton_device).to(dtype) for shape in shapes], []
    model = tiny("gemma3_text" if offset else "qwen3", head_dim=size)
    liger_dist.apply(model)
    qkv = expected_blocks(patch_of(model.model.layers[0], LayerPatch))[0][1].qkv
    qkv.rope, slots = (False, 2, None), [norm.weight for norm in qkv.norms]
    for q, k, grad_q, grad_k, *weights, cos, sin in (tensors, [tensor.double() for tensor in tensors]):
        own = defaultdict(lambda: None, zip(slots, weights, strict=True))
        run = SimpleNamespace(
            weights=own, trained=defaultdict(bool, dict.fromkeys(slots, True)), sink=GradientSink(weights)
        )
        grads = grad_q.transpose(1, 2).contiguous().transpose(1, 2), grad_k
        backward = qkv.rotated_backward(run, grads, (q, k), cos, sin)
        results.append((*qkv.rotated(run, (q, k), cos, sin), *backward, *run.sink.results()))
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
    "another weight": (lambda layer: setattr(layer.mlp.up_proj, "weight", _doubled(layer.mlp.up_proj.weight)), 2),
    "another norm's weight": (
        lambda layer: setattr(layer.input_layernorm, "weight", _doubled(layer.input_layernorm.weight)),
        2,
    ),
    "a bias": (lambda layer: setattr(layer.self_attn.o_proj, "bias", _doubled(layer.input_layernorm.weight)), 2),
    "frozen": (lambda layer: layer.mlp.requires_grad_(False), 2),
    "another class": (lambda layer: setattr(layer.mlp.down_proj, "__class__", Doubling), 1),
    "another forward": (lambda layer: setattr(layer.mlp.down_proj, "forward", lambda x: x[..., :32]), 1),
}


def _doubled(weight):
    return nn.Parameter(2 * weight.detach())


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_weights_that_a_move_replaces_are_freed():
    _, fused, _ = pair()
    step(fused, **batch())
    weight = weakref.ref(fused.model.layers[0].mlp.up_proj.weight)
    fused.to("meta")
    assert weight() is None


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


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "olmo2", "phi3", "granite"])
@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
def test_fp32_weights_under_autocast_take_the_path_with_stocks_error(device, kind, level):
    stock, fused, _ = pair(
        kind, {"activations": level, "loss": False}, device, num_hidden_layers=1, intermediate_size=24
    )
    inputs, errors = batch(2, 9, device=device), []
    exact = flat(step(stock, **inputs)[1])
    for model in (stock, fused):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs).loss
            assert model is stock or blocks(fused, **inputs) == 1
        grads = torch.autograd.grad(loss, list(model.parameters()))
        assert {grad.dtype for grad in grads} == {torch.float32}
        errors.append(error(flat(dict(enumerate(grads))), exact))
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("hooked", ["self_attn", "mlp"])
@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize("kind", ["granite", "gemma2", "olmo2"])
def test_a_sublayer_that_cannot_be_fused_runs_alone(kind, level, hooked):
    stock, fused, report = pair(kind, {"activations": level}, num_hidden_layers=1)
    seen = []
    fused.model.layers[0].get_submodule(hooked).register_forward_hook(lambda *_: seen.append(1))
    assert_same_step(stock, fused, **batch())
    nodes = fused_nodes(fused(**batch()).loss)
    assert seen and ("_Qkv" in nodes) == (hooked == "mlp") and "_Sublayers" in nodes
    assert len(noted(report, "runs its own code", "hook")) == 1


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "gemma2", "olmo2", "phi3", "granite"])
def test_keep_has_stocks_second_derivative(kind):
    results = []
    for model in pair(kind, {"activations": "keep", "loss": False}, attn_implementation="eager")[:2]:
        parameters = list(model.parameters())
        first = torch.autograd.grad(model(**batch()).loss, parameters, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)
        results.append(flat(dict(enumerate((*first, *second)))))
    assert_close(*results[::-1], 2e-5)
    assert blocks(model, **batch()) == 2
