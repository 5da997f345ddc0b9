"""Liger's losses and their functions against float64 formulas, on both paths."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_dist import losses
from liger_dist.compat import chunked_loss
from liger_dist.compat import ops as functions
from liger_dist.compat import transformers as liger
from liger_dist.compat.chunked_loss import functional as chunked
from liger_dist.compat.transformers import functional as fn
from tests.compare import assert_close
from tests.ops.layers import DTYPES, check, randn
from tests.ops.test_distillation import of_logits
from tests.support import Counted

V = 50


def labels(shape, device):
    """Every row has some that are ignored, and some that count."""
    ids = torch.randint(V, shape)
    ids[..., 0], ids.view(-1)[2] = -100, -100
    return ids.to(device)


def head(shape, device, dtype=torch.float32, vocabulary=V):
    return (
        randn((*shape, 16), device, dtype),
        randn((vocabulary, 16), device, dtype) / 4,
        randn((vocabulary,), device, dtype),
    )


def picked(logits, ids):
    return -F.cross_entropy(logits.movedim(-1, 1), ids, reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_gives_ligers_types(device, reduction):
    (x, w, _), target = head((9,), device, torch.bfloat16), labels((9,), device)
    options = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
    options |= {"lse_square_scale": 0.1, "reduction": reduction}
    logits, counted = x @ w.T, target != -100
    target[1] = logits[1].argmax()
    z = 0.1 * logits.double().logsumexp(1) ** 2 * counted
    reduce = (lambda it: it[counted].mean()) if reduction == "mean" else (lambda it: it)
    outputs = {
        (torch.bfloat16, torch.bfloat16): fn.liger_cross_entropy(logits, target, **options),
        (torch.float32, torch.bfloat16): fn.liger_fused_linear_cross_entropy(x, w, target, **options),
        (torch.float32, torch.float32): fn.liger_cross_entropy(logits, target, loss_dtype=torch.float32, **options),
    }
    for dtypes, output in outputs.items():
        assert isinstance(output, fn.CrossEntropyOutput) and (output.loss.dtype, output.z_loss.dtype) == dtypes
        assert torch.equal(output.predicted_tokens, logits.argmax(1).where(counted, -1))
        assert_close(output.token_accuracy, reduce((logits.argmax(1) == target).double()))
        assert_close(output.z_loss, reduce(z), 8e-3)
        assert_close(output.loss, reduce(z - picked(logits.double(), target)), 8e-3)
    assert fn.liger_cross_entropy(logits, target, loss_dtype=torch.float32).dtype == torch.float32


def test_cross_entropy_in_place(device):
    leaf, target, seen = randn((9, V), device).requires_grad_(), labels((9,), device), []
    logits = leaf * 1
    logits.register_hook(lambda grad: seen.append(grad.data_ptr()))
    loss = fn.liger_cross_entropy(logits, target, in_place=True)
    loss.backward(retain_graph=True)
    assert torch.equal(logits, leaf)
    loss.backward()
    assert seen[1] == logits.data_ptr()
    assert_close(leaf.grad, 2 * torch.autograd.grad(F.cross_entropy(leaf.double(), target), leaf)[0])


@pytest.mark.parametrize("caught", [ValueError, AssertionError])
def test_a_label_out_of_range_raises_what_either_librarys_users_catch(caught):
    with pytest.raises(caught, match=r"out of bounds.*resize the embeddings"):
        fn.liger_fused_linear_cross_entropy(*head((2,), "cpu")[:2], torch.tensor([0, V]))


@DTYPES
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
def test_divergences(device, dtype, reduction):
    (p, q), target = randn((2, 9, V), device).softmax(-1).to(dtype), labels((9,), device)
    counted = (target != -100)[:, None]

    def reduced(terms, rows):
        return (
            terms if reduction == "none" else terms.sum() / {"batchmean": rows, "mean": rows * V, "sum": 1}[reduction]
        )

    (tvd,) = check(
        lambda p: fn.liger_tvd(p, q, target, reduction), lambda p: reduced((p - q).abs() / 2 * counted, 7), p
    )
    op = partial(fn.liger_kl_div, target=q, reduction=reduction, eps=0.01)
    (kl,) = check(op, lambda x: reduced(q * (q.double().clamp(min=0.01).log() - x), 9), p.log())
    assert tvd.dtype == kl.dtype == torch.float32
    assert fn.liger_jsd(p.log(), q.log()).dtype == dtype


@pytest.mark.parametrize("width", [V, 17000])
def test_a_probability_that_rounds_to_one_keeps_its_gradient(triton_device, width):
    (logits, teacher), target = randn((2, 1, width), triton_device), torch.tensor([3], device=triton_device)
    logits[0, 3], teacher[0, 3] = logits.logsumexp(1) + 18, teacher.logsumexp(1) + 20

    def both(z):
        return -picked(z, target), (z.softmax(1) - teacher.double().softmax(1)).abs().sum(1) / 2

    check(lambda z: liger.LigerFusedCETVDLoss()(z, teacher, target), both, logits)
    check(lambda z: fn.liger_cross_entropy(z, target), lambda z: F.cross_entropy(z, target), logits)
    check(fn.liger_softmax, lambda z: z.softmax(1), logits)


def test_the_total_variation_has_a_second_backward(device):
    p, q = randn((3, V), device).requires_grad_(), randn((3, V), device)
    loss = liger.LigerTVDLoss("sum")(p, q)
    for factor in (3, 5):
        assert_close(torch.autograd.grad(factor * loss, p, retain_graph=True)[0], factor / 2 * (p - q).sign())


@DTYPES
@pytest.mark.parametrize("width", [V, 9000])
def test_cross_entropy_with_total_variation(device, dtype, width):
    (student, teacher), target = randn((2, 4, width), device, dtype), labels((4,), device)
    teacher[1, :3] = -torch.inf

    def formula(z):
        return -picked(z, target), (z.softmax(1) - teacher.double().softmax(1)).abs().sum(1) / 2 * (target != -100)

    check(lambda z: liger.LigerFusedCETVDLoss()(z, teacher, target), formula, student)
    assert not liger.LigerFusedCETVDLoss()(student, student, target)[1].any()


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("batchmean", torch.float32), ("mean", torch.float32), ("sum", torch.bfloat16)]
)
@pytest.mark.parametrize("labelled", [False, True])
def test_linear_kl(device, reduction, dtype, labelled):
    q, target = randn((9, V), device).relu() / 15, labels((9,), device) if labelled else None
    rows = slice(None) if target is None else target != -100

    def formula(x, w):
        terms = (q * (q.double().clamp(min=0.01).log() - (x @ w.T / 2).log_softmax(1)))[rows]
        return terms.sum() / {"batchmean": len(terms), "mean": terms.numel(), "sum": 1}[reduction]

    options = q, target, reduction, -100, 2.0, 0.01, torch.float32
    check(lambda x, w: fn.liger_fused_linear_kl_div(x, w, *options), formula, *head((9,), device, dtype)[:2])


@pytest.mark.parametrize("kind", ["jsd", "cosine"])
@pytest.mark.parametrize(
    ("hard", "wider", "dtype"), [(0.3, 7, torch.float32), (0.0, 0, torch.float32), (0.3, 0, torch.bfloat16)]
)
def test_distillation_with_its_terms_apart(device, kind, hard, wider, dtype):
    teacher, target = head((9,), device, dtype, V + wider), labels((9,), device)
    theirs = F.linear(*(it.double() for it in teacher))

    def formula(*student):
        own = F.pad(logits := F.linear(*student), (0, wider))
        cosine = 0.4 * (1 - F.cosine_similarity(own, theirs))[target != -100].mean()
        soft, nll = (
            of_logits(own, theirs, target, 0.4, 2.0) if kind == "jsd" else cosine,
            F.cross_entropy(logits, target),
        )
        return 0.9 * soft + hard * nll, soft.detach(), nll.detach()

    def op(x, w, b):
        settings = hard, 0.9, 0.4, -100, 2.0, True, 3, True
        return getattr(chunked, f"liger_fused_linear_{kind}")(x, w, *teacher[:2], target, b, teacher[2], *settings)

    check(op, formula, *head((9,), device, dtype))


@pytest.mark.parametrize(
    ("centre", "correction"),
    [
        (True, None),
        (False, liger.ISCorrection(0.7, 1.5)),
        (True, liger.ISCorrection(high=1.2, outside="clamp")),
        (True, liger.ISCorrection(0.8, 1.2, sign="ppo")),
    ],
    ids=str,
)
def test_score_centering(device, centre, correction):
    tensors, mask, advantages = (
        head((2, 5), device),
        labels((2, 5), device) != -100,
        torch.tensor([1.0, -0.7], device=device),
    )
    log_q = (F.linear(*tensors) / 0.8 + randn((2, 5, V), device) / 2).log_softmax(-1)
    top, ids = log_q.topk(4), log_q.topk(7).indices.gather(-1, torch.randint(7, (2, 5, 1), device=device))
    in_head = torch.zeros_like(log_q).scatter(-1, top.indices, 1) > 0

    def weight(r):
        if correction is None:
            return torch.ones_like(r)
        low, high, outside, sign = correction
        within = (r >= low) & (r <= high)
        if sign == "ppo":
            within = torch.where(advantages[:, None, None] >= 0, r <= high, (r >= low) & (r <= 3))
        return r.where(within, r.clamp(low, high) * (outside == "clamp"))

    def formula(*student):
        """Over the whole vocabulary, with the sampler's tail in proportion to the policy's."""
        log_p = (F.linear(*student) / 0.8).log_softmax(-1)
        p, q = log_p.detach().exp(), log_q.double().exp()
        modelled = q.where(in_head, p * (1 - (q * in_head).sum(-1, True)) / (p * ~in_head).sum(-1, True))
        sampled = weight(p / q).gather(-1, ids)[..., 0]
        score = sampled * log_p.gather(-1, ids)[..., 0] - centre * (modelled * weight(p / modelled) * log_p).sum(-1)
        metrics = -(p * p.log()).sum(-1), (modelled * (modelled / p).log()).sum(-1), (sampled == 0).double()
        return -(advantages[:, None] * score)[mask].sum() / 11, *(it[mask].mean() for it in metrics)

    def op(x, w, b):
        sampled = ids[..., 0], mask, advantages, log_q.gather(-1, ids)[..., 0], top.indices, top.values
        loss, metrics = fn.liger_fused_linear_score_centering(x, w, *sampled, b, centre, correction, 0.8, 1e-6, 11, 3)
        return loss, metrics["entropy"], metrics["kl_head"], metrics["frac_masked"]

    check(op, formula, *tensors)


def log_sigmoid(x):
    return x.sigmoid().log()


# Of beta times each log-ratio, with beta = 0.3, label_smoothing = 0.1 and discopop_tau = 0.5.
DPO = {
    "sigmoid": lambda a, b: -log_sigmoid(a - b),
    "hinge": lambda a, b: (1 - a + b).relu(),
    "robust": lambda a, b: (0.1 * log_sigmoid(b - a) - 0.9 * log_sigmoid(a - b)) / 0.8,
    "exo_pair": lambda a, b: (p := (a - b).sigmoid()) * (p / 0.9).log() + (1 - p) * ((1 - p) / 0.1).log(),
    "nca_pair": lambda a, b: -log_sigmoid(a) - log_sigmoid(-a) / 2 - log_sigmoid(-b) / 2,
    "bco_pair": lambda a, b: -log_sigmoid(a) - log_sigmoid(-b),
    "sppo_hard": lambda a, b: ((a - 0.5) ** 2 + (b + 0.5) ** 2) / 0.09,
    "apo_zero": lambda a, b: 1 - a.sigmoid() + b.sigmoid(),
    "apo_down": lambda a, b: a.sigmoid() + 1 - (a - b).sigmoid(),
    "discopop": lambda a, b: torch.lerp(-log_sigmoid(a - b), (b - a).exp(), ((a - b) / 0.5).sigmoid()),
}


@pytest.mark.parametrize("kind", DPO)
def test_dpo_loss_types(kind):
    tensors, reference, target = head((4, 5), "cpu"), head((4, 5), "cpu"), labels((4, 5), "cpu")
    theirs, smoothing = picked(F.linear(*reference).double(), target), 0.1 * (kind in ("robust", "exo_pair"))
    options = {"beta": 0.3, "label_smoothing": smoothing, "discopop_tau": 0.5}

    def formula(*student):
        return DPO[kind](*(0.3 * (picked(F.linear(*student), target) - theirs).sum(1)).chunk(2)).mean()

    def native(*student):
        return losses.dpo(picked(F.linear(*student), target), theirs.float(), target != -100, kind=kind, **options)[0]

    check(
        lambda x, w, b: chunked.liger_fused_linear_dpo(x, w, target, b, *reference, loss_type=kind, **options)[0],
        formula,
        *tensors,
    )
    check(native, formula, *tensors)


def test_the_other_preference_functions():
    tensors, target, other = head((4, 5), "cpu"), labels((4, 5), "cpu"), torch.randint(V, (4, 5))
    good = torch.tensor([True, False, False, True])

    def formulas(*student):
        logits = F.linear(*student)
        sums = picked(logits, target).sum(1)
        means, nll = sums / (target != -100).sum(1), F.cross_entropy(logits[:2].mT, target[:2])

        def logistic(scores, margin=0.0, flipped=0.0):
            lead = scores[:2] - scores[2:] - margin
            return -((1 - flipped) * log_sigmoid(lead) + flipped * log_sigmoid(-lead)).mean()

        orpo = 0.1 * logistic(means.exp().logit()) + F.cross_entropy(logits[:2].mT, other[:2])
        kto = (1 - (0.1 * sums * (2 * good - 1)).sigmoid()).mean()
        return orpo, logistic(0.1 * sums, 0, 0.7) + 0.5 * nll, logistic(0.1 * means, 0.5, 0.2), kto

    def ops(x, w, b):
        return (
            chunked.liger_fused_linear_orpo(x, w, target, b, nll_target=other)[0],
            chunked.liger_fused_linear_cpo(x, w, target, b, alpha=0.5, label_smoothing=0.7)[0],
            chunked.liger_fused_linear_simpo(x, w, target, b, label_smoothing=0.2)[0],
            chunked.liger_fused_linear_kto(x, w, target, good, b, use_ref_model=False)[0],
        )

    check(ops, formulas, *tensors)


def test_an_argument_with_no_effect_is_a_warning():
    (x, w, b), target = head((4, 5), "cpu"), labels((4, 5), "cpu")
    with pytest.warns(UserWarning, match="has no effect"):
        found = chunked_loss.LigerFusedLinearDPOLoss(use_ref_model=False, label_smoothing=0.1)(w, x, target, b, x, w)
    assert found[0] == chunked_loss.LigerFusedLinearDPOLoss(use_ref_model=False)(w, x, target, b)[0]


def policy_gradient(kind, level, logprobs, old, reference, advantages, mask, sampler, delta):
    """With epsilon 0.2 and 0.3, beta 0.1 with the bias correction, and 7 as the longest completion."""
    gap, a, lengths = logprobs - old, advantages[:, None].double(), mask.sum(1, keepdim=True)
    r = (gap if level == "token" else (gap * mask).sum(1, keepdim=True) / lengths).exp()
    gain = torch.minimum(r.clamp(max=delta or math.inf) * a, r.clamp(0.8, 1.3) * a) * sampler
    if kind == "cispo":
        gain = r.detach().clamp(max=0.3) * a * logprobs * sampler
    elif kind == "sapo":
        gain = ((t := (1.5 - 0.5 * a.sign())) * (r - 1)).sigmoid() * 4 / t * a * sampler
    elif kind == "vespo":
        w = (gap.detach() * mask + sampler.log()).sum(1, keepdim=True).exp()
        gain = torch.where(a >= 0, w**1.5 * (3 * (1 - w)).exp(), w**3 * (0.5 * (1 - w)).exp()) * a * logprobs
    costs = 0.1 * r * ((reference - logprobs).exp() - (reference - logprobs) - 1) - gain
    if kind == "luspo":
        return (costs * mask).sum(1).mean()
    return (
        costs * mask / {"grpo": 4 * lengths, "sapo": 4 * lengths, "bnpo": mask.sum(), "dr_grpo": 28}.get(kind, 9)
    ).sum()


CLIPPED = [(kind, level) for kind in ("grpo", "bnpo", "dr_grpo", "dapo", "luspo") for level in ("token", "sequence")]


@pytest.mark.parametrize(("kind", "level"), [*CLIPPED, ("cispo", "token"), ("sapo", "token"), ("vespo", "token")])
def test_grpo_loss_types(kind, level):
    tensors, ids, mask = head((4, 5), "cpu"), torch.randint(V, (4, 5)), labels((4, 5), "cpu") != -100
    old, reference = picked(F.linear(*tensors) / 0.8, ids) + torch.randn(2, 4, 5) / 2
    advantages, sampler = torch.tensor([1.0, -2.0, 0.5, -0.3]), (torch.randn(4, 5) / 4 * mask).exp()
    delta = 1.4 if (kind, level) in CLIPPED else None
    options = {"loss_type": kind, "importance_sampling_level": level, "beta": 0.1, "temperature": 0.8, "delta": delta}
    options |= {"max_completion_length": 7, "num_items_in_batch": 9, "vllm_is_ratio": sampler}
    options |= {
        "sapo_temperature_neg": 2.0,
        "vespo_k_pos": 1.5,
        "vespo_lambda_neg": 0.5,
        "use_bias_correction_kl": True,
    }

    def formula(*student):
        logprobs = picked(F.linear(*student) / 0.8, ids)
        return policy_gradient(kind, level, logprobs, old, reference, advantages, mask, sampler, delta)

    def fused(x, w, b):
        return chunked.liger_fused_linear_grpo(
            x, w, ids, mask, advantages, b, reference, old, epsilon_high=0.3, **options
        )[0]

    def of_logits(*student):
        logits = F.pad(F.linear(*student), (0, 0, 0, 1))
        return liger.triton_grpo_loss(
            logits, old, reference, ids, advantages, mask, eps_high=0.3, reduce=True, **options
        )[0]

    def native(*student):
        settings = {"old": old, "reference": reference, "beta": 0.1, "epsilon_high": 0.3, "weighted_kl": True}
        settings |= {"sampler_ratio": sampler, "delta": delta, "divide_by": "sequence" if kind == "sapo" else 9}
        settings |= {"sapo_temperature": (1, 2), "vespo_k": (1.5, 3), "vespo_lambda": (3, 0.5)}
        logprobs = picked(F.linear(*student) / 0.8, ids)
        return losses.grpo(logprobs, advantages, mask, kind="clip" if delta else kind, **settings)[0]

    check(fused, formula, *tensors)
    check(of_logits, formula, *tensors)
    if level == "token" and kind in ("dapo", "cispo", "sapo", "vespo"):
        check(native, formula, *tensors)


@pytest.mark.parametrize("seed", range(16))
def test_grpo_of_logits_in_one_kernel_equals_the_formulas(triton_device, seed):
    shape, on = (3, 5), [seed >> bit & 1 for bit in range(4)]
    logits, ids = randn((3, 6, V), triton_device).requires_grad_(), torch.randint(V, shape, device=triton_device)
    own = picked(logits[:, :-1].detach() / 0.9, ids)
    old, reference = (own + torch.randn_like(own) * size for size in (0.5, 1e-5 if seed == 7 else 0.5))
    mask = labels(shape, triton_device) != -100 if on[0] else None
    advantages = torch.randn(shape[: 1 + on[1]], device=triton_device)
    options = {"beta": 0.1 * on[2], "delta": 1.6 if on[3] else None, "use_bias_correction_kl": seed % 3 == 0}
    options |= {"loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")[seed % 5], "inplace": False}

    def results(logits, reduce):
        given = old if seed % 7 else None, reference, ids, advantages, mask
        loss, *more = liger.triton_grpo_loss(logits, *given, reduce=reduce, **options)
        more = more[0] if reduce else [it for it in more if it is not None]
        return loss, *torch.autograd.grad(loss.sin().sum(), logits), *more

    for reduce in (False, True):
        for found, right in zip(results(logits, reduce), results(logits.double(), reduce), strict=True):
            assert_close(found, right, 1e-4) if right.abs().max() > 1e-8 else assert_close(found, 0 * right, 1e-8)


def test_the_fused_cross_entropy_has_ligers_scratch_and_sums_in_the_weights_type(device, monkeypatch):
    monkeypatch.setattr("liger_dist.compat._losses._LEAST_MIB", 0)
    (x, w, _), target = head((64,), device, torch.bfloat16, 128), labels((64,), device)
    with Counted(torch.ops.aten.addmm_, rows=128) as chunks:
        check(
            lambda x, w: fn.liger_fused_linear_cross_entropy(x, w, target),
            lambda x, w: F.cross_entropy(x @ w.T, target),
            *(x, w),
        )
    assert chunks.calls >= 64 // 8


def test_luspo_does_not_depend_on_how_far_rows_are_padded():
    (x, w, _), mask, advantages = head((4, 5), "cpu"), labels((4, 5), "cpu") != -100, torch.randn(4)
    found, _ = chunked.liger_fused_linear_grpo(x, w, mask.long(), mask, advantages, beta=0.0, loss_type="luspo")
    assert_close(found, -(advantages * mask.sum(1)).mean())


def test_pytorchs_deprecated_reductions_are_read():
    logits, target = torch.randn(5, V), torch.randint(V, (5,))
    assert_close(
        fn.liger_cross_entropy(logits, target, reduce=False), F.cross_entropy(logits, target, reduction="none")
    )
    given = logits, logits.softmax(1)
    assert_close(fn.liger_kl_div(*given, size_average=False), F.kl_div(*given, reduction="sum"))


@pytest.mark.parametrize("selected", [(3,), (6, 3)])
def test_scaled_cross_entropy(device, selected):
    (x, w, _), target, ids = head((6,), device), labels((6,), device), torch.randint(V, selected, device=device)
    function = functions.LigerFusedLinearScaledCrossEntropyFunction.apply

    def fused(x, w):
        return torch.column_stack(function(x, w, target, 0.7, -100, 1, True, ids))

    def formula(x, w):
        logprobs = (x @ w.T / 0.7).log_softmax(1)
        own = F.nll_loss(logprobs, target, reduction="none"), -(logprobs.exp() * logprobs).sum(1)
        return torch.column_stack((*own, logprobs.gather(1, ids.expand(6, 3)))) * (target != -100)[:, None]

    check(fused, formula, x, w)
    assert_close(function(x, w, target, 0.7), formula(x, w)[:, 0])
