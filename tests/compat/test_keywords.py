"""The loss's options that Liger's forward takes from a model's call."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import liger_dist
from liger_dist import compat
from liger_dist.fuse.apply import report_of
from tests.compare import assert_close
from tests.head.patterns import is_lazy
from tests.support import assert_same_step, batch, noted, padded, pair, step, tiny

ON = {
    "ce_weight": torch.linspace(0.5, 2, 100),
    "label_smoothing": 0.1,
    "lse_square_scale": 0.05,
    "use_token_scaling": True,
    "return_token_accuracy": True,
    "return_predicted_tokens": True,
}


def patched(kind="llama"):
    getattr(compat, f"apply_liger_kernel_to_{kind}")(model=(model := tiny(kind)))
    return model


def formula(logits, labels, divisor, ce_weight=None, label_smoothing=0.0, lse_square_scale=0.0, **rest):
    counts = labels[:, 1:] != -100
    logits, target = logits[:, :-1][counts].double(), labels[:, 1:][counts]
    weight = torch.ones(100).double() if ce_weight is None else ce_weight.double()
    each = F.cross_entropy(logits, target, weight, reduction="none", label_smoothing=label_smoothing)
    each = each / (divisor or weight[target].sum())
    each = each + lse_square_scale * logits.logsumexp(1).square() / (divisor or len(target))
    probability = logits.detach().softmax(1).gather(1, target[:, None])[:, 0]
    return (each * probability if rest.get("use_token_scaling") else each).sum()


@pytest.mark.parametrize("head", ["fused", "hooked", "read"])
@pytest.mark.parametrize("divisor", [None, 7])
@pytest.mark.parametrize("names", [*([name] for name in ON), list(ON)], ids=[*ON, "all"])
def test_they_take_effect_in_a_model_patched_as_liger_does(names, divisor, head, monkeypatch):
    stock, fused, inputs = tiny("gemma2"), patched("gemma2"), padded([11, 6, 9])
    if head == "hooked":
        fused.lm_head.register_forward_hook(lambda *_: None)
    elif head == "read":  # so that the head is put off, and then runs after all
        monkeypatch.setattr("liger_dist.head.loss_function._fused_loss", lambda *_: None)
    keywords, labels = {name: ON[name] for name in names}, inputs["labels"]
    logits = stock(**inputs).logits
    (right := formula(logits, labels, divisor, **keywords)).backward()
    output, grads = step(fused, **inputs, **keywords, num_items_in_batch=divisor)
    assert_close(output.loss, right, 1e-5)
    for name, parameter in stock.named_parameters():
        assert_close(grads[name], parameter.grad, 1e-5, name)
    assert head != "fused" or is_lazy(output.logits)
    assert not noted(report_of(fused), "though it has under Liger")
    if "return_predicted_tokens" in names:
        best = logits.argmax(2).masked_fill(F.pad(labels[:, 1:], (0, 1), value=-100) == -100, -1)
        assert output.predicted_tokens.tolist() == best.flatten().tolist()


def test_the_accuracy_is_in_the_output_however_that_is_built():
    stock, fused, inputs = tiny(), patched(), batch()
    labels = stock(**inputs).logits.argmax(2).roll(1, 1)
    labels[:, 6:] = (labels[:, 6:] + 1) % 100  # five of ten stay right
    inputs |= {"labels": labels, "return_token_accuracy": True, "use_cache": False}
    output = tree_map(lambda it: it, fused(**inputs))  # as DDP and FSDP2 do
    assert isinstance(output, type(stock(**inputs)))
    assert output.token_accuracy == 0.5 and output.predicted_tokens is None
    assert fused(**inputs, return_dict=False)[-1] == 0.5
    alone = inputs | {"labels": None, "shift_labels": F.pad(labels[:, 1:], (0, 1), value=-100)}
    assert fused(**alone).token_accuracy == 0.5


def test_they_act_in_a_compiled_model():
    stock, fused, inputs = tiny(), patched(), batch() | {"use_cache": False}
    torch.compiler.reset()
    fused.compile(backend="aot_eager")
    right = formula(stock(**inputs).logits, inputs["labels"], None, label_smoothing=0.1)
    assert_close(fused(**inputs, label_smoothing=0.1).loss, right, 1e-5)


def test_a_call_that_builds_the_logits_has_the_plain_loss_as_under_liger():
    assert_same_step(tiny().eval(), patched().eval(), **batch(), **ON)


@pytest.mark.parametrize("name", ON)
def test_after_the_native_apply_the_loss_is_stocks_and_a_note_says_so(name):
    stock, fused, report = pair()
    for value in (None, ON[name]):
        assert_same_step(stock, fused, **batch(), **{name: value})
        assert bool(noted(report, f"`{name}` has no effect", "apply_liger_kernel_to")) == (value is not None)


def test_the_native_apply_takes_ligers_place():
    liger_dist.apply(fused := patched())
    assert_same_step(tiny(), fused, **batch(), **ON)
