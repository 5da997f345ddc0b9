"""Those of Liger's internals that other trainers import."""

import operator
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.loss.loss_utils import ForCausalLMLoss

from liger_dist import compat
from liger_dist.compat import _helpers, _kernel_helpers
from tests.compare import assert_close
from tests.support import padded, tiny


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 5}, {"shift_labels": padded([3, 9])["labels"]}])
def test_the_causal_loss_is_transformers(options, device):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 11, 16), (100, 16))]
    (hidden, weight), labels = (it.double() for it in inputs), padded([11, 4])["labels"]
    right = ForCausalLMLoss(5 * torch.tanh(hidden @ weight.T / 5), labels, 100, **options)
    options = options | {"final_logit_softcapping": 5.0, "max_length_q": 11}
    found = _helpers.LigerForCausalLMLoss(*inputs, labels, 16, **options)
    for pair in zip(*((loss, *torch.autograd.grad(loss, inputs)) for loss in (found, right)), strict=True):
        assert_close(*pair)
    more = _helpers.LigerForCausalLMLoss(*inputs, labels, 16, return_token_accuracy=True, **options)
    assert_close(more.loss, right)
    assert more.token_accuracy is not None


def test_log_probabilities_are_those_of_the_last_ids(device):
    logits, inputs = torch.randn(2, 7, 100, device=device), padded([11, 8], device=device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    right = (logits[:, :-1].double() / 0.7).log_softmax(-1).gather(-1, ids[:, -6:, None])[..., 0]
    assert_close(_helpers.fused_selective_log_softmax(logits, ids, 0.7), right)
    assert_close(_helpers.fused_selective_log_softmax(logits, ids, 0.7, mask), right * mask[:, -6:])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_two_halves_of_the_fused_loss_give_its_gradients(reduction, device):
    x, weight, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((9, 16), (100, 16), (100,)))
    target = torch.randint(100, (9,), device=device).index_fill(0, torch.tensor([2], device=device), -100)
    right = F.cross_entropy(F.linear(x.double(), weight.double(), bias.double()), target, reduction=reduction)
    with torch.no_grad():  # as inside an autograd function
        found = _helpers.fused_linear_cross_entropy_forward(x, weight, target, None, bias, -100, reduction=reduction)
        gradients = _helpers.fused_linear_cross_entropy_backward(torch.tensor(3.0, device=device), *found[4:])
    assert_close(found[0], right)
    for pair in zip(gradients, torch.autograd.grad(3 * right.sum(), (x, weight, bias)), strict=True):
        assert_close(*pair)
    assert found[1:4] == (None,) * 3 and weight.grad is None
    assert _helpers.fused_linear_cross_entropy_forward(x, weight.detach(), target)[5:] == (None, None)
    *_, of_input, of_weight, _ = _helpers.fused_linear_cross_entropy_forward(x.detach(), weight, target)
    assert not of_input.any() and of_weight is None


def test_a_distillation_loss_that_needs_ligers_chunk_loop_is_refused():
    class Inheriting(_helpers.LigerFusedLinearDistillationBase):
        pass

    with pytest.raises(NotImplementedError, match="linear_distillation"):
        Inheriting.apply(torch.ones(2))


def test_the_back_end_that_is_chosen_counts_as_loaded(monkeypatch):
    monkeypatch.delenv("LIGER_KERNEL_IMPL", raising=False)
    assert not _helpers.IMPL_REGISTRY
    monkeypatch.setenv("LIGER_KERNEL_IMPL", "cutile")
    assert {name: it.module_path for name, it in _helpers.IMPL_REGISTRY.items()} == {"cutile": "liger_kernel.ops"}


def test_the_tools_for_kernels_are_ligers():
    theirs = pytest.importorskip("liger_kernel.ops.utils")
    for width in (1, 1024, 1025, 4096, 4097, 16384, 16385, 65536):
        assert _kernel_helpers.calculate_settings(width) == theirs.calculate_settings(width)
    with pytest.raises(RuntimeError, match="does not fit"):
        _kernel_helpers.calculate_settings(65537)
    assert _kernel_helpers.torch_to_triton_dtype == theirs.torch_to_triton_dtype
    found = [_kernel_helpers.compare_version(name, operator.ge, "2.0") for name in ("torch", "wrapt.nothing")]
    assert found == [True, False]
    assert _kernel_helpers.ensure_contiguous(lambda _, x: x.is_contiguous())(None, x=torch.ones(2, 3).T)


def test_a_redirected_call_runs_with_the_weights_gathered():
    redirect = pytest.importorskip("liger_dist.compat.transformers.trainer")._FSDPForwardRedirection()
    linear, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    right = linear(x) + linear.weight.sum()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = FullyShardedDataParallel(linear, device_id="cpu")
        assert_close(redirect(wrapper, lambda x: linear(x) + linear.weight.sum(), x), right)
    finally:
        dist.destroy_process_group()
    assert "forward" not in vars(linear)


def test_a_replaced_loss_that_would_not_be_called_is_refused(monkeypatch):
    """That is how Axolotl turns token scaling on."""
    replaced = SimpleNamespace(liger_fused_linear_cross_entropy=lambda *args, **kwargs: None)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", replaced)
    with pytest.raises(ValueError, match="liger_use_token_scaling"):
        compat.apply_liger_kernel_to_llama(model=tiny())
    compat.apply_liger_kernel_to_llama(model=tiny(), fused_linear_cross_entropy=False)
