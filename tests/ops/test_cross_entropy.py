import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import distribute_tensor, init_device_mesh

from liger_dist import ops
from liger_dist.ops._head_gradients import scale_rows
from scripts.sweep.meter import Meter
from tests.compare import TOLERANCE, assert_close, error

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def reference(logits, target, *, ignore_index=-100, reduction="mean", label_smoothing=0.0, class_weight=None,
              token_weight=None, z_loss=0.0, scale=1.0, softcap=None, scale_by_probability=False):  # fmt: skip
    logits = logits.double().flatten(0, -2) * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    flat, weight = target.flatten().long(), None if class_weight is None else class_weight.double()
    counted = flat != ignore_index
    loss = F.cross_entropy(logits, flat, weight, None, ignore_index, None, "none", label_smoothing)
    if reduction == "mean" and weight is not None:
        loss = loss * counted.sum() / weight[flat[counted]].sum()
    loss = loss + z_loss * logits.logsumexp(-1).square() * counted
    if scale_by_probability:
        loss = loss * logits.softmax(-1).gather(1, (flat * counted)[:, None])[:, 0].detach()
    loss = loss.view(target.shape) * (1 if token_weight is None else token_weight.double())
    if reduction == "none":
        return loss
    return loss.sum() / (1 if reduction == "sum" else counted.sum())


def problem(device, dtype=torch.float32, shape=(2, 9), width=16, vocabulary=70, bias=True, ignored=0.3):
    hidden = torch.randn(*shape, width, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(vocabulary, width, device=device) / width**0.5).to(dtype).requires_grad_()
    bias = (torch.randn(vocabulary, device=device) / 2).to(dtype).requires_grad_() if bias else None
    target = torch.randint(vocabulary, shape, device=device)
    target.view(-1)[1:][torch.rand(target.numel(), device=device)[1:] < ignored] = -100
    return hidden, weight, bias, target


def check(hidden, weight, bias, target, seed=None, tolerance=None, chunking=None, **options):
    """The fused op against float64: the loss and every gradient that is wanted."""
    wanted = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]
    wide = [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in (hidden, weight, bias)]
    before = [tensor.detach().clone() for tensor in (hidden, weight, target)]
    loss = ops.linear_cross_entropy(hidden, weight, target, bias=bias, **(chunking or {}), **options)
    expected = reference(F.linear(*wide), target, **options)
    tolerance = tolerance or TOLERANCE[hidden.dtype]
    assert_close(loss, expected, tolerance, "loss")
    seed = torch.rand_like(loss) + 0.5 if seed is None else seed
    wide = [tensor for tensor in wide if tensor is not None and tensor.requires_grad]
    found = torch.autograd.grad(loss, wanted, seed)
    for tensor, grad, right in zip(wanted, found, torch.autograd.grad(expected, wide, seed.double()), strict=True):
        assert grad.dtype == tensor.dtype
        assert_close(grad, right, tolerance, f"gradient {tuple(grad.shape)}")
    assert all(map(torch.equal, before, (hidden, weight, target)))


def random_options(rng, device, target, vocabulary):
    choices = {
        "label_smoothing": 0.1,
        "class_weight": torch.rand(vocabulary, device=device) + 0.1,
        "token_weight": torch.randn(target.shape, device=device).abs(),
        "z_loss": 1e-2,
        "scale": rng.choice([0.5, -1.25, 1]),
        "softcap": rng.choice([2, 30.0]),
        "scale_by_probability": True,
    }
    options = {key: value for key, value in choices.items() if rng.random() < 0.3}
    return options | {"reduction": rng.choice(["mean", "sum", "none"])}


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_options_equal_float64(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    vocabulary, width = rng.choice([5, 64, 131, 300]), rng.choice([7, 16, 24])
    shape = rng.choice([(13,), (2, 9), (2, 2, 5)])
    hidden, weight, bias, target = problem(device, DTYPES[seed % 3], shape, width, vocabulary, rng.random() < 0.5)
    chunking = {"loss_scratch_mib": rng.choice([1024, 0.004, 0.001]), "accumulate_fp32": rng.random() < 0.3}
    check(hidden, weight, bias, target, chunking=chunking, **random_options(rng, device, target, vocabulary))


@pytest.mark.parametrize("seed", range(9))
def test_unfused_op_equals_float64_and_leaves_the_logits(device, seed):
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    logits = torch.randn(3, 8, 2 * 37, device=device).to(dtype)[:, 1:, :: rng.choice([1, 2])].requires_grad_()
    target = problem(device, shape=(3, 7), vocabulary=37)[3]
    options, before = random_options(rng, device, target, logits.shape[-1]), logits.detach().clone()
    wide = before.double().requires_grad_()
    loss, expected = ops.cross_entropy(logits, target, **options), reference(wide, target, **options)
    assert_close(loss, expected)
    incoming = torch.rand_like(loss) * 100
    for _ in range(2):
        (grad,) = torch.autograd.grad(loss, logits, incoming, retain_graph=True)
        assert_close(grad, torch.autograd.grad(expected, wide, incoming.double(), retain_graph=True)[0])
    assert torch.equal(logits, before)


def test_unfused_op_takes_pytorchs_layout_and_refuses_an_ambiguous_one(device):
    logits, target = torch.randn(2, 11, 5, device=device), torch.randint(11, (2, 5), device=device)
    assert_close(ops.cross_entropy(logits, target), F.cross_entropy(logits.double(), target))
    with pytest.raises(ValueError, match="second or last"):
        ops.cross_entropy(logits[:, :5], target % 5)


def test_an_ignored_row_may_hold_nan_and_a_class_may_be_masked(device):
    logits = torch.randn(3, 9, device=device)
    logits[1], logits[:, :4] = float("nan"), float("-inf")
    target = torch.tensor([5, -100, 8], device=device)
    loss = ops.cross_entropy(logits.requires_grad_(), target)
    loss.backward()
    assert_close(loss, F.cross_entropy(logits[::2].double(), target[::2]))
    assert logits.grad.isfinite().all() and not logits.grad[1].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)])
def test_each_tensor_that_needs_a_gradient_gets_it(device, trained, reduction):
    *tensors, target = problem(device, torch.bfloat16)
    check(*(t.requires_grad_(bool(on)) for t, on in zip(tensors, trained, strict=True)), target, reduction=reduction)


@pytest.mark.parametrize(
    ("hidden_on", "weight_on", "grad_mode", "gemms"),
    [(1, 1, True, 3), (1, 0, True, 2), (0, 1, True, 2), (0, 0, True, 1), (1, 1, False, 1)],
)
def test_only_needed_gradients_cost_memory_and_only_counted_tokens_cost_gemms(hidden_on, weight_on, grad_mode, gemms):
    hidden, weight, _, target = problem("cpu", shape=(256,), width=512, vocabulary=2048, bias=False, ignored=0.5)
    hidden.requires_grad_(bool(hidden_on)), weight.requires_grad_(bool(weight_on))
    with Meter() as meter, torch.set_grad_enabled(grad_mode):
        ops.linear_cross_entropy(hidden, weight, target, loss_scratch_mib=0.25)
    assert meter.flops == gemms * 2 * (target >= 0).sum() * weight.numel()
    gradients = grad_mode * (hidden_on * hidden.nbytes + weight_on * weight.nbytes)
    assert gradients <= meter.peak <= gradients + 0.5 * 2**20  # the whole logits would take 1 MiB


def test_scratch_and_error_do_not_grow_with_the_tokens(device):
    peaks = []
    for tokens in (16, 160):
        hidden, weight, _, target = problem(device, torch.bfloat16, (tokens,), 32, 64, bias=False, ignored=0)
        chunking = {"loss_scratch_mib": 4 * 256 / 2**20}  # 4 tokens: summed in bf16, 40 chunks would give 8e-3
        check(hidden, weight, None, target, tolerance=4.5e-3, chunking=chunking, seed=torch.ones((), device=device))
        hidden, weight, _, target = problem("cpu", torch.bfloat16, (10 * tokens,), 8, 8192, bias=False, ignored=0)
        with Meter() as meter:
            ops.linear_cross_entropy(hidden.double(), weight.double(), target, loss_scratch_mib=2)
        peaks.append(meter.peak)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sliced_inputs_and_strided_incoming_gradients(device, dtype):
    hidden, weight, bias, target = problem(device, dtype, (3, 8), ignored=0.1)
    transposed = weight.detach().T.contiguous().T.requires_grad_()
    check(hidden[:, :-1], transposed, bias, target[:, 1:])
    check(hidden.transpose(0, 1), weight, bias, target.T.int(), torch.rand(3, 8, device=device).T, reduction="none")
    check(
        hidden[..., ::2], weight[:, ::2], bias, target, torch.ones(1, 1, device=device).expand(3, 8), reduction="none"
    )
    check(hidden[:1, :1].expand(3, 8, -1), weight, bias, target)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(2, 5), (0,)])
def test_no_counted_token_gives_zero_loss_and_zero_gradients(device, shape, reduction):
    hidden, weight, bias, target = problem(device, torch.bfloat16, shape)
    target.fill_(-100)
    logits = F.linear(hidden, weight, bias)
    options = {"reduction": reduction, "class_weight": torch.ones(70, device=device)}
    for loss in (
        ops.linear_cross_entropy(hidden, weight, target, bias=bias, **options),
        ops.cross_entropy(logits, target),
    ):
        grads = torch.autograd.grad(loss.sum(), (hidden, weight, bias))
        assert not loss.any() and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("label", [-1, 70, 12345])
def test_a_label_outside_the_vocabulary_is_named(device, label):
    hidden, weight, _, target = problem(device)
    target[1, 3] = label
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of 70"):
        ops.linear_cross_entropy(hidden, weight, target)
    with pytest.raises(ValueError, match=f"label {label} is outside the vocabulary of 70"):
        ops.cross_entropy(hidden @ weight.T, target)


@pytest.mark.gpu
def test_labels_are_counted_behind_a_busy_card_and_on_any_stream():
    hidden, weight, _, target = problem("cuda")
    ops.linear_cross_entropy(hidden, weight, target)  # leaves another count in the memory that the next call gets
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(10**8)
        target[0] = -100
        check(hidden, weight, None, target)


def test_ignore_index_may_be_a_class(device):
    hidden, weight, bias, target = problem(device, vocabulary=4, ignored=0)
    check(hidden, weight, bias, target, ignore_index=2)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"label_smothing": 0.1}, TypeError, 'did you mean "label_smoothing"'),
        ({"label_smoothing": 1.5}, ValueError, "between 0 and 1"),
        ({"softcap": 0}, ValueError, "softcap must be a positive"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "get no gradient"),
        ({"class_weight": torch.ones(3)}, ValueError, r"class_weight must be \(70,\)"),
        ({"class_weight": torch.ones(70, requires_grad=True)}, ValueError, "detach it"),
        ({"token_weight": torch.ones(3)}, ValueError, "labels' shape"),
        ({"bias": torch.ones(3)}, ValueError, r"bias must be \(70,\)"),
        ({"bias": torch.ones(70).half()}, TypeError, "cast them to one type"),
        ({"loss_scratch_mib": 0}, ValueError, "loss_scratch_mib"),
    ],
)
def test_bad_options_name_the_remedy(options, kind, message):
    hidden, weight, _, target = problem("cpu")
    with pytest.raises(kind, match=message):
        ops.linear_cross_entropy(hidden, weight, target, **options)


def test_a_sharded_weight_is_refused_with_the_way_round():
    hidden, _, _, target = problem("cpu")
    with pytest.raises(ValueError, match="ZeRO-3 or FSDP"):
        ops.linear_cross_entropy(hidden, torch.empty(0), target)


def test_labels_that_are_a_dtensor_are_refused_before_a_kernel_reads_them(device):
    hidden, weight, _, target = problem(device)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        labels = distribute_tensor(target.cpu(), init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    for op in (ops.linear_cross_entropy, ops.linear_logprobs):
        with pytest.raises(TypeError, match=r"labels are a DTensor.*to_local"):
            op(hidden, weight, labels)


def test_scaling_in_place_is_right(device):
    hidden, weight, _, target = problem(device)
    loss = ops.linear_cross_entropy(hidden, weight, target)
    loss *= 3
    loss.backward()
    assert_close(weight.grad, torch.autograd.grad(3 * reference(hidden @ weight.T, target), weight)[0])


def test_token_weights_get_their_gradient(device):
    hidden, weight, _, target = problem(device)
    weights = torch.rand(target.shape, device=device, requires_grad=True)
    found = torch.autograd.grad(
        ops.linear_cross_entropy(hidden, weight, target, token_weight=weights), (weights, weight)
    )
    expected = torch.autograd.grad(reference(hidden @ weight.T, target, token_weight=weights), (weights, weight))
    for grad, right in zip(found, expected, strict=True):
        assert_close(grad, right)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_z_loss_and_accuracy_come_back_apart(device, reduction):
    hidden, weight, _, target = problem(device, vocabulary=4)
    weight = torch.cat([weight, weight]).detach()  # every logit has an equal one, and argmax takes the first
    target[0] += 4 * (target[0] >= 0)
    logits, options = hidden @ weight.T, {"reduction": reduction, "z_loss": 0.1}
    right = (logits.argmax(-1) == target).double()
    for result in (
        ops.linear_cross_entropy(hidden, weight, target, return_z_loss=True, return_accuracy=True, **options),
        ops.cross_entropy(logits, target, return_z_loss=True, return_accuracy=True, **options),
    ):
        assert_close(result.loss, reference(logits, target, **options))
        assert_close(
            result.z_loss, reference(logits, target, **options) - reference(logits, target, reduction=reduction)
        )
        assert_close(result.accuracy, right if reduction == "none" else right.sum() / (target >= 0).sum())


@pytest.mark.parametrize("options", [{}, {"z_loss": 1e-12}], ids=["gemm", "rows"])
def test_a_nearly_certain_target_keeps_its_gradient_in_bf16(device, options):
    weight = torch.eye(8, device=device).bfloat16().requires_grad_()
    hidden = (8.875 * weight.detach()).requires_grad_()  # p = 0.999
    check(hidden, weight, None, torch.arange(8, device=device), **options)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_does_not_underflow_before_the_loss_scale_arrives(device, reduction, autocast):
    dtype = torch.float32 if autocast else torch.float16
    vocabulary = 100 if os.environ.get("TRITON_INTERPRET") else 50257
    hidden, weight, _, target = problem(device, dtype, (6,), 16, vocabulary, bias=False, ignored=0)
    share = torch.full((6,), 2e-8 * vocabulary, device=device)  # as among many tokens: p times this is under 2^-24
    options = {"token_weight": share, "reduction": reduction}
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        loss = ops.linear_cross_entropy(hidden, weight, target, loss_scratch_mib=8 * vocabulary / 2**20, **options)
    found = torch.autograd.grad(loss.sum() * 65536, (hidden, weight))
    wide = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    expected = torch.autograd.grad(reference(F.linear(*wide), target, **options).sum() * 65536, wide)
    others = torch.ones(vocabulary, dtype=torch.bool, device=device).index_fill(0, target, False)
    assert_close(found[0], expected[0], TOLERANCE[torch.float16])
    assert_close(found[1][others], expected[1][others], 2 * TOLERANCE[torch.float16])  # rounded logits, in the exponent


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gap", [50, 70, 200, 2000])
def test_huge_logits_and_a_target_far_below_the_best(device, dtype, gap):
    weight = torch.zeros(300, 8, device=device)
    weight[:, 0], weight[3, 0], weight[290, 0], weight[:, 1] = -1, 1, 1, torch.arange(300) % 3
    hidden = torch.zeros(5, 8, device=device)
    hidden[:, 0], hidden[:, 1] = torch.tensor([gap / 2, gap / 2, -gap / 2, 1, -gap / 2]), 4
    target = torch.tensor([5, 3, 290, 7, 9], device=device)
    check(hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), None, target)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp32_parameters_under_autocast_run_in_bf16_and_get_fp32_gradients(device, reduction):
    hidden, weight, bias, target = problem(device)
    with torch.autocast(device.type, torch.bfloat16):
        check(hidden, weight, bias, target, tolerance=TOLERANCE[torch.bfloat16], reduction=reduction)
        loss = ops.linear_cross_entropy(hidden, weight, target)
    assert error(loss, reference(hidden @ weight.T, target)) > 1e-6


@pytest.mark.parametrize("width", [12, 16])
def test_counted_rows_are_gathered_from_a_slice_at_any_width_and_in_any_chunk(device, width):
    hidden, weight, _, target = problem(device, torch.bfloat16, (40,), 24)
    check(hidden[:, 3 : 3 + width], weight[:, :width], None, target, chunking={"loss_scratch_mib": 2**-8})


@pytest.mark.parametrize(("width", "vocabulary"), [(1, 9), (8, 1), (24, 50257)])
def test_edge_sizes(device, width, vocabulary):
    dtype = torch.float32 if vocabulary > 1000 and device.type == "cpu" else torch.bfloat16
    check(*problem(device, dtype, (5,), width, vocabulary))


def test_inside_a_checkpoint_and_a_compiled_function():
    hidden, weight, _, target = problem("cpu")
    (expected,) = torch.autograd.grad(reference(hidden @ weight.T, target), weight)

    def loss(hidden):
        return ops.linear_cross_entropy(hidden.sin().asin() * 0 + hidden, weight, target)

    checkpointed = torch.utils.checkpoint.checkpoint(loss, hidden, use_reentrant=False)
    for result in (checkpointed, torch.compile(loss, backend="eager")(hidden)):
        assert_close(torch.autograd.grad(result, weight)[0], expected)


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_a_product_in_parts_is_summed_as_its_rows_are_scaled_and_placed(triton_device, parts):
    stack, units = torch.randn(parts, 3, 21, device=triton_device), torch.rand(3, device=triton_device)
    out, index = stack.new_zeros(5, 21), torch.tensor([4, 0, 2], device=triton_device)
    scale_rows(stack, units, out, index)
    assert_close(out[index], stack.double().sum(0) * units[:, None])
    assert not out[1::2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_few_tokens_on_any_long_vocabulary(seed):
    rng = random.Random(seed)
    vocabulary = rng.choice([8192, 20480, rng.randrange(8192, 60000)]) + seed % 2
    sizes = (rng.choice([1, 130, 700, 2500]),), rng.choice([64, 200, 576]), vocabulary
    hidden, weight, bias, target = problem("cuda", (torch.bfloat16, torch.float16)[seed % 4 // 3], *sizes)
    weight = weight.T.contiguous().T if seed % 3 == 0 else weight
    check(hidden, weight, bias, target, reduction="sum")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "scale": 2.0}, {"label_smoothing": 0.1}])
@pytest.mark.parametrize(("tokens", "width", "vocabulary"), [(3000, 576, 49152), (1111, 1024, 50257)])
def test_real_sizes_in_many_tiles(tokens, width, vocabulary, options):
    tensors = problem("cuda", torch.bfloat16, (tokens,), width, vocabulary, bias=tokens == 1111)
    for scratch in (1024, 16):
        check(*tensors, chunking={"loss_scratch_mib": scratch}, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"z_loss": 1e-12}], ids=["gemm", "rows"])
def test_huge_logits_tensor_has_64_bit_offsets(options):
    hidden, weight, _, target = problem("cuda", torch.bfloat16, (17000,), 64, 131072, bias=False, ignored=0)
    expected = reference(hidden[-8:].double() @ weight.double().T, target[-8:], reduction="sum")
    (right,) = torch.autograd.grad(expected, hidden)
    for loss in (
        ops.linear_cross_entropy(hidden, weight, target, reduction="sum", loss_scratch_mib=5000, **options),
        ops.cross_entropy(hidden @ weight.T, target, reduction="sum"),
    ):
        assert_close(torch.autograd.grad(loss, hidden)[0][-8:], right[-8:])


@pytest.mark.gpu
def test_huge_weight_has_64_bit_offsets():
    weight = torch.empty(2**19 + 64, 4096, device="cuda", dtype=torch.bfloat16).normal_(std=0.01).requires_grad_()
    hidden = torch.randn(8, 4096, device="cuda").bfloat16()
    target = len(weight) - 1 - torch.arange(8, device="cuda")
    probabilities = (hidden @ weight.detach().T).double().softmax(-1)[:, -8:]
    expected = 3 * (probabilities - torch.eye(8, device="cuda").flip(0)).T @ hidden.double() / 8
    for scratch in (1024, 1.1):
        loss = ops.linear_cross_entropy(hidden, weight, target, loss_scratch_mib=scratch)
        assert_close(torch.autograd.grad(3 * loss, weight)[0][-8:], expected)
