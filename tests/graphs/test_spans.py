"""Consecutive layers share a graph, but only where nothing can see or change what lies between them."""

import random

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.masking_utils import create_causal_mask

import liger_dist
from liger_dist.fuse.dry_run import passes_states_on
from liger_dist.graphs import span
from liger_dist.graphs.pool import Pool
from liger_dist.graphs.stack import Graphs
from liger_dist.report import Declined
from liger_dist.state.guard import Guard
from liger_dist.tokens.masks import watch_masks
from scripts.sweep.shrink import tiny_model
from tests.graphs.support import DEVICE, assert_same, backward_of, replay_everything, trunk_of, twins
from tests.graphs.test_changes import CHANGES, accumulated, with_forward
from tests.graphs.test_replay import rows
from tests.support import batch, noted, padded, tiny

DEEP = {"num_hidden_layers": 5, "lora": {"lora_dropout": 0.2}}
FORMS = pytest.mark.parametrize("form", ["right", "steady"])


def spans(counts, models, form, script=backward_of, steps=5):
    """The numbers of layers that the last call has replayed together."""
    for seed in range(steps):
        counts.spans.clear()
        assert_same(models[:2], script(rows(form, seed % 2)))
    return counts.spans


@FORMS
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [
        ("MOST_LAYERS", 8, [5]),
        ("MOST_LAYERS", 2, [2, 2, 1]),
        ("MOST_TOKENS", 1, [1] * 5),
        ("MOST_TRAINED_BYTES", 1, [1] * 5),
    ],
)
def test_a_span_is_as_long_as_its_limits_allow(counts, monkeypatch, form, checkpointing, limit, value, expected):
    monkeypatch.setattr(span, limit, value)
    assert spans(counts, twins(checkpointing=checkpointing, **DEEP), form) == expected


@FORMS
@pytest.mark.parametrize("seed", range(2))
def test_any_history_of_a_deep_model(counts, monkeypatch, form, seed):
    monkeypatch.setattr(span, "MOST_LAYERS", 3)
    draw, (*models, _) = random.Random(seed), twins(**DEEP)
    for step in range(12):
        change = draw.choice([it for it in CHANGES if "hook" not in it.__name__])
        for model in models if step % 3 == 2 else ():
            change(model)
        order = [*range(draw.randint(1, 3))] * 2
        draw.shuffle(order)
        assert_same(models, accumulated([rows(form, draw.randrange(9)) for _ in range(3)], order))
    assert 3 in counts.spans


@FORMS
@pytest.mark.parametrize("options", [False, True])
def test_a_layer_that_is_checkpointed_otherwise_than_its_neighbours(counts, form, options):
    *models, _ = twins(checkpointing=True, **DEEP)
    spans(counts, models, form, steps=3)
    for model in models:
        layers = trunk_of(model).layers
        if options:
            model.gradient_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = (index == 2) == options
    assert spans(counts, models, form) == ([2, 2] if options else [2, 1, 2])


@pytest.mark.parametrize("shape", [(1, 128), (2, 64), (1, 127)])
@pytest.mark.parametrize("form", ["full", "mask of ones", "packed", "right", "left"])
def test_rows_that_fill_their_bucket(counts, shape, form):
    labels = torch.full(shape, 5, device=DEVICE)
    inputs = (
        batch(*shape, device=DEVICE)
        | {
            "full": {},
            "mask of ones": {"attention_mask": torch.ones(shape, device=DEVICE).long()},
            "packed": {"position_ids": (torch.arange(shape[1], device=DEVICE) % 50).expand(shape)},
            "right": padded([shape[1] - 1] * shape[0], shape[1], device=DEVICE),
            # A label is predicted from the one pad, so that all positions run.
            "left": padded([shape[1] - 1] * shape[0], shape[1], "left", device=DEVICE) | {"labels": labels},
        }[form]
    )
    assert spans(counts, twins(num_hidden_layers=3), form="steady", script=lambda _: backward_of(inputs)) == [3]


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_layers_whose_masks_an_outer_model_makes_are_found_to_pay_and_are_replayed(monkeypatch, kind):
    pays, counts = Graphs.pays, replay_everything(monkeypatch.setattr)
    monkeypatch.setattr(Graphs, "pays", pays)
    monkeypatch.setattr(Pool, "mark", staticmethod(lambda device: lambda: True))
    models = [tiny_model(kind).to(DEVICE) for _ in range(2)]
    liger_dist.apply(models[0], graphs=False)
    report = liger_dist.apply(models[1])
    assert spans(counts, models, "right", steps=7) == [4] and not noted(report, "CUDA graph")


def test_a_wrapper_round_one_layer_gets_the_true_hidden_states(counts):
    *models, _ = twins(**DEEP)
    for model in models:
        trunk_of(model).layers[2] = checkpoint_wrapper(trunk_of(model).layers[2])
    assert spans(counts, models, "steady") == [1] * 4


@FORMS
def test_a_hook_on_a_layer_sees_its_true_result(counts, form):
    def script(inputs):
        def run(model):
            seen = []
            with trunk_of(model).layers[1].register_forward_hook(lambda _, __, out: seen.append(out)):
                backward_of(inputs)(model)
            return seen[0]

        return run

    models = twins(**DEEP)
    assert spans(counts, models, form) == [5] and max(spans(counts, models, form, script, 3), default=1) == 1


def test_hidden_states_that_are_asked_for_are_true(counts):
    def script(inputs):
        def run(model):
            (states := torch.stack(model(**inputs, output_hidden_states=True).hidden_states)).square().mean().backward()
            return states

        return run

    models = twins(**DEEP)
    assert spans(counts, models, "steady") == [5] and max(spans(counts, models, "steady", script, 3), default=1) == 1


def test_a_layer_that_cannot_be_captured_costs_the_others_only_their_span(counts):
    *models, _ = twins(**DEEP)
    for model in models:
        with_forward(trunk_of(model).layers[2].mlp, "x = x / x.abs().max().item()")
    liger_dist.apply(models[0], graphs=False)
    report = liger_dist.apply(models[1])
    assert spans(counts, models, "steady", steps=6) == [1] * 4 and noted(report, "reads a value of a tensor")


def test_a_layer_that_returns_another_type_ends_its_span(counts):
    """With fp32 weights the first layer widens the states that it is given in bf16."""

    def script(inputs):
        def run(model):
            embedded = model.get_input_embeddings()(inputs["input_ids"]).bfloat16()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(inputs_embeds=embedded, labels=inputs["labels"], use_cache=False).loss
            loss.backward()
            return loss

        return run

    assert spans(counts, twins("exaone4", **DEEP), "steady", script) == [1, 4]


@pytest.mark.parametrize(
    "between",
    [
        "x = x * 1",
        "x.mul_(2)",
        "kept.append(x)",
        "kept[:] = [x] if index == 1 else kept",
        "torch.rand(())",
        "total = total + x.sum()",
        "",
    ],
)
def test_a_dry_run_finds_whatever_the_trunk_does_between_its_layers(between):
    trunk, scope = tiny("llama", num_hidden_layers=3).model, {"torch": torch, "create_causal_mask": create_causal_mask}
    source = f"""
def forward(self, input_ids, attention_mask=None):
    x, kept, total = self.embed_tokens(input_ids), [], 0
    mask = create_causal_mask(config=self.config, inputs_embeds=x, attention_mask=attention_mask, past_key_values=None)
    for index, layer in enumerate(self.layers):
        x = layer(x, attention_mask=mask)
        {between}
    return self.norm(x), kept
"""
    exec(source, scope)
    watch_masks()
    trunk.__class__ = type("Trunk", (type(trunk),), {"forward": scope["forward"]})
    arguments = Guard(trunk.modules(), calls=False), [*trunk.layers], {"input_ids": torch.ones(2, 4).long()}, 3
    if between:
        with pytest.raises(Declined):
            passes_states_on(*arguments)
    else:
        assert passes_states_on(*arguments) is None
