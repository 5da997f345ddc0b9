"""The adapters against plain PyTorch and against Liger."""

import copy
import importlib
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_dist import compat
from tests.compare import assert_close
from tests.ops.test_distillation import of_logits

CONFIG = SimpleNamespace(hidden_size=16, intermediate_size=24, hidden_act="silu")


def tensors(device="cpu"):
    x, ref_x = torch.randn(2, 4, 5, 16, device=device)
    w, ref_w = 0.3 * torch.randn(2, 50, 16, device=device)
    b, ref_b = torch.randn(2, 50, device=device)
    ids = torch.randint(50, (4, 5), device=device)
    mask = torch.arange(5, device=device) >= torch.tensor([[1], [3], [0], [2]], device=device)
    x, w, b = (t.clone().requires_grad_() for t in (x, w, b))
    t = SimpleNamespace(
        x=x, w=w, b=b, ref=(ref_x, ref_w, ref_b), ids=ids, mask=mask, target=ids.masked_fill(~mask, -100)
    )
    t.logits, t.ref_logits = F.linear(x, w, b), F.linear(*t.ref)
    t.good, t.advantages = ids[:, 0] % 2 == 0, torch.randn(4, device=device)
    t.logprobs, t.ref_logprobs = (-F.cross_entropy(z.mT, t.target, reduction="none") for z in (t.logits, t.ref_logits))
    t.old = t.logprobs.detach() + 0.3 * torch.randn(4, 5, device=device)
    return t


def assert_same(found, right, t, tolerance=1e-5):
    assert_close(found, right, tolerance)
    grads = (torch.autograd.grad(v.sum(), (t.x, t.w), retain_graph=True) for v in (found, right))
    for ours, theirs in zip(*grads, strict=True):
        assert_close(ours, theirs, tolerance)


def test_cross_entropy_modules():
    t, classes = tensors(), torch.rand(50)
    logits, target = t.logits.flatten(0, 1), t.target.flatten()
    right = F.cross_entropy(5 * torch.tanh(logits / 5), target, classes, label_smoothing=0.1, reduction="sum")
    settings = classes, -100, 0.0, 0.1, "sum", 5.0
    assert_same(compat.LigerCrossEntropyLoss(*settings)(logits, target), right, t)
    fused = pickle.loads(pickle.dumps(compat.LigerFusedLinearCrossEntropyLoss(*settings, accum_dtype=torch.float32)))
    assert_same(fused(t.w, t.x.flatten(0, 1), target, t.b), right, t)

    counted, options = target != -100, {"lse_square_scale": 0.1, "return_z_loss": True, "return_token_accuracy": True}
    output = compat.LigerFusedLinearCrossEntropyLoss(**options)(t.w, t.x, t.target, t.b)
    assert_close(output.z_loss, 0.1 * logits[counted].logsumexp(1).square().mean())
    assert_close(output.loss - output.z_loss, F.cross_entropy(logits, target))
    assert output.token_accuracy == (logits.argmax(1) == target)[counted].float().mean()


def test_divergence_modules():
    t = tensors()
    log_q, log_p = t.logits.log_softmax(-1), t.ref_logits.log_softmax(-1)
    assert_same(compat.LigerJSD(0.2)(log_q, log_p, t.target), of_logits(t.logits, t.ref_logits, t.target, 0.2), t)
    kl = compat.LigerKLDIVLoss(reduction="batchmean")
    assert_same(kl(log_q, log_p.exp()), F.kl_div(log_q, log_p.exp(), reduction="batchmean"), t)
    plain = t.x @ t.w.T, t.ref[0] @ t.ref[1].T
    for labels, target in ((None, t.ids), (t.target, t.target)):
        found = compat.LigerFusedLinearJSD(0.2, -100, 2.0)(t.x, t.w, *t.ref[:2], labels)
        assert_same(found, of_logits(*plain, target, 0.2, 2.0), t)
    found = compat.LigerFusedLinearJSDLoss(0.5, 1.5, 0.2, chunk_size=3)(t.x, t.w, *t.ref[:2], t.target, t.b, t.ref[2])
    assert_same(found, 2 * of_logits(t.logits, t.ref_logits, t.target, 0.2, hard_weight=0.25), t)


def test_preference_modules():
    t = tensors()
    sums, means = t.logprobs.sum(1), t.logprobs.sum(1) / t.mask.sum(1)
    ratios, nll = sums - t.ref_logprobs.sum(1), -sums[:2].sum() / t.mask[:2].sum()

    def logistic(scores, margin=0):
        return -F.logsigmoid(scores[:2] - scores[2:] - margin).mean()

    loss, outputs = compat.LigerFusedLinearDPOLoss(-100, 0.3, 0.5, True)(t.w, t.x, t.target, t.b, *t.ref)
    assert_same(loss, logistic(0.3 * ratios) + 0.5 * nll, t)
    right = sums[:2], sums[2:], t.logits[:2].mean(), t.logits[2:].mean(), nll, 0.3 * ratios[:2], 0.3 * ratios[2:]
    for found, value in zip(outputs, right, strict=True):
        assert_close(found, value)
    assert_same(compat.LigerFusedLinearCPOLoss()(t.w, t.x, t.target, t.b)[0], logistic(0.1 * sums) + nll, t)
    assert_same(compat.LigerFusedLinearSimPOLoss()(t.w, t.x, t.target, t.b)[0], logistic(0.1 * means, 0.5) + nll, t)
    right = 0.1 * logistic(means.exp().logit()) + F.cross_entropy(t.logits[:2].mT, t.ids[:2])
    assert_same(compat.LigerFusedLinearORPOLoss(chunk_size=1)(t.w, t.x, t.target, t.b, t.ids)[0], right, t)
    loss, _ = compat.LigerFusedLinearKTOLoss(use_ref_model=True)(t.x, t.w, t.target, t.b, t.good, *t.ref, -0.5)
    assert_same(loss, torch.sigmoid(0.1 * (ratios + 0.5) * (1 - 2 * t.good.int())).mean(), t)
    loss, (kl, clipped) = compat.LigerFusedLinearGRPOLoss()(
        t.x, t.w, t.ids, t.mask, t.advantages, t.b, None, None, *t.ref
    )
    gap = t.ref_logprobs - t.logprobs
    gain = (t.logprobs - t.logprobs.detach()).exp() * t.advantages[:, None]
    assert_same(loss, (0.04 * (gap.exp() - gap - 1) - gain)[t.mask].mean(), t)
    assert_close(kl, (gap.exp() - gap - 1)[t.mask].mean())
    assert clipped == 0


def randomised(module):
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def gated(m, x, activation):
    return m.down_proj(activation(m.gate_proj(x)) * m.up_proj(x))


LAYERS = [
    ("LigerRMSNorm", (16, 0.1), lambda m, x: F.rms_norm(x, (16,), m.weight, 0.1)),
    ("LigerRMSNorm", (16, 0.1, 1.0, "gemma", "zeros", False), lambda m, x: F.rms_norm(x, (16,), 1 + m.weight, 0.1)),
    ("LigerLayerNorm", (16, 0.1), lambda m, x: F.layer_norm(x, (16,), m.weight, m.bias, 0.1)),
    ("LigerGroupNorm", (6, 2, 0.1), lambda m, x: F.group_norm(x, 2, m.weight, m.bias, 0.1)),
    ("LigerDyT", (16,), lambda m, x: m.gamma * torch.tanh(m.alpha * x) + m.beta),
    ("LigerSwiGLUMLP", (CONFIG,), lambda m, x: gated(m, x, F.silu)),
    ("LigerGEGLUMLP", (CONFIG,), lambda m, x: gated(m, x, lambda z: F.gelu(z, approximate="tanh"))),
    (
        "LigerPhi3SwiGLUMLP",
        (CONFIG,),
        lambda m, x: m.down_proj(F.silu((z := m.gate_up_proj(x))[..., :24]) * z[..., 24:]),
    ),
]


@pytest.mark.parametrize(("name", "arguments", "formula"), LAYERS)
def test_layers(name, arguments, formula):
    module, x = copy.deepcopy(randomised(getattr(compat, name)(*arguments))), torch.randn(2, 6, 16)
    assert_close(module(x), formula(module, x))


def test_add_and_norm():
    module, (x, residual) = randomised(compat.LigerFusedAddRMSNorm(16, 0.1)), torch.randn(2, 3, 16)
    normed, total = module(x, residual)
    assert_close(total, x + residual)
    assert_close(normed, F.rms_norm(x + residual, (16,), module.weight, 0.1))


def test_rotary_function():
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    (q, k), angles = torch.randn(2, 2, 3, 5, 8), torch.randn(1, 5, 4)
    cos, sin = angles.cos(), angles.sin()
    right = torch.cat(apply_rotary_pos_emb(q, k, cos.tile(2), sin.tile(2)))
    assert_close(torch.cat(compat.liger_rotary_pos_emb(q, k, cos.tile(2), sin.tile(2))), right)
    assert_close(torch.cat(compat.liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=8)), right)


def test_a_reference_is_not_assumed():
    t = tensors()
    with pytest.raises(ValueError, match="needs ref_input"):
        compat.LigerFusedLinearDPOLoss()(t.w, t.x, t.target)


def taught_without_biases(t):
    return t.x, t.w, *t.ref[:2], t.target


# By name: the two modules that pickles give as its home, and a call.
COMMON, CHUNKED = ("_losses", "transformers._losses"), ("_preference", "chunked_loss._losses")
STORED = {
    "LigerCrossEntropyLoss": (COMMON, lambda t: (t.logits.flatten(0, 1), t.target.flatten())),
    "LigerFusedLinearCrossEntropyLoss": (COMMON, lambda t: paired(t)),
    "LigerKLDIVLoss": (COMMON, lambda t: (t.logits.log_softmax(-1), t.ref_logits.softmax(-1))),
    "LigerJSD": (COMMON, lambda t: (t.logits.log_softmax(-1), t.ref_logits.log_softmax(-1))),
    "LigerFusedLinearJSD": (COMMON, taught_without_biases),
    "LigerFusedLinearJSDLoss": (("_losses", "chunked_loss._losses"), taught_without_biases),
    "LigerFusedLinearDPOLoss": (CHUNKED, lambda t: (*paired(t), *t.ref)),
    **{f"LigerFusedLinear{kind}Loss": (CHUNKED, lambda t: paired(t)) for kind in ("ORPO", "CPO", "SimPO")},
    "LigerFusedLinearKTOLoss": (CHUNKED, lambda t: (t.x, t.w, t.target, t.b, t.good)),
    "LigerFusedLinearGRPOLoss": (CHUNKED, lambda t: sampled(t)),
}


@pytest.mark.parametrize("name", STORED)
def test_a_pickled_loss_opens_from_each_module_that_it_may_name(name):
    (homes, arguments), t, kind = STORED[name], tensors(), getattr(compat, name)
    module = kind(chunk_size=None) if hasattr(kind, "chunk_size") else kind()
    right = kind()(*arguments(t))
    for home in homes:
        stored = pickle.dumps(module, 0).replace(kind.__module__.encode(), f"liger_dist.compat.{home}".encode())
        opened = pickle.loads(stored)
        found = opened(*arguments(t))
        assert type(opened) is kind
        assert_same(*(it[0] if isinstance(it, tuple) else it for it in (found, right)), t)


def liger(name):
    homes = ("chunked_loss", "transformers", "transformers.group_norm")
    modules = (importlib.import_module(f"liger_kernel.{home}") for home in homes)
    found = next(getattr(module, name) for module in modules if hasattr(module, name))
    assert found.__module__.startswith("liger_kernel."), "this is our own stand-in"
    return found


def paired(t):
    return t.w, t.x, t.target, t.b


def sampled(t):
    return t.x, t.w, t.ids, t.mask.float(), t.advantages, t.b, None, t.old, *t.ref


def taught(t):
    wider = (torch.cat((each, each[:7])) for each in t.ref[1:])
    return t.x.flatten(0, 1), t.w, t.ref[0].flatten(0, 1), next(wider), t.target.flatten(), t.b, next(wider)


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("DPO", {}, lambda t: (*paired(t), *t.ref)),
        (
            "DPO",
            {"loss_type": "hinge", "average_log_prob": True, "compute_nll_loss": True},
            lambda t: (*paired(t), *t.ref),
        ),
        ("DPO", {"use_ref_model": False}, paired),
        ("ORPO", {}, paired),
        ("ORPO", {"beta": 0.4}, lambda t: (*paired(t), t.ids)),
        ("CPO", {"label_smoothing": 0.1, "alpha": 0.5}, paired),
        ("SimPO", {"gamma": 0.8}, paired),
        ("KTO", {"use_ref_model": True}, lambda t: (t.x, t.w, t.target, t.b, t.good, *t.ref, t.advantages[0])),
        ("GRPO", {"temperature": 0.8, "use_bias_correction_kl": True}, sampled),
        ("GRPO", {"loss_type": "grpo", "importance_sampling_level": "sequence"}, sampled),
        ("GRPO", {"loss_type": "dr_grpo", "max_completion_length": 9, "beta": 0.0}, sampled),
        ("GRPO", {"loss_type": "bnpo"}, lambda t: (*sampled(t), t.old.exp())),
        ("JSD", {"beta": 0.3, "temperature": 2.0, "weight_hard_loss": 0.2}, taught),
        ("JSD", {"beta": 0.0}, taught),
    ],
)
def test_chunked_losses_give_ligers_values(name, options, arguments):
    name, t = f"LigerFusedLinear{name}Loss", tensors()
    with torch.compiler.set_stance("force_eager"):
        right = liger(name)(compiled=False, **options)(*arguments(t))
        found = getattr(compat, name)(compiled=False, **options)(*arguments(t))
        if isinstance(right, tuple):
            for ours, theirs in zip(found[1], right[1], strict=True):
                assert_close(ours, theirs, 1e-4)
            found, right = found[0], right[0]
        assert_same(found, right, t)


@pytest.mark.parametrize(("name", "arguments"), [case[:2] for case in LAYERS])
def test_ligers_checkpoints_load(name, arguments):
    theirs = randomised(liger(name)(*arguments)).state_dict()
    assert not any(getattr(compat, name)(*arguments).load_state_dict(theirs))
