import math
import random

import pytest
import torch
import torch.nn.functional as F

from liger_dist import ops
from scripts.sweep.meter import Meter
from tests.compare import TOLERANCE, assert_close, error


def divergence(student, teacher, beta):
    """Of logits, for each row."""
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    log_m = log_p if beta == 0 else log_q
    if 0 < beta < 1:
        log_m = torch.stack((log_p + math.log(1 - beta), log_q + math.log(beta))).logsumexp(0)
    forward, reverse = ((side.exp() * (side - log_m)).sum(-1) for side in (log_q, log_p))
    return forward if beta == 0 else reverse if beta == 1 else beta * forward + (1 - beta) * reverse


def of_logits(
    student, teacher, target, beta=0.5, temperature=1.0, hard_weight=0.0, pad_student=False, reduction="mean"
):
    counted = target != -100
    student, teacher, target = student[counted], teacher.detach()[counted], target[counted]
    padded = F.pad(student, (0, max(teacher.shape[1] - student.shape[1], 0))) if pad_student else student
    shared = min(padded.shape[1], teacher.shape[1])
    soft = divergence(padded[:, :shared] / temperature, teacher[:, :shared] / temperature, beta).sum()
    loss = (1 - hard_weight) * soft + hard_weight * F.cross_entropy(student, target, reduction="sum")
    return loss / (max(len(target), 1) if reduction == "mean" else 1)


def plain(hidden, weight, teacher_hidden, teacher_weight, target, loss_scratch_mib=None, **options):
    sides = []
    for prefix, x, w in (("", hidden, weight), ("teacher_", teacher_hidden, teacher_weight)):
        logits = F.linear(x, w, options.pop(f"{prefix}bias", None))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * options.pop(f"{prefix}scale", 1)
        cap = options.pop(f"{prefix}softcap", None)
        sides.append(logits if cap is None else cap * torch.tanh(logits / cap))
    return of_logits(*sides, target, **options)


def problem(device, dtype=torch.float32, shape=(2, 5), vocabularies=(70, 70), widths=(16, 24), biases=False):
    tensors = {}
    for prefix, vocabulary, width in zip(("", "teacher_"), vocabularies, widths, strict=True):
        tensors[f"{prefix}hidden"] = torch.randn(*shape, width, device=device).to(dtype)
        tensors[f"{prefix}weight"] = (torch.randn(vocabulary, width, device=device) * 1.5 / width**0.5).to(dtype)
        if biases:
            tensors[f"{prefix}bias"] = torch.randn(vocabulary, device=device).to(dtype)
    target = torch.randint(vocabularies[0], shape, device=device)
    target.view(-1)[1::4] = -100
    return tensors | {"target": target}


def run(function, tensors, dtype=None, factor=1.0, **options):
    leaves = {k: v.detach().to(dtype).requires_grad_() if v.is_floating_point() else v for k, v in tensors.items()}
    loss = function(**leaves, **options)
    (loss * factor).backward()
    assert all(leaf.grad is None for name, leaf in leaves.items() if name.startswith("teacher"))
    return {"loss": loss} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def check(tensors, tolerance=None, **options):
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    found, right = run(ops.linear_distillation, tensors, **options), run(plain, tensors, torch.float64, **options)
    assert found.keys() == right.keys()
    for name, value in found.items():
        assert_close(value, right[name], tolerance or TOLERANCE[tensors["hidden"].dtype], f"{name} with {options}")
    assert all(torch.equal(tensors[name], tensor) for name, tensor in before.items())


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_equals_float64(device, dtype, beta):
    check(problem(device, dtype), beta=beta, factor=3.0)


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_options_shapes_and_strides(device, seed):
    pick = random.Random(seed).choice
    vocabularies = pick([(70, 70), (64, 77), (131, 65), (3, 2)])
    tensors = problem(device, torch.float32, pick([(7,), (2, 3)]), vocabularies, pick([(1, 5), (24, 9)]), seed % 2)
    for name in ("hidden", "teacher_hidden", "teacher_weight"):
        if pick([True, False]):
            tensors[name] = tensors[name].mT.contiguous().mT
    options = {
        "beta": (0, 0.5, 1, 0.9)[seed % 4],
        "temperature": pick([1, 0.7, 2]),
        "hard_weight": pick([0, 0.4, 1]),
        "scale": pick([1, 0.5, -2]),
        "softcap": pick([None, 3]),
        "teacher_scale": pick([1, 1.7]),
        "teacher_softcap": pick([None, 2.0]),
        "pad_student": pick([False, True]),
        "reduction": pick(["mean", "sum"]),
        "loss_scratch_mib": pick([1024, 0.002]),
    }
    check(tensors, **options)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("vocabularies", "pad"), [((4100, 8300), False), ((4100, 8300), True), ((8300, 4000), False), ((8300, 4000), True)]
)
def test_vocabularies_padded_differently(device, vocabularies, pad, beta):
    check(problem(device, shape=(3,), vocabularies=vocabularies), beta=beta, pad_student=pad, hard_weight=0.1)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_probabilities_that_underflow_on_both_sides(device, beta):
    student = torch.tensor([[1000.0, 999, -1000, 800, 0], [-1000, -999, -1200, -1001, -1300]], device=device)
    teacher = torch.tensor([[999.0, 1000, -900, 700, 998], [5, 4, -400, -200, -300]], device=device)
    rows = torch.eye(2, device=device)
    tensors = {"hidden": rows, "weight": student.T, "teacher_hidden": rows, "teacher_weight": teacher.T}
    tensors["target"] = torch.tensor([3, 0], device=device)
    found, right = (
        run(function, tensors, dtype, beta=beta, hard_weight=0.5)
        for function, dtype in ((ops.linear_distillation, None), (plain, torch.float64))
    )
    assert_close(found["loss"], right["loss"])
    assert_close(found["weight"], right["weight"])


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_ids_that_both_sides_forbid_count_for_nothing(device, beta):
    tensors = problem(device, biases=True)
    tensors["target"].clamp_(max=59)
    cut = {name: value[:60] if "weight" in name or "bias" in name else value for name, value in tensors.items()}
    tensors["bias"][60:] = tensors["teacher_bias"][60:] = -math.inf
    found = run(ops.linear_distillation, tensors, beta=beta, hard_weight=0.3)
    right = run(plain, cut, torch.float64, beta=beta, hard_weight=0.3)
    assert_close(found["loss"], right["loss"])
    assert_close(found["hidden"], right["hidden"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("side", ["weight", "teacher_weight"])
def test_a_nan_is_not_hidden(device, side, beta):
    tensors = problem(device, shape=(1,))
    tensors[side][3, 0] = math.nan
    found = run(ops.linear_distillation, tensors, beta=beta)
    assert found["loss"].isnan() and found["hidden"].isnan().all()


def test_fp16_gradients_survive_until_the_loss_scale(device):
    tensors = problem(device, torch.float16, (4,), (150, 150))
    check(tensors, 2e-3, factor=65536.0, temperature=100.0, beta=0)


def test_fp32_weights_under_autocast_and_a_teacher_of_another_type(device):
    tensors = problem(device, biases=True)
    right = run(plain, tensors, torch.float64)
    with torch.autocast(device.type, torch.bfloat16):
        found = run(ops.linear_distillation, tensors)
    for name, value in found.items():
        assert value.dtype == torch.float32
        assert_close(value, right[name], 2 * TOLERANCE[torch.bfloat16], name)  # the inputs are rounded too
    tensors |= {name: value.bfloat16() for name, value in tensors.items() if name.startswith("teacher")}
    check(tensors, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("shape", [(2, 3), (0,)])
def test_no_labels_give_zero(device, shape):
    tensors = problem(device, shape=shape, biases=True)
    tensors["target"].fill_(-100)
    found = run(ops.linear_distillation, tensors, hard_weight=0.5)
    assert len(found) == 4 and not any(value.any() for value in found.values())


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_without_gradients_the_value_is_the_same(device, beta):
    tensors = problem(device)
    right = run(plain, tensors, torch.float64, beta=beta, hard_weight=0.2)["loss"]
    assert_close(ops.linear_distillation(**tensors, beta=beta, hard_weight=0.2), right)


@pytest.mark.parametrize("trained", [(), ("hidden",), ("weight",), ("hidden", "weight")])
def test_only_the_students_gradients_cost_a_gemm(trained):
    tensors = problem("cpu", shape=(8,), vocabularies=(128, 128), widths=(16, 16))
    for name in (*trained, "teacher_hidden", "teacher_weight"):
        tensors[name].requires_grad_()
    with Meter() as meter:
        loss = ops.linear_distillation(**tensors)
    assert meter.flops == (2 + len(trained)) * 2 * 6 * 16 * 128
    assert loss.requires_grad == bool(trained)


def test_the_scratch_holds_both_sides():
    tensors = problem("cpu", shape=(1024,), vocabularies=(2048, 2048), widths=(8, 8))
    tensors["weight"].requires_grad_()
    with Meter() as meter:
        ops.linear_distillation(**tensors, loss_scratch_mib=1).backward()
    assert meter.peak < 2.25 * 2**20  # the PyTorch path's temporaries included; the logits would take 12 MiB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 1.5}, "beta must"),
        ({"beta": math.nan}, "beta must"),
        ({"hard_weight": -0.1}, "hard_weight must"),
        ({"temperature": 0}, "temperature must"),
        ({"teacher_softcap": 0}, "softcap must"),
        ({"reduction": "batchmean"}, "reduction must"),
        ({"loss_scratch_mib": 0}, "loss_scratch_mib must"),
        ({"teacher_hidden": torch.zeros(2, 4, 24)}, "for the teacher, labels must"),
        ({"teacher_weight": torch.zeros(0)}, "for the teacher, weight must.*sharded"),
        ({"target": torch.full((2, 5), 70)}, "label 70 is outside the vocabulary of 70"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ops.linear_distillation(**problem("cpu") | change)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_equals_trl(beta, monkeypatch):
    from trl.experimental.gkd import GKDTrainer as trainer

    t = problem("cpu", torch.float64)
    logits = t["hidden"] @ t["weight"].T, t["teacher_hidden"] @ t["teacher_weight"].T
    with monkeypatch.context() as patch:  # TRL 1.21 casts the logits to fp32, and the reference must stay in float64
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        right = trainer.generalized_jsd_loss(*logits, t["target"], beta=beta, temperature=2.0)
    assert_close(ops.linear_distillation(**t, beta=beta, temperature=2.0), right)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocabularies", "options"),
    [
        ((128256, 128256), {"beta": 0}),
        ((128256, 128256), {"beta": 0.5}),
        ((128256, 128256), {"beta": 1}),
        ((50257, 50304), {"hard_weight": 0.3, "temperature": 2.0, "softcap": 30.0, "pad_student": True}),
        ((152064, 151936), {"hard_weight": 0.3, "teacher_softcap": 30.0}),
    ],
)
def test_real_vocabularies_are_as_exact_as_plain_bf16(vocabularies, options):
    tensors = problem("cuda", torch.bfloat16, (512,), vocabularies, (512, 768))
    right, eager = run(plain, tensors, torch.float32, **options), run(plain, tensors, **options)
    found = run(ops.linear_distillation, tensors, loss_scratch_mib=64, **options)
    for name, value in found.items():
        assert_close(value, right[name], max(2 * error(eager[name], right[name]), 1e-3), name)


@pytest.mark.gpu
def test_the_llama_shape_takes_its_scratch_and_no_more():
    tensors = problem("cuda", torch.bfloat16, (8192,), (128256, 128256), (4096, 4096))
    tensors["target"].clamp_(min=0)
    gradients = sum(tensors[name].requires_grad_().nbytes for name in ("hidden", "weight"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ops.linear_distillation(**tensors).backward()
    assert torch.cuda.max_memory_allocated() - before - gradients <= 1.1 * 2**30
    assert tensors["weight"].grad.isfinite().all() and tensors["hidden"].grad[-1].any()
