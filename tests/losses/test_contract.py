"""What every loss promises: any number of backwards, a second derivative, no memory left, and an inert padding."""

import gc
import math
import os

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import liger_dist
from liger_dist import ops
from liger_dist.compat.transformers import triton_grpo_loss
from tests.compare import TOLERANCE, assert_close
from tests.losses.cases import CASES, OPS, bound, spare, tensors
from tests.support import padded, pair, tiny, with_lora


def assert_all_close(found, right, tolerance=None):
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, tolerance)


def exact(name):
    loss, inputs = bound(name, tensors(dtype=torch.float64))
    return grad(loss(*inputs), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OPS)
def test_each_backward_through_a_retained_graph_has_its_own_factor(device, name, dtype):
    function, inputs = bound(name, tensors(device, dtype))
    loss, right = function(*inputs), exact(name)
    for factor, retain in ((3.0, True), (-0.25, True), (40.0, False)):
        found = grad(loss, inputs, torch.tensor(factor, device=device), retain_graph=retain)
        assert_all_close(found, [factor * it for it in right], 2 * TOLERANCE[dtype])
        for it in found:
            it.fill_(math.nan)  # they are the caller's
    with pytest.raises(RuntimeError, match="second time"):
        grad(loss, inputs)


def test_losses_that_share_a_head_add_up_over_several_backwards(device):
    def gradients(t):
        weight, x = torch.nn.Parameter(t.w), t.x.requires_grad_()
        first, second = (ops.linear_cross_entropy(it, weight, t.y, loss_scratch_mib=1e-4) for it in (x, x * 2))
        (norm,) = grad(first, weight, retain_graph=True)
        (first / norm.norm()).backward(retain_graph=True)
        (2 * second + first).backward(retain_graph=True)
        second.backward()
        return x.grad, weight.grad

    for dtype in (torch.float32, torch.bfloat16):
        found = gradients(tensors(device, dtype))
        assert_all_close(found, gradients(tensors(dtype=torch.float64)), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_has_a_second_backward_and_a_second_derivative(lora):
    stock, fused = (with_lora(tiny(), target_modules=["q_proj", "lm_head"]) if lora else tiny() for _ in range(2))
    liger_dist.apply(fused, activations="keep")
    found = []
    for model in (fused, stock):
        model.set_attn_implementation("eager")
        loss, trained = model(**padded([11, 7])).loss, [it for it in model.parameters() if it.requires_grad]
        (loss / grad(loss, trained[-1], retain_graph=True)[0].norm()).backward(retain_graph=True)
        sum(it.square().sum() for it in grad(loss, trained, create_graph=True)).backward()
        found.append([it.grad for it in trained])
    assert_all_close(*found, 1e-4)


def second_derivative(function, inputs, directions):
    first = grad(function(*inputs), inputs, create_graph=True)
    along = sum((it * direction).sum() for it, direction in zip(first, directions, strict=True))
    return first, grad(along, inputs, materialize_grads=True)


@pytest.mark.parametrize("name", OPS)
def test_the_second_derivative_is_the_slope_of_the_first(device, name):
    function, inputs = bound(name, tensors(dtype=torch.float64))
    directions = [torch.randn_like(it) for it in inputs]
    if name == "score centring":  # its weights are detached, so a difference would see more than autograd may
        right = torch.func.jvp(torch.func.grad(function, (0, 1)), inputs, tuple(directions))[1]
    else:
        moved = [[it + step * by for it, by in zip(inputs, directions, strict=True)] for step in (1e-6, -1e-6)]
        right = [(a - b) / 2e-6 for a, b in zip(*(grad(function(*it), it) for it in moved), strict=True)]
    function, inputs = bound(name, tensors(device, fill=math.nan))
    first, second = second_derivative(function, inputs, [it.to(device, torch.float32) for it in directions])
    assert_all_close(first, exact(name))
    assert_all_close(second, right, 2e-5)


def test_a_second_derivative_passes_classes_that_cannot_occur(device):
    student, teacher = torch.randn(2, 3, 6, device=device).log_softmax(-1)
    student[:, 0], teacher[:, :2], student[:, 2] = -torch.inf, -torch.inf, -200

    def second(x, y):
        return second_derivative(lambda x: ops.jsd(x, y) ** 2, [x.requires_grad_()], [torch.ones_like(x)])[1][0]

    right = second(*(it.double().clamp(min=-300) for it in (student, teacher)))
    assert_close(second(student, teacher), right)


def test_a_second_derivative_that_lacks_its_inputs_says_so():
    t = tensors()
    x = t.x.requires_grad_()
    loss = checkpoint(ops.linear_cross_entropy, x, t.w, t.y, use_reentrant=False)
    with pytest.raises(RuntimeError, match="inside a checkpoint"):
        grad(loss, x, create_graph=True)
    assert_close(grad(loss, x)[0], grad(ops.linear_cross_entropy(x, t.w, t.y), x)[0])
    loss = ops.linear_distillation(x, t.w, t.ref_x, t.ref_w.clone(), t.y)
    with pytest.raises(RuntimeError, match="the teacher's head, which was freed"):
        grad(loss, x, create_graph=True)
    loss = ops.linear_distillation(x, t.w, t.ref_x, t.ref_w, t.y)
    t.ref_w.mul_(2)
    with pytest.raises(RuntimeError, match="the teacher's head, which changed"):
        grad(loss, x, create_graph=True)


def test_a_teacher_and_features_from_inference_mode_are_taken():
    t = tensors()
    with torch.inference_mode():
        x, *teacher = t.x.clone(), t.ref_x.clone(), t.ref_w.clone()
    w = t.w.requires_grad_()
    right = grad(ops.linear_distillation(t.x, w, t.ref_x, t.ref_w, t.y), w)
    assert_all_close(grad(ops.linear_distillation(x, w, *teacher, t.y), w), right)
    assert_all_close(grad(ops.linear_distillation(t.x, w, *teacher, t.y), w, create_graph=True), right)


def test_distill_has_a_second_derivative():
    stock, fused, _ = pair()
    teacher, inputs, found = tiny("qwen2"), padded([11, 11]), []
    del inputs["attention_mask"]
    logprobs = [model(inputs["input_ids"]).logits[:, :-1].log_softmax(-1) for model in (stock, teacher)]
    losses = liger_dist.distill(fused, teacher, **inputs), ops.jsd(*logprobs, target=inputs["labels"][:, 1:])
    for model, loss in zip((fused, stock), losses, strict=True):
        weight = model.lm_head.weight
        found.append(grad(grad(loss, weight, create_graph=True)[0].square().sum(), weight))
    assert_all_close(*found, 1e-4)


def live_tensors():
    gc.collect()
    return {id(it): it for it in gc.get_objects() if type(it) is torch.Tensor}


def test_after_its_backward_a_kept_loss_holds_no_tensor(device):
    def step(name):
        function, inputs = bound(name, tensors(device))
        (loss := function(*inputs)).backward()
        for it in inputs:
            it.grad = None
        return loss, *inputs  # the graph holds its leaves

    before = live_tensors()
    kept = [it for name in OPS for it in step(name)]
    assert live_tensors().keys() - before.keys() == set(map(id, kept))


@pytest.mark.parametrize("name", CASES)
def test_nothing_depends_on_what_stands_at_masked_positions(device, name):
    def results(fill):
        function, inputs = bound(name, tensors(device, fill=fill))
        return (loss := function(*inputs)), *grad(loss, inputs)

    right = results(None)
    assert all(it.isfinite().all() and it.any() for it in right)
    for fill in (math.nan,) if os.environ.get("TRITON_INTERPRET") else (math.nan, math.inf, -math.inf, 0.0, 90.0):
        assert all(map(torch.equal, results(fill), right)), fill


def test_grpo_of_logits_leaves_alone_the_logits_that_the_caller_holds(device):
    t = tensors(device)
    logits = spare(t.z.requires_grad_())
    loss = triton_grpo_loss(logits, t.old, t.ref, t.ids, t.a, t.mask, reduce=True)[0]
    (logits.logsumexp(-1).sum() + loss).backward()
    assert torch.equal(logits, spare(t.z))
