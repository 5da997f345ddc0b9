"""Other libraries' functions on logits leave lazy ones lazy, and are themselves for all others."""

import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F

from liger_dist.integrations import readers
from tests.head.patterns import is_lazy, picked
from tests.head.test_lazy import same_step, unlabelled
from tests.support import batch, pair


def flash(logits, labels, label_smoothing=0.0, inplace_backward=False):
    logits.data_ptr()
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing), labels * 0.0


def by_token(logits, labels):
    return torch.stack([picked(row.log_softmax(-1), label) for row, label in zip(logits, labels, strict=True)])


def by_flash(logits, labels, inplace_backward=True):
    return -flash(logits, labels)[0]


FLASH, VERL = "flash_attn.ops.triton.cross_entropy", "verl.utils.torch_functional"


@pytest.mark.parametrize(
    ("home", "name", "function", "options"),
    [
        (FLASH, "cross_entropy_loss", flash, {"inplace_backward": True}),
        (FLASH, "cross_entropy_loss", flash, {"label_smoothing": 0.1}),
        (VERL, "logprobs_from_logits_v2", by_token, {}),
        (VERL, "logprobs_from_logits_flash_attn", by_flash, {"inplace_backward": False}),
    ],
)
def test_a_kernel_or_a_loop_over_tokens_gives_way_to_its_formula(home, name, function, options, monkeypatch):
    monkeypatch.setitem(sys.modules, home, module := ModuleType(home))
    monkeypatch.setattr(function, "__name__", name)
    setattr(module, name, function)
    readers._hook(module)

    def use(logits, target, mask):
        found = getattr(module, name)(logits.flatten(0, 1), target.flatten(), **options)
        return (sum(found) if home == FLASH else found).sin().sum()

    assert is_lazy(same_step(*pair()[:2], use, unlabelled(batch()))) == ("label_smoothing" not in options)


def test_trls_functions(device):
    utils = pytest.importorskip("trl.trainer.utils")

    def use(logits, target, mask):
        several = utils.selective_log_softmax(logits, torch.stack((target, target // 2), -1))
        one = utils.selective_log_softmax(logits, target, temperature=0.7, row_mask=mask)
        return several.sum() + one.sin().sum() + utils.entropy_from_logits(logits).square().sum()

    stock, fused, _ = pair(options={"norm": False, "mlp": False, "rope": False}, device=device)
    assert is_lazy(same_step(stock, fused, use, unlabelled(batch(device=device))))
