"""Padding is dropped wherever nothing depends on it, and nowhere else."""

import copy
import gc
import pickle
import random
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import triton
from transformers import DynamicCache
from transformers.integrations import moe

import liger_dist
from liger_dist._internals.transformers import has_foreign_experts
from liger_dist.config import LEVELS
from scripts.sweep.compare import as_one_of_two_ranks, check
from tests.compare import assert_close
from tests.support import Shapes, assert_same_step, drops_padding, noted, padded, pair, shapes_in, step, tiny, with_lora

KINDS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "mixtral": {"output_router_logits": True},
    "phi3": {},
}


@pytest.mark.parametrize("seed", range(36))
def test_any_padding_and_any_labels_give_stocks_step(seed):
    draw = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    stock, fused, report = pair(kind, {"activations": draw.choice((*LEVELS, "fit"))}, **KINDS[kind])
    for turn in range(4):
        inputs = padded([draw.choice((0, 1, 2, 7, 11)) for _ in range(3)] + [9], side=draw.choice(("left", "right")))
        if turn == 1:  # holes
            inputs["attention_mask"][-1, 4:6] = 0
            inputs["labels"][-1, 4 : draw.choice((6, 7))] = -100
        elif turn == 2:
            inputs["labels"][draw.randrange(4), draw.randrange(11)] = 5
        elif turn == 3:
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        report.notes.clear()
        assert_same_step(stock, fused, 2e-5, **inputs)
        assert turn in (1, 2) or not noted(report, "unpad")


@pytest.mark.parametrize("level", [*LEVELS, "fit", "checkpointing", "reentrant"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_only_real_tokens_run_and_no_mask_is_built(level, side, device):
    stock, fused, report = pair(options={"activations": level} if level in (*LEVELS, "fit") else {}, device=device)
    for model in (stock, fused) if level not in (*LEVELS, "fit") else ():
        model.gradient_checkpointing_enable({"use_reentrant": level == "reentrant"})
    inputs = padded([11, 3, 6], side=side, device=device)
    assert_same_step(stock, fused, **inputs)
    predicting = int((inputs["labels"][:, 1:] != -100)[inputs["attention_mask"][:, :-1] == 0].sum())
    shapes = shapes_in(fused, **inputs)
    assert (shapes.rows, shapes.masks) == ({20 + predicting}, 0) and not noted(report, "has no effect")


@pytest.mark.parametrize("options", [{"norm": False}, {"rope": False}, {"mlp": False}, {}])
@pytest.mark.parametrize("kind", ["qwen3", "phi3", "olmo2"])
def test_halves_that_run_their_own_modules_go_without_it_too(kind, options):
    stock, fused, report = pair(kind, options)
    if not options:
        stock.double(), fused.double()
    assert_same_step(stock, fused, **padded([11, 3, 6], side="left"))
    assert not noted(report, "unpad")


def test_a_batch_of_nothing_but_padding_still_calls_every_layer():
    fused = pair()[1]
    inputs = padded([0, 0]) | {"num_items_in_batch": torch.tensor(3)}
    output, grads = step(fused, **inputs)
    assert output.loss == 0 and len(grads) == len(list(fused.parameters()))
    assert not any(grad.any() for grad in grads.values()) and shapes_in(fused, **inputs).rows == {1}


@pytest.mark.parametrize(
    ("arguments", "words", "shown"),
    [
        ({"skip_logits": False}, "returns logits", lambda out: out.logits),
        ({"output_hidden_states": True}, "output_hidden_states", lambda out: out.hidden_states[1]),
        ({"use_cache": True}, "key-value cache", lambda out: out.past_key_values.layers[1].keys),
        ({"past_key_values": None}, "key-value cache", lambda out: out.past_key_values.layers[1].values),
    ],
)
def test_whatever_shows_the_padding_keeps_it(arguments, words, shown):
    (stock, fused, report), inputs = pair(), padded([11, 3])
    outputs = []
    for model in (stock, fused):
        own = {key: DynamicCache() if value is None else value for key, value in arguments.items()}
        outputs.append(
            model(**inputs, **{key: it for key, it in own.items() if model is fused or key != "skip_logits"})
        )
    assert_close(shown(outputs[1]), shown(outputs[0]))
    assert noted(report, '"unpad" has no effect', words)
    assert drops_padding(fused, inputs)  # in a call that does not ask


def test_a_cache_that_only_the_config_asks_for_has_the_real_tokens():
    (stock, fused, _), inputs = pair(), padded([11, 3], side="left")
    assert drops_padding(fused, inputs)
    right, found = (model(**inputs).past_key_values for model in (stock, fused))
    real = inputs["attention_mask"].bool()
    assert isinstance(found, DynamicCache) and found.get_seq_length() == 11
    assert_close(found.layers[1].keys.transpose(1, 2)[real], right.layers[1].keys.transpose(1, 2)[real])


@pytest.mark.parametrize(
    "name",
    ["model", "model.norm", *(f"model.layers.1{part}" for part in ("", ".mlp", ".self_attn", ".self_attn.k_proj"))],
)
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_sees_what_it_sees_in_stock(name, late):
    (stock, fused, report), inputs, seen = pair(), padded([11, 3]), []
    assert not late or drops_padding(fused, inputs)
    for model in (stock, fused):
        model.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out))
    assert_same_step(stock, fused, **inputs)
    right, found = (out if isinstance(out, torch.Tensor) else out[0] for out in seen)
    assert_close(found, right)
    assert noted(report, '"unpad" has no effect', "hook")


def test_a_hook_on_the_embedding_is_no_obstacle_and_one_on_all_modules_sees_no_rehearsal():
    (_, fused, _), inputs, seen = pair(), padded([11, 3]), set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, args, __: seen.update(x.shape[:2] for x in args)
    ):
        fused(**inputs)
    assert seen <= {(2, 11), (2, 4)}
    fused.model.embed_tokens.register_forward_hook(lambda *_: None)
    assert drops_padding(fused, inputs)


def _mixing_mlp(kind):
    class Mixing(type(tiny().model.layers[0].mlp)):
        def forward(self, x):
            other = x.roll(1, 1) if kind == "shift" else x.mean(1, keepdim=True)
            return self.down_proj(self.up_proj(x + other))

    return lambda model: setattr(model.model.layers[1].mlp, "__class__", Mixing)


def _pooling_norm(model):
    class Pooling(torch.nn.Module):
        def forward(self, x):
            return x + x.mean(1, keepdim=True)

    model.model.norm = Pooling()


def _loss_on_all_states(model):
    class Penalised(type(model)):
        def forward(self, input_ids=None, attention_mask=None, labels=None):
            states = self.model(input_ids, attention_mask).last_hidden_state
            return {"loss": self.loss_function(self.lm_head(states), labels, 100) + states.square().mean()}

    model.__class__ = Penalised


def _unshifted_loss(model):
    class Unshifted(type(model)):
        def forward(self, input_ids=None, attention_mask=None, labels=None):
            logits = self.lm_head(self.model(input_ids, attention_mask).last_hidden_state)
            return {"loss": F.cross_entropy(logits.view(-1, 100), labels.view(-1))}

    model.__class__ = Unshifted


@pytest.mark.parametrize(
    "change", [_mixing_mlp("shift"), _mixing_mlp("mean"), _pooling_norm, _loss_on_all_states, _unshifted_loss]
)
def test_a_model_that_reads_its_padding_keeps_it(change):
    stock, fused, inputs = tiny(), tiny(), padded([11, 3, 6])
    inputs["labels"][1, 3] = 2  # the end of the text, which is often the pad token too
    change(stock), change(fused)
    report = liger_dist.apply(fused)
    assert_same_step(stock, fused, **inputs)
    assert noted(report, '"unpad" has no effect')


class _PulledToTheMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(scores)
        return scores.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + ctx.saved_tensors[0].mean((0, 1)) / 10


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, loss):
        return scores.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


def _balance(scores):
    return scores.mean((0, 1)).square().sum()


LEFT_FOR_THE_SCRIPT = []
# What each does with the router's scores, and what the script then adds to the loss.
BALANCING = {
    "loss in backward": (lambda _, scores: _WithLoss.apply(scores, _balance(scores)), lambda _: 0),
    "gradient in backward": (lambda _, scores: _PulledToTheMean.apply(scores), lambda _: 0),
    "loss on the module": (lambda own, scores: setattr(own, "kept", _balance(scores)), lambda own: own.kept),
    "scores on the module": (lambda own, scores: setattr(own, "kept", scores), lambda own: _balance(own.kept)),
    "count on the module": (
        lambda own, scores: setattr(own, "kept", (scores > 0.25).sum((0, 1))),
        lambda own: (own.kept * own.router.bias).sum(),
    ),
    "loss in a list": (
        lambda _, scores: LEFT_FOR_THE_SCRIPT.append(_balance(scores)),
        lambda _: sum(LEFT_FOR_THE_SCRIPT),
    ),
    "scores in a list": (
        lambda _, scores: LEFT_FOR_THE_SCRIPT.append(scores),
        lambda _: _balance(LEFT_FOR_THE_SCRIPT[-1]),
    ),
}


class Balanced(torch.nn.Module):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how, self.router = inner, how, torch.nn.Linear(32, 4)

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        changed = BALANCING[self.how][0](self, scores)
        return self.inner(x) * (scores if changed is None else changed)[..., :1]


@pytest.mark.parametrize("how", BALANCING)
@pytest.mark.parametrize("place", ["model.layers.1.mlp", "model.norm"])
def test_a_balancing_loss_that_counts_the_padding_keeps_it(place, how):
    found = []
    for model in (tiny(), tiny()):
        torch.manual_seed(0)
        model.set_submodule(place, block := Balanced(model.get_submodule(place), how))
        report = liger_dist.apply(model) if found else None
        LEFT_FOR_THE_SCRIPT.clear()
        loss = model(**padded([11, 3, 6])).loss + BALANCING[how][1](block)
        found.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    for right, ours in zip(*found, strict=True):
        assert_close(ours, right)
    assert noted(report, '"unpad" has no effect')


def test_logprobs_and_distill_drop_it():
    (stock, fused, _), teacher, inputs = pair(), tiny("qwen3"), padded([11, 3, 6], side="left")
    liger_dist.apply(teacher)
    for run in (liger_dist.logprobs, lambda model, **inputs: liger_dist.distill(model, teacher, **inputs)):
        with Shapes() as shapes:
            found = run(fused, **inputs)
        right = run(stock, **inputs)
        assert_close(found, right)
        assert max(shapes.rows) < 33
        weights = [model.model.layers[0].self_attn.k_proj.weight for model in (fused, stock)]
        assert_close(*(torch.autograd.grad(it.sum(), w)[0] for it, w in zip((found, right), weights, strict=True)))


@pytest.mark.parametrize("name", ["attention_mask", "position_ids", "labels"])
@pytest.mark.parametrize("shape", [(3, 11), (2, 9), (2, 13), (1, 11), (22,)])
def test_a_wrong_shape_does_what_it_does_in_stock(name, shape):
    (stock, fused, _), inputs = pair(), padded([11, 3])
    inputs[name] = (torch.arange(torch.Size(shape).numel()) % 5 > 0).long().view(shape)
    try:
        step(stock, **inputs)
    except (RuntimeError, ValueError, IndexError) as error:
        with pytest.raises(Exception if name == "labels" else type(error)):
            step(fused, **inputs)
    else:
        assert_same_step(stock, fused, **inputs)


def test_off_is_silent():
    inputs = padded([11, 3])
    _, fused, report = pair(options={"unpad": False})
    assert not drops_padding(fused, inputs) and report.notes == []


def test_copies_work_and_nothing_keeps_the_model():
    (stock, fused, _), inputs = pair(), padded([11, 3])
    step(fused, **inputs)
    for other in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_step(stock, other, **inputs)
        assert drops_padding(other, inputs)
    gc.disable()
    try:
        weight = weakref.ref(fused.model.layers[0].mlp.up_proj.weight)
        del fused
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_in_bf16_it_is_as_close_to_fp32_as_stock(kind, side):
    exact, fused, report = pair(kind, {"activations": "layer"}, "cuda", **KINDS[kind])
    inputs = padded([300, 3, 0, 150], 300, side, device="cuda")
    runs = [step(model, **inputs)[1] for model in (exact, copy.deepcopy(exact).bfloat16(), fused.bfloat16())]
    right, stock, ours = (torch.cat([grad.float().flatten() for grad in grads.values()]) for grads in runs)
    assert (ours - right).norm() <= 1.5 * (stock - right).norm() and not noted(report, "has no effect")


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
def test_a_new_length_compiles_nothing_and_a_step_waits_for_the_device_once(lora, monkeypatch):
    model = tiny("qwen3").bfloat16().cuda()
    model = with_lora(model, r=8, lora_dropout=0.1) if lora else model
    liger_dist.apply(model, graphs=False)  # whose start brings a dry run, with waits of its own
    step(model, **padded([37, 5], 37, device="cuda"))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda repr, **_: compiled.append(repr))
    for length in (16, 17, 64, 131):
        inputs = padded([length, 16, 1], length, device="cuda")
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(**inputs).loss.backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        places = [f"{it.filename}:{it.lineno}" for it in waits if "synchronizing CUDA" in str(it.message)]
        assert len(places) == 1, (length, places)
    assert compiled == []


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_modules_that_differ_only_in_a_function_share_no_verdict():
    for function, drops in ((lambda x: x.tanh(), True), (lambda x: x.mean(1, keepdim=True) + x, False)):
        stock, fused = tiny(), tiny()
        for model in (stock, fused):
            model.model.layers[1].mlp = _Function(function)
        report = liger_dist.apply(fused)
        assert_same_step(stock, fused, **padded([11, 3, 6]))
        assert bool(noted(report, '"unpad" has no effect')) != drops


@pytest.mark.parametrize("late", [False, True])
def test_experts_in_a_function_of_the_users_keep_it(late):
    def with_capacity(experts, x, chosen, scores):
        scores = scores * (torch.arange(len(x)) < 20)[:, None]
        return moe.grouped_mm_experts_forward(experts, x, chosen, scores)

    moe.ExpertsInterface.register("with_capacity", with_capacity)
    (stock, fused, report), inputs = pair("mixtral"), padded([11, 3, 6])
    step(fused if late else pair("mixtral")[1], **inputs)
    for model in (stock, fused):
        model.config._experts_implementation = "with_capacity"
    assert_same_step(stock, fused, **inputs)
    assert noted(report, '"unpad" has no effect', "function that you chose")


@pytest.mark.parametrize("name", ["eager", *moe.ALL_EXPERTS_FUNCTIONS])
def test_transformers_own_functions_of_experts_are_no_obstacle(name):
    assert not has_foreign_experts(SimpleNamespace(_experts_implementation=name))


class _WarmedUp(Balanced):
    def forward(self, x):
        return super().forward(x) if self.coefficient else self.inner(x)


@pytest.mark.parametrize(("kind", "place"), [("llama", "mlp"), ("gemma2", "self_attn.v_proj")])
def test_a_balancing_loss_that_starts_later_is_seen(kind, place):
    models, inputs, blocks = (tiny(kind), tiny(kind)), padded([11, 3, 6]), []
    for layer in (model.model.layers[1] for model in models):
        torch.manual_seed(0)
        blocks.append(_WarmedUp(layer.get_submodule(place), "loss in backward"))
        layer.set_submodule(place, blocks[-1])
    report = liger_dist.apply(models[1])
    for coefficient in (0.0, 1.0):
        blocks[0].coefficient = blocks[1].coefficient = coefficient
        assert_same_step(*models, **inputs)
        assert bool(noted(report, '"unpad" has no effect')) == bool(coefficient)


def test_no_probe_starts_a_collective():
    def exchanged(x):
        torch.distributed.all_reduce(x.detach().clone())
        sent.append(x.shape[:2])
        return x

    fused, sent = tiny(), []
    fused.model.layers[1].mlp = _Function(exchanged)
    report = liger_dist.apply(fused)
    with as_one_of_two_ranks():
        step(fused, **padded([11, 3]))
    assert sent == [(2, 11)] and noted(report, '"unpad" has no effect', "other ranks")


def test_eager_attention_is_no_choice_of_the_users_inside_a_model_that_has_no_sdpa():
    result = check("got_ocr2")
    assert result.status == "same" and result.uneven == ["right", "left", "packed"]
