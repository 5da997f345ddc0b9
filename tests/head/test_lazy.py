"""The logits that a training call returns, against the unpatched model's."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import liger_dist
from liger_dist.head.fused import FusedLoss
from liger_dist.head.lazy import Logits, reductions
from liger_dist.head.lazy.formula import projections
from liger_dist.layers.attention import documents
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._distillation_rows import DistillationRows
from liger_dist.patches.patch import patch_of
from scripts.sweep.meter import Meter
from tests.compare import assert_close
from tests.head import patterns
from tests.head.patterns import BUILT, FOLLOWED, READ_PADDING, is_lazy
from tests.support import batch, padded, pair, tiny, with_lora


def same_step(stock, fused, use, inputs, **keywords):
    """Returns the fused model's logits."""
    found = []
    for model in (stock, fused):
        model.zero_grad()
        output = model(**inputs, **keywords if model is fused else {})
        loss = use(output.logits, inputs["input_ids"].roll(-1, 1), patterns.counted(inputs))
        (loss if output.loss is None else loss + output.loss).backward()
        found.append((loss, {name: it.grad for name, it in model.named_parameters() if it.requires_grad}))
    assert_close(found[1][0], found[0][0], 1e-4)
    for name, right in found[0][1].items():
        assert_close(found[1][1][name], right, 2e-4, name)
    return output.logits


def padding_of(logits):
    return projections(logits.memory.formula)[0].origin.padding


def unlabelled(inputs):
    return {name: it for name, it in inputs.items() if name != "labels"}


@pytest.fixture(scope="module", params=["llama", "gemma2", "phi"])
def models(request):
    """Plain, with a softcap, and with a bias."""
    return pair(request.param)


@pytest.fixture
def fresh(models):
    """What the last test has done with the logits is forgotten."""
    patch = patch_of(models[1], FusedLoss)
    patch.uses = type(patch.uses)()
    return *models[:2], patch


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_usual_use_builds_nothing_and_learns_to_drop_the_padding(fresh, name):
    stock, fused, _ = fresh
    is_sdpa = stock.config._attn_implementation == "sdpa"  # eager attention reads the padding on the left
    inputs = unlabelled(padded([11, 4, 7], side="left" if "verl" in name and is_sdpa else "right"))
    for has_dropped in (False, name not in READ_PADDING):
        logits = same_step(stock, fused, FOLLOWED[name], inputs)
        padding = padding_of(logits)
        assert is_lazy(logits) and (padding is not None and padding.again is not None) == has_dropped
        del logits, padding
        gc.collect() if name == "compiled" else None


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_usual_use_beside_the_models_own_loss(fresh, name):
    assert is_lazy(same_step(*fresh[:2], FOLLOWED[name], padded([11, 4, 7])))


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("name", BUILT)
def test_any_other_use_gets_stocks_values_and_later_calls_build_them_at_once(fresh, name, labelled):
    inputs = padded([11, 4, 7]) if labelled else unlabelled(padded([11, 4, 7]))
    assert isinstance(same_step(*fresh[:2], BUILT[name], inputs), Logits)
    assert type(same_step(*fresh[:2], BUILT[name], inputs)) is torch.Tensor


@pytest.mark.parametrize("name", ["verl entropy", "openrlhf", "accuracy", "cross-entropy"])
def test_on_the_kernels(triton_device, name):
    stock, fused, _ = pair("gemma2", {"norm": False, "mlp": False, "rope": False}, device=triton_device)
    assert is_lazy(same_step(stock, fused, FOLLOWED[name], unlabelled(batch(device=triton_device))))


def test_a_triton_kernel_inside_an_autograd_function_reads_true_values(triton_device):
    stock, fused, _ = pair(options={"norm": False, "mlp": False, "rope": False}, device=triton_device)

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, target):
            ctx.save_for_backward(logits, target)
            return kernels("cross_entropy").rows(logits, target, None, None, **RowOptions().keywords())[0].clone()

        @staticmethod
        def backward(ctx, grad):
            logits, target = ctx.saved_tensors
            return (logits.softmax(1) - F.one_hot(target, logits.shape[1])) * grad[:, None], None

    def use(logits, target, mask):
        return Kernel.apply(logits.flatten(0, 1).div_(0.7), target.flatten()).mean()

    same_step(stock, fused, use, unlabelled(batch(device=triton_device)))


@pytest.mark.parametrize("name", ["mean", "orpo", "autograd function", "unmasked", "compiled"])
def test_a_reader_of_the_padding_who_comes_late_gets_a_second_run(fresh, name):
    stock, fused, patch = fresh
    inputs = unlabelled(padded([11, 4, 7]))
    same_step(stock, fused, FOLLOWED["gather"], inputs)
    compiled = torch.compile(patterns.entropy, backend="eager")
    uses = FOLLOWED | BUILT | {"compiled": lambda logits, target, mask: compiled(logits).sum()}
    assert padding_of(same_step(stock, fused, uses[name], inputs)).again is not None
    assert patch.uses.reads_padding


class Negated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, values: values.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def _written_through_a_view(values, mask, weight):
    values[0, :3].zero_()
    first = values[0]
    values *= 3
    return first.sum() + values.sum()


def _hooked(values, mask, weight):
    values = values * 2
    with torch.no_grad():
        values = values.contiguous()
    values.float().register_hook(lambda grad: 2 * grad + 0.1)
    values *= mask
    return values.sum()


def _read_after_arithmetic(values, mask, weight):
    ratio = (values + 4).exp()
    both = torch.minimum(ratio.square(), values.abs() / 4)
    return (both * mask).sum() + ratio.std() + both.sum() + sum(values.tolist()[1])


OF_EACH_TOKEN = {
    "written through a view": _written_through_a_view,
    "hooked": _hooked,
    "read after arithmetic": _read_after_arithmetic,
    "divisor": lambda values, mask, weight: (weight[0, :11] / values * mask).sum(),
    "read in C++": lambda values, mask, weight: torch.as_tensor(values, dtype=torch.float64).sum().float(),
    "autograd function": lambda values, mask, weight: Negated.apply(values).sum(),
    "own gradient": lambda values, mask, weight: (
        torch.autograd.grad(values.exp().sum(), values, retain_graph=True)[0] * values
    ).sum(),
}


@pytest.mark.parametrize("asked", [{}, {"skip_logits": True}], ids=["watched", "dropped"])
@pytest.mark.parametrize("name", OF_EACH_TOKEN)
def test_log_probabilities_are_stocks_whatever_is_done_with_them(fresh, name, asked):
    stock, fused, _ = fresh

    def use(logits, target, mask):
        weight = (fused if isinstance(logits, Logits) else stock).lm_head.weight
        return OF_EACH_TOKEN[name](patterns.picked(logits.log_softmax(-1), target), mask, weight)

    assert is_lazy(same_step(stock, fused, use, unlabelled(padded([11, 4, 7])), **asked))


def test_values_that_are_kept_for_an_epochs_metrics_keep_the_padding():
    (stock, fused, _), inputs, kept = pair(), unlabelled(padded([11, 4, 7])), []
    for _ in range(3):
        logits = fused(**inputs).logits
        kept.append(logits.argmax(-1))
        torch.optim.SGD(fused.parameters(), 0.0).step()
    assert torch.equal(torch.stack(kept), stock(**inputs).logits.argmax(-1).expand(3, -1, -1))


@pytest.mark.parametrize("how", ["in a checkpoint", "on embeddings"])
def test_a_call_that_shares_its_graph(how):
    inputs, found = unlabelled(padded([11, 4, 7])), []
    for model, asked in zip(pair()[:2], ({}, {"skip_logits": True}), strict=True):
        if how == "in a checkpoint":
            loss = checkpoint(lambda it: it(**inputs).logits.logsumexp(-1)[:, :4].sum(), model, use_reentrant=False)
        else:
            embedded = model.model.embed_tokens(inputs["input_ids"]).sin()
            loss = (
                model(inputs_embeds=embedded, attention_mask=inputs["attention_mask"], **asked)
                .logits.logsumexp(-1)
                .sum()
            )
        loss.backward()
        found.append(model.model.embed_tokens.weight.grad)
    assert_close(found[1], found[0], 1e-4)


@pytest.mark.parametrize("lazy_teacher", [False, True])
@pytest.mark.parametrize("name", patterns.DIVERGENCES)
def test_a_divergence_from_another_model(name, lazy_teacher, monkeypatch):
    (stock, fused, _), teachers = pair("gemma2"), pair("phi")[:2]
    inputs, calls = unlabelled(padded([11, 4, 7])), []
    monkeypatch.setattr(reductions, "DistillationRows", lambda *args: calls.append(1) or DistillationRows(*args))

    def use(logits, target, mask):
        ours = isinstance(logits, Logits)
        with torch.no_grad():
            taught = teachers[ours].eval()(**inputs, **{"skip_logits": lazy_teacher} if ours else {}).logits
        loss = patterns.DIVERGENCES[name](logits[:, :-1], taught[:, :-1], mask[:, :-1])
        assert is_lazy(taught) == (ours and lazy_teacher)
        return loss

    for _ in range(2):
        assert is_lazy(same_step(stock, fused, use, inputs))
    assert len(calls) == 2 * (lazy_teacher and "epsilon" not in name)


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_views_changes_and_reductions(seed):
    stock, fused, _ = pair(options={"norm": False, "mlp": False, "rope": False})
    steps = [
        lambda x: x[:, 1:],
        lambda x: x.flatten(0, -2)[None],
        lambda x: x.transpose(0, 1),
        lambda x: x.contiguous(),
        lambda x: x.double(),
        lambda x: x.div_(0.7),
        lambda x: x.mul_(torch.linspace(0.5, 2, x.shape[1])[:, None]),
        lambda x: x.detach(),
        lambda x: x[[0, 0]],
        lambda x: 3 * x.tanh(),
        lambda x: x.add_(1),
        lambda x: x.clone(),
        patterns.Reversed.apply,
    ]
    ends = [lambda x: x.logsumexp(-1), lambda x: x.softmax(-1).square().sum(-1), lambda x: x.mean(), lambda x: x.std()]

    def use(logits, target, mask):
        choice, seen = random.Random(seed).choice, [logits]
        for _ in range(5):
            step, x = choice(steps), choice(seen)
            # Autograd itself refuses some changes in place.
            is_safe = x.requires_grad and "Reversed" not in str([it.grad_fn.name() for it in seen if it.requires_grad])
            seen.append(step(x) if is_safe or step not in (steps[5], steps[6], steps[10]) else x)
        return sum(choice(ends)(x).sin().sum() for x in seen)

    same_step(stock, fused, use, padded([11, 4, 7]) if seed % 2 else unlabelled(batch()))


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
@pytest.mark.parametrize("labelled", [False, True])
def test_with_lora_through_from_pretrained(tmp_path, targets, labelled):
    peft = pytest.importorskip("peft")
    (model := tiny()).save_pretrained(tmp_path)
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(type(model).from_pretrained(tmp_path), config).train()
    liger_dist.apply(fused := copy.deepcopy(stock))
    inputs = padded([11, 4, 7]) if labelled else unlabelled(padded([11, 4, 7]))
    for name in ("verl entropy", "trl", "unmasked"):
        assert is_lazy(same_step(stock, fused, FOLLOWED[name], inputs))


@pytest.mark.parametrize("name", ["verl entropy", "trl", "orpo", "squared probabilities"])
def test_logits_never_exist_whole(name):
    fused = pair(options={"loss_scratch_mib": 0.5}, vocab_size=8192, hidden_size=16)[1]
    inputs = unlabelled(batch(rows=4, length=128))
    with Meter() as meter:
        FOLLOWED[name](fused(**inputs).logits, inputs["input_ids"], patterns.counted(inputs)).backward()
    assert meter.peak < 4 * 128 * 8192 * 4 / 3


@pytest.mark.parametrize("use", ["log-probabilities", "entropy", "divergence", "kernel"])
def test_under_accelerates_autocast_the_error_is_no_more_than_stocks(device, use):
    from accelerate.utils import convert_outputs_to_fp32

    stock, fused, _ = pair(options={"norm": False, "mlp": False, "rope": False}, device=device, vocab_size=256)
    teachers = pair("gemma2", {"norm": False, "mlp": False, "rope": False}, device=device, vocab_size=256)
    inputs, gradients = unlabelled(padded([11, 4, 7], device=device)), []
    mask, target = patterns.counted(inputs), inputs["input_ids"]
    uses = {
        "log-probabilities": lambda logits, _: (patterns.picked(logits, target) - logits.logsumexp(-1)) * mask,
        "entropy": lambda logits, _: patterns.entropy(logits)[mask],
        "divergence": lambda logits, taught: patterns.jensen_shannon(logits, taught, mask),
        "kernel": lambda logits, _: patterns.Squared.apply(logits) * mask,
    }
    for model, mixed in ((stock, False), (stock, True), (fused, True)):
        model.zero_grad()
        autocast = torch.autocast(torch.device(device).type, torch.bfloat16, mixed)
        asked = {"skip_logits": True} if model is fused else {}
        logits = convert_outputs_to_fp32(autocast(model))(**inputs, **asked).logits
        with torch.no_grad():
            taught = convert_outputs_to_fp32(autocast(teachers[model is fused]))(**inputs, **asked).logits
        uses[use](logits, taught).sum().backward()
        gradients.append(model.lm_head.weight.grad.clone())
    assert is_lazy(logits) == (use != "kernel") and logits.dtype == torch.float32
    assert (gradients[2] - gradients[0]).norm() < 1.5 * (gradients[1] - gradients[0]).norm()


@pytest.mark.parametrize("change", ["step", "write", "data"])
def test_a_value_that_would_come_from_newer_weights_is_refused(change):
    stock, fused, _ = pair()
    early, late = fused(**batch()), fused(**batch())
    early.loss.backward()
    assert_close(early.logits[0, 0, 0], stock(**batch()).logits[0, 0, 0])
    torch.optim.SGD(stock.parameters(), 0.1).step()
    assert torch.equal(late.logits.argmax(-1), early.logits.argmax(-1))
    if change == "step":
        torch.optim.SGD(fused.parameters(), 0.1).step()
    else:
        (fused.lm_head.weight.data if change == "data" else fused.lm_head.weight.detach()).mul_(2)
    assert_close(early.logits, stock(**batch()).logits)
    assert late.logits is not None and late.logits.shape == early.logits.shape
    for use in (lambda x: x.argmax(-1), torch.Tensor.tolist):
        with pytest.raises(RuntimeError, match="skip_logits=False"):
            use(late.logits)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_loss_that_is_kept_holds_nothing_of_the_logits(labelled):
    output = pair()[1](**padded([11, 4, 7]) if labelled else unlabelled(batch()))
    loss = output.logits[:, :3].logsumexp(-1).sum()
    origin = weakref.ref(projections(output.logits.memory.formula)[0].origin)
    gc.disable()
    try:
        loss.backward()
        del output
        assert origin() is None
    finally:
        gc.enable()


def test_without_labels_they_outlast_a_step_with_the_values_of_their_call():
    found = []
    for model in pair()[:2]:
        logits = model(**unlabelled(batch())).logits
        logits.logsumexp(-1).sum().backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        found.append(logits.detach().softmax(-1).square().sum(-1))
    assert_close(found[1], found[0])
    assert is_lazy(logits)


def test_their_data_can_be_replaced():
    def use(logits, target, mask):
        logits.data = logits.data / 2
        return logits.logsumexp(-1).sum()

    same_step(*pair()[:2], use, unlabelled(batch()))


def test_they_can_be_printed_copied_and_pickled():
    stock, fused, _ = pair()
    right = stock(**batch()).logits.detach()
    for use in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: torch.from_numpy(x.numpy())):
        assert_close(use(fused(**batch()).logits.detach()), right)
    assert f"{right[0, 0, 0]:.3f}"[:4] in repr(fused(**batch()).logits)
    with torch.inference_mode():
        assert_close(
            fused(**batch(), skip_logits=True).logits[:, 1:].reshape(-1).double(), right[:, 1:].flatten().double()
        )


def test_a_gradient_of_the_logits_is_true_or_refused():
    stock, fused, _ = pair()
    found = [model(**unlabelled(batch())).logits for model in (stock, fused)]
    for logits in found:
        logits.retain_grad()
        logits.logsumexp(-1).sum().backward()
    assert_close(found[1].grad, found[0].grad)
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        pair()[1](**batch()).logits.retain_grad()
    logits = pair()[1](**unlabelled(batch())).logits.float() * 2
    with pytest.raises(RuntimeError, match="skip_logits=False"):
        torch.autograd.grad(logits.logsumexp(-1).sum(), logits, allow_unused=True)


def test_a_second_derivative():
    stock, fused, _ = pair(options={"norm": False, "mlp": False, "rope": False}, attn_implementation="eager")

    def use(logits, target, mask):
        weight = (fused if isinstance(logits, Logits) else stock).lm_head.weight
        loss = FOLLOWED["trl"](logits, target, mask) + FOLLOWED["verl entropy"](logits, target, mask)
        return torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()

    assert is_lazy(same_step(stock, fused, use, unlabelled(batch())))


def test_evaluation_and_generation_get_real_logits():
    stock, fused, report = pair()
    ids = batch()["input_ids"]
    with torch.no_grad():
        assert type(fused(ids).logits) is torch.Tensor
    assert torch.equal(*(it.generate(ids, max_new_tokens=2, do_sample=False) for it in (stock, fused)))
    assert type(fused.eval()(ids).logits) is torch.Tensor and not report.notes


def attends_by_ranges(stock, fused, inputs, monkeypatch):
    """In a step that trains on the padding too, once that is known to be read."""
    patterns_seen, attend = [], documents.attend
    same_step(stock, fused, FOLLOWED["unmasked"], inputs := unlabelled(inputs))
    monkeypatch.setattr(documents, "attend", lambda *args: patterns_seen.append(args[4]) or attend(*args))
    same_step(stock, fused, FOLLOWED["unmasked"], inputs)
    return any(it.own_ranges is not None for it in patterns_seen)


@pytest.mark.parametrize(
    ("kind", "settings", "lengths", "side", "expected"),
    [
        ("llama", {}, [4, 11, 1], "right", True),
        ("llama", {}, [7], "right", True),
        ("phi", {}, [11, 4, 7], "right", True),
        (
            "gemma3_text",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3},
            [11, 2],
            "right",
            True,
        ),
        ("gemma4_text", {}, [11, 2, 7], "right", True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [11, 4, 7], "right", True),
        ("mistral", {"sliding_window": 3}, [11, 4, 7], "right", False),
        ("llama", {}, [11, 4, 7], "left", False),
        ("llama", {}, [11, 0, 7], "right", False),
    ],
)
def test_kept_padding_on_the_right_needs_no_dense_mask(kind, settings, lengths, side, expected, monkeypatch):
    stock, fused, _ = pair(kind, **settings)
    assert attends_by_ranges(stock, fused, padded(lengths, side=side), monkeypatch) == expected


def test_kept_padding_on_the_kernel_with_lora_and_checkpointing(triton_device, monkeypatch):
    """Whole tiles of keys are seen by no query, the last ones among them."""
    stock, fused = (with_lora(tiny(max_position_embeddings=512)).to(triton_device) for _ in range(2))
    fused.gradient_checkpointing_enable()
    liger_dist.apply(fused, {"norm": False, "mlp": False, "rope": False})
    assert attends_by_ranges(stock, fused, padded([9, 5], 260, device=triton_device), monkeypatch)


JAGGED = {
    "rows": lambda it, logits: torch.cat(it.unbind()).logsumexp(-1).sum(),
    "values": lambda it, logits: it.values().logsumexp(-1).sum(),
    "softmax": lambda it, logits: torch.cat(it.contiguous().softmax(-1).unbind()).square().sum(),
    "changed in place": lambda it, logits: (logits.div_(2), torch.cat(it.unbind()))[1].logsumexp(-1).sum(),
    "detached": lambda it, logits: torch.cat(it.detach().unbind()).logsumexp(-1).mean() * logits.mean(),
}


@pytest.mark.parametrize("lengths", [[11, 11], [11, 4]])
@pytest.mark.parametrize("name", JAGGED)
def test_a_jagged_view_of_them(name, lengths):
    def use(logits, target, mask):
        return JAGGED[name](torch.nested.narrow(logits, 1, 0, torch.tensor(lengths), layout=torch.jagged), logits)

    assert is_lazy(same_step(*pair()[:2], use, unlabelled(padded(lengths)))) or name == "softmax"
