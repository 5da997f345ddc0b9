"""A head that PEFT has wrapped keeps the fused loss."""

import pytest
import torch

import liger_dist
from tests.compare import assert_close
from tests.head.patterns import is_lazy
from tests.support import Shapes, assert_same_step, noted, padded, step, tiny, with_lora

WRAPPERS = {
    "saved": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": list(range(3, 20))},
    "lora": {"target_modules": ["q_proj", "lm_head"]},
}


def wrapped(name, model=None):
    return with_lora(
        model or tiny(tie_word_embeddings=name == "tokens"), **{"target_modules": ["q_proj"]} | WRAPPERS[name]
    )


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_loss_is_fused_and_equals_pefts(name, early, device):
    stock, fused = wrapped(name).to(device), tiny(tie_word_embeddings=name == "tokens")
    report = liger_dist.apply(fused, strict=True) if early else None
    fused = wrapped(name, fused).to(device)
    report, inputs = report or liger_dist.apply(fused, strict=True), padded([11, 4], device=device)
    assert is_lazy(assert_same_step(stock, fused, **inputs).logits) and report.notes == []
    with stock.disable_adapter(), fused.disable_adapter():
        assert_close(fused(**inputs).loss, stock(**inputs).loss)
    assert_close(fused.eval()(**inputs).logits, stock.eval()(**inputs).logits)


@pytest.mark.parametrize("name", WRAPPERS)
def test_logprobs_and_distill(name):
    stock, fused, teacher, inputs = wrapped(name), wrapped(name), wrapped("lora"), padded([11, 4])
    liger_dist.apply(fused)
    mask, logits = inputs["labels"][:, 1:] != -100, stock(**inputs).logits[:, :-1]
    logprobs = logits.log_softmax(-1)
    right = logprobs.gather(-1, inputs["labels"][:, 1:, None].clamp(min=0))[..., 0][mask].square().sum()
    theirs = teacher(**inputs).logits[:, :-1].detach().log_softmax(-1)
    right = right + (theirs.exp() * (theirs - logprobs)).sum(-1)[mask].mean()
    found = liger_dist.logprobs(fused, **inputs).square().sum() + liger_dist.distill(fused, teacher, beta=0, **inputs)
    right.backward(), found.backward()
    for ours, wanted in zip(fused.parameters(), stock.parameters(), strict=True):
        if wanted.grad is not None:
            assert_close(ours.grad, wanted.grad)


def test_under_lora_the_frozen_weight_gets_no_gemm():
    model = wrapped("lora")
    liger_dist.apply(model)
    for width in (32, 36):
        with Shapes(width) as shapes:
            step(model, **padded([11, 4]))
        assert shapes.rows.isdisjoint({64, 36, 100})


def test_dora_on_the_head_builds_the_logits_and_says_so():
    stock, fused = (with_lora(tiny(), target_modules=["lm_head"], use_dora=True) for _ in range(2))
    report = liger_dist.apply(fused)
    assert isinstance(assert_same_step(stock, fused, **padded([11, 4])).logits, torch.Tensor)
    assert "Dora" in str(report) and noted(report, "unpad")
