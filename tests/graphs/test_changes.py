"""Whatever happens between calls, a replay is never stale, and what cannot be replayed runs eagerly with a note."""

import copy
import gc
import itertools
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import liger_dist
from liger_dist._internals import modules
from liger_dist.fuse.model import ModelPatch
from liger_dist.graphs import call, capture, stack
from liger_dist.graphs.pool import Pool
from liger_dist.patches.patch import patch_of
from liger_dist.tokens.static import bucket
from tests.graphs import emulator
from tests.graphs.support import DEVICE, GPU, assert_same, backward_of, graphs_of, replay_everything, trunk_of, twins
from tests.graphs.test_replay import LAYERS, rows
from tests.support import batch, noted, padded


def scale_in_place(model):
    for weight in trunk_of(model).layers[0].parameters():
        weight.data *= 1.05


def move_weights(model):
    for weight in trunk_of(model).layers[1].parameters():
        weight.data = weight.data * 0.95


def replace_a_weight(model):
    norm = trunk_of(model).layers[0].input_layernorm
    norm.weight = nn.Parameter(norm.weight.data + 0.1, norm.weight.requires_grad)


def freeze_or_thaw(model):
    weight = trunk_of(model).layers[1].mlp.up_proj.lora_A["default"].weight
    weight.requires_grad = not weight.requires_grad


def rescale_an_adapter(model):
    trunk_of(model).layers[0].self_attn.v_proj.scaling["default"] *= 1.1


def change_a_setting(model):
    trunk_of(model).layers[1].self_attn.scaling *= 1.2


def add_or_remove_a_hook(model):
    mlp = trunk_of(model).layers[0].mlp
    if (handle := vars(model).pop("handle", None)) is None:
        vars(model)["handle"] = mlp.register_forward_hook(lambda _, __, out: out * 1.5)
    else:
        handle.remove()


def toggle_checkpointing(model):
    on = trunk_of(model).layers[0].gradient_checkpointing
    model.gradient_checkpointing_disable() if on else model.gradient_checkpointing_enable()


def evaluate_and_generate(model):
    with torch.no_grad():
        model.eval()(**rows("right", 1))
        model.generate(input_ids=batch(1, 4, device=DEVICE)["input_ids"], max_new_tokens=2, do_sample=False)
    model.train()


CHANGES = (scale_in_place, move_weights, replace_a_weight, freeze_or_thaw, rescale_an_adapter, change_a_setting)
CHANGES += (add_or_remove_a_hook, toggle_checkpointing, evaluate_and_generate)


def accumulated(batches, order):
    """Each number is the forward of that batch, and when it comes again, its backward."""

    def script(model):
        due, total = {}, 0
        for index in order:
            if index in due:
                due.pop(index).backward()
            else:
                due[index] = model(**batches[index]).loss
                total += due[index].detach()
        return total

    return script


@pytest.mark.parametrize("seed", range(8 if GPU else 6))
def test_any_history_gives_the_gradients_of_eager_calls(counts, seed):
    draw = random.Random(seed)
    *models, _ = twins(("llama", "gemma4_text", "cohere")[seed // 2 % 3], lora={})

    def some_rows():
        if seed % 2:  # one size throughout, at which activations stay in the pool
            return rows("steady", draw.randrange(99))
        lengths = [draw.randint(1, 90) for _ in range(draw.randint(1, 3))]
        return draw.choice(
            (padded(lengths, 91, draw.choice(("left", "right")), seed, DEVICE), rows("one row", lengths[0]))
        )

    for _ in range(14):
        if draw.random() < 0.4 or "handle" in vars(models[0]):
            change = add_or_remove_a_hook if "handle" in vars(models[0]) else draw.choice(CHANGES)
            for model in models:
                change(model)
        order = [*range(draw.randint(1, 3))] * 2
        draw.shuffle(order)
        assert_same(models, accumulated([some_rows() for _ in range(3)], order))
    assert counts.replays > 10


@pytest.mark.parametrize("form", ["right", "steady"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_after_a_capture(counts, change, form):
    *models, _ = twins("gemma4_text" if form == "right" else "llama", lora={})
    for seed in range(7):
        for model in models if seed in (3, 5) else ():
            change(model)
        assert_same(models, backward_of(rows(form, seed)))
    assert counts.replays


@pytest.mark.parametrize("form", ["right", "steady"])
def test_a_backward_may_come_twice_and_after_the_weights_have_moved_or_the_patches_are_gone(counts, form):
    def script(model):
        loss = model(**rows(form, 0)).loss
        loss.backward(retain_graph=True)
        if last:
            for weight in model.parameters():
                weight.data = weight.data.clone()
        loss.backward()
        return loss

    *models, _ = twins()
    for last in (False, False, False, True):  # noqa: B007
        assert_same(models, script)
    assert counts.replays

    def removed(model):
        loss = model(**rows(form, 0)).loss
        liger_dist.remove(model)
        loss.backward()
        return loss

    for each in (backward_of(rows(form, 0)), backward_of(rows(form, 0)), removed):
        assert_same(models, each)


def test_a_weight_that_changes_before_backward_is_refused_as_in_stock(counts):
    model = twins()[1]
    for _ in range(3):
        loss = model(**rows("right", 0)).loss
    with torch.no_grad():
        trunk_of(model).layers[0].mlp.up_proj.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", ["right", "steady"])
def test_no_result_or_gradient_lies_in_the_pool(counts, form):
    model, kept = twins()[1], []
    for seed in range(5):
        model.zero_grad()
        backward_of(rows(form, seed))(model)
        kept += [(it.grad, it.grad.clone()) for it in model.parameters()]
    assert counts.replays and all(torch.equal(*pair) for pair in kept)


def with_forward(module, forward):
    """Of a class that passes for one of transformers'."""
    scope = {"__name__": "transformers.models.other", "stock": type(module).forward, "torch": torch, "random": random}
    exec(f"def forward(self, x):\n    {forward}\n    return stock(self, x)", scope)
    module.__class__ = type("OtherMLP", (type(module),), {"forward": scope["forward"], "__module__": scope["__name__"]})


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("x = x / x.abs().max().item()", "reads a value of a tensor"),
        ("self.count += 1", "changes a tensor that outlasts the call"),
        ("random.random()", "draws random numbers"),
        ("torch.rand(3, device=x.device)", "draws random numbers"),
        ("x = x * torch.tensor([2.0], dtype=x.dtype).to(x.device)", "another device" if GPU else "data on the host"),
        pytest.param("x.nonzero()", "waits for the device", marks=pytest.mark.gpu),
    ],
)
def test_what_a_replay_would_not_repeat_runs_eagerly(counts, forward, words):
    *models, report = twins()
    for model in models:
        trunk_of(model).layers[0].mlp.register_buffer("count", torch.zeros((), device=DEVICE))
        with_forward(trunk_of(model).layers[0].mlp, forward)
    liger_dist.apply(models[0], graphs=False)
    report = liger_dist.apply(models[1])
    for seed in range(4):
        assert_same(models, backward_of(rows("steady", seed)))
    assert noted(report, "is not replayed as a CUDA graph", words) and counts.captures <= 1
    assert len({trunk_of(model).layers[0].mlp.count.item() for model in models}) == 1


def test_a_failed_capture_falls_back_with_a_note(counts, monkeypatch):
    def out_of_memory(pool, function):
        def failing(cut):
            function(cut)
            raise torch.OutOfMemoryError("out of memory")

        return stock(pool, failing)

    stock, opened = Pool.capture, Pool._open
    monkeypatch.setattr(Pool, "_open", lambda pool: (opened(pool), monkeypatch.setattr(Pool, "capture", out_of_memory)))
    *models, report = twins(lora={})
    for seed in range(4):
        assert_same(models, backward_of(rows("right", seed)))
    assert noted(report, "its capture has failed (OutOfMemoryError") and not counts.replays
    assert not graphs_of(models[1])._pools
    assert torch.rand(9, device=DEVICE).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "dropout", "forms"),
    [
        ("gpt2", "resid_pdrop", ["right"]),
        ("gpt2", "resid_pdrop", ["one row"]),
        ("llama", "attention_dropout", ["packed"] * 5 + ["one row"]),
    ],
)
def test_torchs_own_dropout_keeps_its_masks(monkeypatch, kind, dropout, forms):
    if not GPU:  # whose generator has no offset.
        emulator.install(monkeypatch.setattr)
        monkeypatch.setattr(call, "other_draws", lambda device: hash(torch.get_rng_state().numpy().tobytes()))
    monkeypatch.setattr(Pool, "mark", staticmethod(lambda device: lambda: True))
    monkeypatch.setattr(Pool, "seconds", lambda pool, function: 0)
    *models, report = twins(kind, **{dropout: 0.2})
    for seed in range(12):
        assert_same(models, backward_of(rows(forms[seed % len(forms)], seed)))
    assert noted(report, "CUDA graph", "draws random numbers")


def test_a_hook_is_noted_for_as_long_as_it_is_there(counts):
    _, model, report = twins()
    for has_hook in (True, False):
        add_or_remove_a_hook(model)
        for seed in range(3):
            backward_of(rows("steady", seed))(model)
        assert bool(noted(report, "CUDA graph", "has a hook")) == has_hook


def test_calls_from_two_threads_run_eagerly(counts):
    _, model, report = twins()
    (thread := threading.Thread(target=backward_of(rows("right", 0)), args=(model,))).start()
    thread.join()
    for _ in range(3):
        backward_of(rows("right", 0))(model)
    assert noted(report, "several threads") and not counts.captures


def test_fit_gives_up_the_graphs_where_it_has_no_room(counts):
    _, model, report = twins(options={"activations": "fit"})
    for _ in range(3):
        backward_of(rows("right", 0))(model)
    assert counts.replays and graphs_of(model).bytes_on(next(model.parameters()).device)
    next(iter(patch_of(trunk_of(model), ModelPatch).layers[0].fit._fits.values())).spare = lambda: 1
    backward_of(rows("right", 0))(model)
    assert noted(report, "no memory to spare") and not graphs_of(model).bytes_on(next(model.parameters()).device)


@pytest.mark.parametrize("form", ["right", "steady"])
@pytest.mark.parametrize("how", ["remove", "del"])
def test_the_graphs_go_with_the_patches_and_with_the_model(counts, how, form):
    model = twins()[1]
    for seed in range(3):
        backward_of(rows(form, seed))(model)
    (pool,), twin = map(weakref.ref, graphs_of(model)._pools.values()), copy.deepcopy(model)
    assert not graphs_of(twin)._pools
    liger_dist.remove(model) if how == "remove" else (model := None)
    gc.collect()
    assert pool() is None


def test_the_graphs_of_a_layer_are_bounded_in_number(counts, monkeypatch):
    monkeypatch.setattr(stack, "MOST_GRAPHS", 1)
    *models, report = twins()
    for length in (9, 9, 200, 9, 9, 200, 200):
        assert_same(models, backward_of(padded([length, 3], length, device=DEVICE)))
    assert noted(report, "more than 1 sizes") and counts.captures == 1


@pytest.mark.parametrize("tokens", [1, 128, 129, 2048, 2049, 5000, 8192, 8193, 100_000])
def test_a_bucket_wastes_little(tokens):
    assert tokens <= bucket(tokens) < max(tokens + 256, tokens * 1.125) and bucket(bucket(tokens)) == bucket(tokens)


@pytest.mark.parametrize(
    ("keeps_up", "card", "share", "replays"),
    [
        (False, 0, 0, False),
        (True, 0.8, 0, True),
        (True, 1.2, 0, False),
        (True, 0.8, 0.3, False),
        (True, 0.5, 0.3, True),
    ],
)
def test_graphs_are_kept_only_where_they_save_enough_of_the_layers_own_time(
    monkeypatch, keeps_up, card, share, replays
):
    """On this clock a layer's forward takes a second, and an engine's hook before it ten."""
    if not GPU:
        emulator.install(monkeypatch.setattr)
    clock = itertools.count()
    monkeypatch.setattr(call, "time", SimpleNamespace(perf_counter=clock.__next__))
    monkeypatch.setattr(Pool, "mark", staticmethod(lambda device: lambda: keeps_up))
    monkeypatch.setattr(Pool, "seconds", lambda pool, function: 2.4 * card)
    monkeypatch.setattr(Pool, "share", lambda pool: share)
    monkeypatch.setattr(modules, "ENGINE_PACKAGES", (*modules.ENGINE_PACKAGES, __name__))
    *models, report = twins()
    for layer in trunk_of(models[1]).layers:
        layer.register_forward_pre_hook(lambda *_: [*itertools.islice(clock, 10)] and None)
    for seed in range(7):
        assert_same(models, backward_of(rows("one row", seed)))
    assert bool(graphs_of(models[1])._pools) == replays == graphs_of(models[1]).pays(30)
    assert not noted(report, "CUDA graph")


def test_a_verdict_against_one_size_spares_the_captures_of_its_neighbours(monkeypatch):
    """The card takes a second for 170 tokens, and the host 2.4 for a layer's forward and backward."""
    pays, counts = stack.Graphs.pays, replay_everything(monkeypatch.setattr)
    monkeypatch.setattr(stack.Graphs, "pays", pays)
    monkeypatch.setattr(call, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(Pool, "mark", staticmethod(lambda device: lambda: True))
    monkeypatch.setattr(capture.LayerGraph, "card_seconds", lambda _, tensors: LAYERS * tensors[0].shape[1] / 170)
    model = twins()[1]
    for length in [*[700] * 5, *[500] * 3]:
        backward_of(padded([length, 3], length, device=DEVICE))(model)
    assert counts.captures == 1 and not graphs_of(model)._pools
    for _ in range(4):
        backward_of(padded([200, 3], 200, device=DEVICE))(model)
    assert counts.captures == 2 and graphs_of(model)._pools


@pytest.mark.parametrize(("calls", "ratio", "uses"), [(2, 0.2, 2), (60, 0.2, 3), (60, 0.75, 7), (1000, 0.5, 11)])
def test_a_size_is_captured_once_it_has_come_often_enough_to_pay(calls, ratio, uses):
    graphs, shelf = stack.Graphs(), stack.Shelf()
    graphs._calls, graphs._measured = calls, (512, ratio)
    assert [graphs.is_due(shelf, "key", 512) for _ in range(uses)] == [False] * (uses - 1) + [True]


def test_the_room_for_resident_activations_is_judged_by_what_eager_calls_have_cached(counts, monkeypatch):
    events = []
    monkeypatch.setattr(Pool, "take_over_cache", lambda pool: events.append("judged"))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    model = twins()[1]
    for seed in range(3):
        backward_of(rows("steady", seed))(model)
    assert events == ["judged", "freed"]


def test_a_card_that_is_nearly_full_gets_no_graphs_and_loses_them_before_a_larger_batch(counts, monkeypatch):
    *models, report = twins()
    for seed in range(3):
        assert_same(models, backward_of(rows("right", seed)))
    monkeypatch.setattr(Pool, "_free", lambda pool: 0)
    assert graphs_of(models[1])._pools
    assert_same(models, backward_of(padded([200, 3], 200, device=DEVICE)))
    assert not graphs_of(models[1])._pools and not noted(report, "CUDA graph")
    for seed in range(3):
        assert_same(models, backward_of(rows("right", seed)))
    assert not graphs_of(models[1])._pools and noted(report, "too little memory")


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_300_steps_of_new_lengths_grow_no_memory(checkpointing):
    model, draw, sizes = (
        twins(lora={"lora_dropout": 0.1}, checkpointing=checkpointing, dtype=torch.bfloat16)[1],
        random.Random(0),
        [],
    )
    for step in range(300):
        lengths = [draw.randint(100, 300) for _ in range(2)]
        backward_of(padded(lengths, max(lengths) + 1, seed=step, device=DEVICE))(model)
        if step in (199, 299):
            gc.collect()
            sizes.append((torch.cuda.memory_allocated(), graphs_of(model).bytes_on(torch.device("cuda", 0))))
    assert sizes[0] == sizes[1] and sizes[0][1]


@pytest.mark.gpu
def test_4_bit_weights(counts):
    from benchmarks.models import adapted

    models = [adapted(it, ["4-bit"]) for it in twins(hidden_size=64, dtype=torch.bfloat16)[:2]]
    models[1].load_state_dict({k: v for k, v in models[0].state_dict().items() if "lora" in k}, strict=False)
    liger_dist.apply(models[0], graphs=False)
    report = liger_dist.apply(models[1])
    for seed in range(5):
        assert_same(models, backward_of(rows("right", seed)))
    assert counts.replays and not noted(report, "CUDA graph")
