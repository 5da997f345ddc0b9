"""Code that we don't know runs as itself, on real tokens where it can, with our norms, MLPs and LoRA inside it."""

import math
import random
from functools import partial

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention, apply_rotary_pos_emb, eager_attention_forward

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.report import describe_layers
from scripts.sweep.compare import as_one_of_two_ranks, difference
from scripts.sweep.shrink import step as ordered_step
from tests.checks import fused_nodes
from tests.compare import assert_close
from tests.families import build
from tests.support import Shapes, assert_same_step, batch, noted, packed, padded, pair, step, tiny, with_lora
from tests.tokens.test_padded_attention import LATENT

# So short an original length that the scale by position differs within a row.
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "llama_4_scaling_beta": 0.7}
MODELS = {
    "ministral3": {
        "head_dim": 8,
        "max_position_embeddings": 6,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 3},
    },
    "deepseek_v3": LATENT,
    "cohere": {"use_qk_norm": True, "num_key_value_heads": 2},
}
TARGETS = r".*layers\.\d+\.(self_attn|mlp|mlp\.shared_experts)\.\w+_proj\w*"


def lora_pair(kind, options=None, device="cpu", **lora):
    stock, fused = (with_lora(tiny(kind, **MODELS[kind]), target_modules=TARGETS, **lora).to(device) for _ in range(2))
    return stock, fused, liger_dist.apply(fused, options)


class Products(Shapes):
    """Also of those that add to their result, as under LoRA."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.addmm_.default:
            self.rows.add(len(args[0]))
        return super().__torch_dispatch__(function, types, args, kwargs)


def rows_of_every_product(model, inputs):
    """With the stream's width as its result, as the last of each sublayer has."""
    with Products(width=32) as shapes:
        model(**inputs)
    return shapes


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_runs_on_real_tokens_only_with_our_lora(kind, side, device):
    stock, fused, report = lora_pair(kind, {"strict": kind != "cohere"}, device)  # which has a norm for each head
    inputs = padded([11, 3, 6], side=side, device=device)
    inputs["labels"][[1, 2], [8, 5]] = -100  # or on the left these would be predicted from padding
    assert_same_step(stock, fused, 2e-5, **inputs)
    shapes = rows_of_every_product(fused, inputs)
    assert 20 in shapes.rows and 33 not in shapes.rows and not shapes.masks
    assert "LoRA" in describe_layers(report)[0] and not noted(report, "PEFT") + noted(report, "no effect")
    assert nodes_of(fused(**inputs).loss).count("MmBackward0") == (kind == "deepseek_v3")  # its router's


def nodes_of(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [type(node).__name__ for node in seen]


@pytest.mark.parametrize("seed", range(18))
def test_any_rows_at_any_level_give_stocks_step(seed):
    draw, kind = random.Random(seed), [*MODELS][seed % 3]
    level = [*LEVELS, "fit"][seed // 3]
    stock, fused, report = (
        lora_pair(kind, {"activations": level}) if seed % 2 else pair(kind, {"activations": level}, **MODELS[kind])
    )
    holes = padded([11, 9, 2])
    holes["attention_mask"][0, 4:6], holes["labels"][0, 4:7] = 0, -100
    lengths = [draw.choice((0, 1, 2, 7)) for _ in range(3)] + [9]
    for inputs in (padded(lengths, side="left"), padded(lengths), holes, packed([5, 1, 6, 12], 2), batch()):
        assert_same_step(stock, fused, 3e-5, **inputs)
        assert not noted(report, "has no effect")


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}, {"use_reentrant": False, "preserve_rng_state": True}])
@pytest.mark.parametrize("kind", MODELS)
def test_under_transformers_checkpointing(kind, options):
    stock, fused, report = lora_pair(kind)
    for model in (stock, fused):
        model.gradient_checkpointing_enable(options or None)
    for inputs in (padded([11, 3, 6], side="left"), packed([5, 1, 6])):
        assert_same_step(stock, fused, 3e-5, **inputs)
    assert not noted(report, "has no effect")


@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "cohere"])
def test_its_gradients_arrive_in_pefts_order(kind, level):
    model = with_lora(build(kind), target_modules=TARGETS)
    wanted = ordered_step(model, "left")
    liger_dist.apply(model, activations=level)
    with as_one_of_two_ranks():
        assert difference(ordered_step(model, "left"), wanted) is None


@pytest.mark.parametrize("level", [*LEVELS[1:4], "checkpointing"])
def test_dropout_in_its_adapters_is_the_same_in_a_recompute(level):
    first = lora_pair("cohere", {"activations": "keep"}, lora_dropout=0.3)[1]
    other = lora_pair("cohere", {"activations": level} if level in LEVELS else {}, lora_dropout=0.3)[1]
    other.gradient_checkpointing_enable() if level not in LEVELS else None
    assert_same_step(first, other, **padded([11, 4]))
    assert other(**batch()).loss != other(**batch()).loss


@pytest.mark.parametrize(("kind", "settings"), [*MODELS.items(), ("gemma2", {}), ("llama", {"attention_dropout": 0.2})])
def test_a_cache_that_only_the_config_asks_for_has_stocks_values_at_the_padding(kind, settings):
    (stock, fused, _), inputs, caches = pair(kind, **settings), padded([11, 3, 6]), []
    for model in (stock, fused):
        torch.manual_seed(1)
        with Shapes(width=32) as shapes:
            caches.append(model(**inputs).past_key_values)
    assert 20 in shapes.rows
    for right, found in zip(*(cache.layers for cache in caches), strict=True):
        assert_close(found.keys * 1, right.keys), assert_close(found.values * 1, right.values)


class Own(LlamaAttention):
    """`change` is applied to q, k and v before attention, and `undo` to its result."""

    def forward(self, hidden_states, position_embeddings=None, attention_mask=None, position_ids=None, **kwargs):
        shape = (*hidden_states.shape[:-1], -1, self.head_dim)
        q, k, v = (it(hidden_states).view(shape).transpose(1, 2) for it in (self.q_proj, self.k_proj, self.v_proj))
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        q, k, v = (self.change(x, attention_mask, position_ids) for x in (q, k, v))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        out = attend(self, q, k, v, attention_mask, scaling=self.scaling)[0]
        return self.o_proj(self.undo(out).flatten(2)), None


def _by_position(x, _, positions):
    return x * (1 + positions[:, None, :, None] / 5).cos()


def _same(x, *_):
    return x


# What each does, and which tokens it then gets: the real ones, rows padded on the right, or all of stock's.
OWN = {
    "its positions": (_by_position, _same, "real"),
    "its places": (lambda x, *_: x * (1 + torch.arange(x.shape[2])[:, None] / 5), _same, "rows"),
    "the length": (lambda x, *_: x * math.log(x.shape[2]), _same, "rows"),
    "the token before": (lambda x, *_: torch.nn.functional.pad(x, (0, 0, 1, -1)), _same, "rows"),
    "the largest position": (
        lambda x, _, positions: x * (1 + positions / positions.max())[:, None, :, None],
        _same,
        "rows",
    ),
    "whether it has a tensor": (lambda x, mask, _: x * (1 + isinstance(mask, torch.Tensor)), _same, "rows"),
    "the mask": (lambda x, mask, _: x if mask is None else x * mask.float().mean(-1, keepdim=True), _same, "rows"),
    "a long row": (lambda x, *_: x * 2 if x.shape[2] > 15 else x, _same, "all"),
    "the order": (lambda x, *_: x.flip(2), lambda out: out.flip(1), "all"),
}


@pytest.mark.parametrize("how", OWN)
def test_attention_that_looks_beyond_a_token_gets_its_rows_back(how):
    (change, undo, tokens), stock, fused = OWN[how], tiny(), tiny()
    for attention in (model.model.layers[1].self_attn for model in (stock, fused)):
        attention.__class__, attention.change, attention.undo = Own, change, undo
    report = liger_dist.apply(fused)
    for side in ("right", "left"):
        inputs = padded([11, 3, 6], side=side)
        inputs["labels"][[1, 2], [8, 5]] = -100
        assert_same_step(stock, fused, 2e-5, **inputs)
        wanted = {20} if tokens == "real" else {20, 33} if (tokens, side) == ("rows", "right") else {33}
        assert rows_of_every_product(fused, inputs).rows & {20, 33} == wanted
        assert bool(noted(report, "has no effect")) == (tokens != "real")
    assert_same_step(stock, fused, 2e-5, **packed([5, 1, 6]))


def test_dropout_runs_on_the_real_tokens_unless_they_share_its_mask():
    class Shared(torch.nn.Dropout):
        def forward(self, x):
            return x * super().forward(torch.ones(x.shape[2]))

    for dropout in (torch.nn.Dropout, Shared):
        stock, fused = tiny(), tiny()
        for layer in (model.model.layers[0] for model in (stock, fused)):
            layer.mlp = torch.nn.Sequential(layer.mlp, dropout(0.3))
        report, inputs = liger_dist.apply(fused), padded([11, 3, 6])
        assert (33 in rows_of_every_product(fused, inputs).rows) == (dropout is Shared)
    assert_same_step(stock, fused, **inputs)
    assert noted(report, "put back", "dropout")


def test_a_layer_that_changes_in_the_middle_of_a_call_is_seen():
    def spoil(model, *_):
        model.model.layers[1].self_attn.scaling *= 2

    stock, fused, _ = pair()
    step(fused, **padded([11, 3]))
    for model in (stock, fused):
        model.model.rotary_emb.register_forward_hook(partial(spoil, model))
    for _ in range(2):
        assert_same_step(stock, fused, **padded([11, 3]))


def test_other_adapters_in_it_run_pefts_code_with_a_note():
    stock, fused, report = lora_pair("cohere", use_dora=True)
    assert_same_step(stock, fused, 2e-5, **padded([11, 3], side="left"))
    assert noted(report, "PEFT's own code", "Dora") and "LoRA" not in describe_layers(report)[0]
    assert "_Attention" in fused_nodes(fused(**padded([11, 3])).loss)
