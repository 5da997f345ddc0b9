"""Whoever looks at a batch whose padding we would drop sees what stock shows."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch import nn
from transformers import DynamicCache

import liger_dist
from tests.compare import assert_close
from tests.support import (
    assert_script_agrees,
    batch,
    drops_padding,
    gradients_of,
    noted,
    padded,
    pair,
    tiny,
    with_lora,
    with_past,
)

ROWS = [11, 3, 6]


@pytest.mark.parametrize("when", ["before apply", "after apply", "after a step"])
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        *(("llama", f"model.layers.1.{it}") for it in ("mlp", "mlp.act_fn", "input_layernorm", "self_attn.o_proj")),
        ("llama", "model.norm"),
        ("mixtral", "model.layers.0.mlp.experts"),
        ("phi", "model.final_layernorm"),
    ],
)
def test_a_wrapped_forward_gets_the_rows_that_stock_gives_it(kind, path, when):
    def script(prepare):
        model = tiny(kind) if when == "before apply" else prepare(tiny(kind))
        if when == "after a step":
            model(**padded(ROWS))
        module = model.get_submodule(path)
        module.forward = lambda *args, inner=module.forward: with_past(inner(*args))
        model = prepare(model) if when == "before apply" else model
        return gradients_of(model, model(**padded(ROWS)).loss)

    assert noted(assert_script_agrees(script), '"unpad" has no effect', "replaced")


class _NormBeforeHead(type(tiny())):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        states = self.last(self.model(input_ids, attention_mask).last_hidden_state)
        return {"loss": self.loss_function(self.lm_head(states), labels, 100)}


def test_a_hook_between_the_trunk_and_the_head_sees_no_zeros():
    def script(prepare):
        model, seen = tiny(), []
        model.__class__, model.last = _NormBeforeHead, nn.Tanh()
        prepare(model)(**padded(ROWS))
        model.last.register_forward_hook(lambda _, __, output: seen.append(output))
        return gradients_of(model, model(**padded(ROWS))["loss"]) | {"seen": seen[0]}

    assert noted(assert_script_agrees(script), "hook")


@pytest.mark.parametrize("other", ["unfused", "with the same config", "fused", "the trunk itself"])
@pytest.mark.parametrize("inputs", [batch(3), padded(ROWS)], ids=["full", "padded"])
def test_a_model_that_a_hook_calls_gets_its_own_mask(other, inputs):
    def script(prepare):
        model, encoder, text, busy = prepare(tiny()), tiny().model, padded([4, 11, 7], seed=1), []
        encoder.config = model.config if other == "with the same config" else encoder.config
        encoder = model.model if other == "the trunk itself" else prepare(encoder) if other == "fused" else encoder

        def add_context(_, __, embedded):
            if not busy:
                busy.append(True)
                return embedded + encoder(text["input_ids"], text["attention_mask"]).last_hidden_state.mean(1, True)

        model.model.embed_tokens.register_forward_hook(add_context)
        return gradients_of(model, model(**inputs).loss)

    assert_script_agrees(script)


def _z_loss(logits):
    return sum(it.logsumexp(-1).square().mean() for it in logits)


def _halved_in_place(logits):
    copies = [it.clone() for it in logits]
    return _z_loss([it.div_(2) for it in copies]) + _z_loss(logits)


READS = {
    "a z-loss": _z_loss,
    "stacked": lambda logits: torch.stack(logits).square().mean(),
    "cast as Accelerate does": lambda logits: _z_loss(convert_to_fp32([it.bfloat16() for it in logits])),
    "changed in place": _halved_in_place,
    "as numbers": lambda logits: float(logits[1].detach().numpy().sum()) / 100,
    "copied": lambda logits: pickle.loads(pickle.dumps(logits[0].detach())).square().mean(),
    "first without gradients": lambda logits: torch.no_grad()(_z_loss)(logits) + _z_loss(logits),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("side", "level", "lora"), [("right", "lean", False), ("left", "layer", True)])
def test_router_logits_are_stocks_at_the_padding_too(read, side, level, lora):
    def script(prepare):
        model, found = tiny("mixtral"), {}
        model = prepare(with_lora(model, target_modules=["q_proj", "o_proj"]) if lora else model)
        for turn in range(2):  # the first runs again, and the second keeps its padding
            inputs = padded(ROWS, side=side, seed=turn)
            output = model(**inputs, output_router_logits=True)
            inputs["input_ids"].fill_(3) if read == "as numbers" and lora else None  # the buffer of the next batch
            loss = output.loss + READS[read](output.router_logits)
            found |= {f"{name} {turn}": it for name, it in gradients_of(model, loss).items()}
        return found

    report = assert_script_agrees(script, 4e-3 if "cast" in read else 2e-5, activations=level)
    assert noted(report, '"unpad" has no effect', "router_logits")


def test_the_second_run_has_the_random_state_and_the_autocast_of_the_first():
    def script(prepare):
        model = prepare(tiny("mixtral"))
        model.model.embed_tokens.register_forward_hook(lambda _, __, output: output + torch.rand_like(output))
        torch.manual_seed(5)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(**padded(ROWS), output_router_logits=True, return_dict=False)
        found = {"between": torch.rand(4), "logits": output[-1][0].float() + 0}
        return found | {"after": torch.rand(4), "type": torch.tensor(float(output[-1][0].dtype.itemsize))}

    assert_script_agrees(script, 3e-2)


def test_the_balancing_loss_and_a_reader_of_real_tokens_keep_the_speed():
    (stock, fused, report), inputs = pair("mixtral", output_router_logits=True), padded(ROWS)
    real = inputs["attention_mask"].flatten().bool()
    right, found = (convert_to_fp32(model(**inputs)) for model in (stock, fused))
    assert found.router_logits[1].shape == right.router_logits[1].shape and found.router_logits[1].requires_grad
    assert_close(found.router_logits[1].detach()[real], right.router_logits[1][real])
    assert_close(found.aux_loss, right.aux_loss)
    fused(**inputs)
    assert not report.notes


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _step_through_data(model):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # as DeepSpeed steps copies of the weights
    optimizer.step()
    model.lm_head.weight.data.mul_(2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.model.layers[0].mlp.gate.weight.detach().mul_(2), "weights"),
        (_step_through_data, "weights"),
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0), "settings"),
    ],
)
def test_a_value_that_would_be_stale_is_refused_and_the_next_call_has_it(change, cause):
    (stock, fused, _), inputs = pair("mixtral", output_router_logits=True), padded(ROWS)
    output = fused(**inputs)
    change(stock), change(fused)
    with pytest.raises(RuntimeError, match=f'{cause}.*"unpad": false'):
        output.router_logits[1].sum()
    assert_close(fused(**inputs).router_logits[1], stock(**inputs).router_logits[1])


def test_an_autograd_function_never_loses_its_backward():
    output = pair("mixtral", output_router_logits=True)[1](**padded(ROWS))
    with pytest.raises(RuntimeError, match="autograd function"):
        _Reversed.apply(output.router_logits[0]).sum()


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_second_chunk_trains_the_first_through_its_cache(kind, masked, context):
    def script(prepare):
        model, first = prepare(tiny(kind, sliding_window=16)), padded(ROWS, side="left")
        output = model(**first)
        with context():
            assert output.past_key_values.get_seq_length() == 11
        mask = {"attention_mask": F.pad(first["attention_mask"], (0, 11), value=1)} if masked else {}
        second = model(**batch(3, seed=1), **mask, past_key_values=output.past_key_values)
        found = gradients_of(model, output.loss + second.loss)
        model(**first)
        return found

    assert bool(noted(assert_script_agrees(script), "reads the key-value cache")) != masked


@pytest.mark.parametrize("read", [lambda it: it, copy.deepcopy, lambda it: DynamicCache(list(it))])
def test_a_cache_that_only_the_config_asks_for_is_stocks(read):
    (stock, fused, _), inputs = pair(), padded(ROWS)
    assert drops_padding(fused, inputs)
    with torch.no_grad():
        right, found = (read(model(**inputs).past_key_values) for model in (stock, fused))
    assert_close(found.layers[1].values, right.layers[1].values)
    assert drops_padding(fused, inputs | {"use_cache": False}) and not drops_padding(fused, inputs)
    liger_dist.apply(fused)
    assert drops_padding(fused, inputs)
