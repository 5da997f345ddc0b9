"""Calls of every kernel's launch code at the settings that take most of a card. No kernel needs to run in them.

Where an op chooses between a kernel and something else, the call goes through that op.
"""

from functools import partial
from unittest import mock

import torch

from liger_dist.ops import _adamw, _float8, _glu, _low_rank
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._packed import Codes
from liger_dist.ops._rare import ternary
from liger_dist.ops._rare.fused import WIDEST_ROW
from liger_dist.ops._rare.hyper_connections import _MOST_STREAMS
from liger_dist.ops._rare.score_centering import _MOST_IDS
from liger_dist.ops._routing import Gate, Routing, Unsorted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROWS, WIDTH, VOCABULARY = 48, 16384, 262144
NORM = 1e-6, 1.0, True, True
# A kernel with no products and no stages only passes values between threads through the shared memory. To save time,
# its second type is compiled just for the cards that have the least.
CASES, FOR_THE_SMALLEST = {}, {}


def case(*dtypes, smallest=None):
    def register(function):
        for dtype in filter(None, (*dtypes, smallest)):
            call = partial(function, partial(torch.empty, dtype=dtype))
            (CASES if dtype in dtypes else FOR_THE_SMALLEST)[f"{function.__name__} in {dtype}"] = call

    return register


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def floats(*shape):
    return torch.empty(shape, dtype=FP32)


@case(BF16, FP32)
def adapters(new):
    """The matrices are in fp32, as PEFT keeps them. Without dropout the kernel takes ranks up to 64."""
    wide, low = new(ROWS, WIDTH), new(ROWS, 3 * 256)
    for kind in ("shrink", "collect", "expand", "sum"):
        form = _low_rank.LowRankForm(WIDTH, 256, 256, kind == "expand", 2**27)
        _low_rank.multiply(kind, [_low_rank.LowRankJob(wide, low, floats(256, WIDTH), 2**62, 0.5, form)])
    _low_rank.side_by_side([_low_rank.Placed(floats(256, WIDTH), 0.5, 0, form)] * 3, low)


@case(FP16, FP32)
def adapters_on_experts(new):
    routing, rows, low, stack = Routing.of(ids(ROWS, 1), 2), new(ROWS, WIDTH), new(ROWS, 256), new(2, 256, WIDTH)
    routing.narrow_product(rows, stack.mT, low)
    routing.narrow_outer(low, rows)


@case(BF16)
def unsorted_experts(new):
    routing, x, stack = Routing.of(ids(ROWS, 1), 2), new(ROWS, 2048), new(2, 2048, 2048)
    if kernels("hopper").fits(x):
        routing.product_into(routing.product(Unsorted(x), stack), stack.mT, new(ROWS, 1), x)
        routing.outer(x, Unsorted(x))


@case(BF16, smallest=FP32)
def experts(new):
    routing, x, scores = Routing.of(ids(ROWS, 8), 2), new(ROWS, WIDTH), new(ROWS, 8)
    rows = routing.rows(x, x.dtype)
    routing.combine(rows, scores, new(2, WIDTH), x)
    gate = Gate("gelu", True, 7.0, 1.702, 1.0)
    routing.gated_backward(gate, rows, new(2, WIDTH), scores, new(len(rows), WIDTH // 2), rows, True)


@case(BF16, smallest=FP32)
def four_bit_experts(new):
    data, scales = (torch.empty(size, dtype=torch.uint8) for size in (WIDTH * 32, WIDTH))
    for nested in ((), (floats(64), floats())):
        Codes((1, WIDTH, 64), BF16, data, floats(16), scales, floats(256), *nested).dequantise(0, new(1, WIDTH, 64))


@case(torch.int8)
def two_bit_weights(new):
    ternary.matmul(new(256, WIDTH), torch.empty(WIDTH // 4, 4096, dtype=torch.uint8))


@case(BF16, FP32)
def norms_backward(new):
    """The widest rows that they hold whole."""
    x, weight = new(ROWS, 8192), floats(8192)
    kernels("norm").backward(x, x, x, weight, weight, (True,) * 3, NORM)
    kernels("norm").backward(x, None, x, floats(4 * 8192), None, (True, True, False), NORM)
    kernels("dyt").backward(x, x, new(1), weight, weight, (True, False, True, True))


@case(BF16, smallest=FP32)
def other_layers(new):
    x, weight = new(ROWS, WIDTH), floats(WIDTH)
    kernels("norm").forward(x, weight, weight, x, NORM)
    kernels("norm")._moments(x, x, weight, (WIDTH, WIDTH), NORM)
    kernels("dyt").forward(x, new(1), weight, weight)
    kernels("norm").forward(new(ROWS, 512), floats(4 * 512), None, None, NORM)
    kernels("glu").forward(x, None, x, "quick_gelu")
    kernels("glu").backward(x, x, x, x, x, None, "sigmoid")
    kernels("glu").forward(x, x, x, "gelu")
    kernels("glu").backward(x, x, x, x, x, x, "gelu")
    x, weight = new(2, 64, 4096), new(64)
    _, moments = kernels("group_norm").forward(x, weight, weight, 2, 1e-6)
    kernels("group_norm").backward(x, x, weight, weight, moments, (True,) * 3)


@case(BF16, smallest=FP32)
def rotary(new):
    q, table, weight = new(1, ROWS, 64, 512), floats(1, ROWS, 512), new(512)
    kernels("norm_rope").run((q, q), (weight, weight), table, table, 1e-6, 1.0, (q, q), (True, True))
    table = floats(3, 1, ROWS, 256)
    kernels("rope").rotate(q, q, q, q, table, table, (True, 2, (32, 48, 48)), True)


@case(BF16, smallest=FP32)
def losses(new):
    logits, target, seeds = new(ROWS, VOCABULARY), ids(ROWS), floats(4, ROWS)
    capped = {"scale": 0.5, "softcap": 30.0}
    flags = dict.fromkeys(("by_probability", "accuracy", "entropy", "moments", "predict"), True)
    weighted = {"class_weight": floats(VOCABULARY), "label_smoothing": 0.1, "z_loss": 0.1}
    kernels("cross_entropy").rows(logits, target, seeds, logits, **weighted, **capped, **flags, ignored=-100)
    kernels("vocabulary_shard").statistics(
        logits, target, floats(VOCABULARY), seeds, logits, (0.5, 30.0), smooth=True, everything=True
    )
    mixed = {"beta": 0.5, "temperature": 2.0, "hard_weight": 0.5, "teacher_scale": 0.5, "teacher_softcap": 30.0}
    kernels("distillation").rows(logits, logits, target, seeds, **mixed, **capped)
    kernels("divergence").forward(logits, logits, "probabilities", 1e-9, None, logits, logits)
    kernels("labels").pack(target, -100, target, target, ids(3))


@case(FP16, smallest=FP32)
def head_gradients(new):
    rows = new(ROWS, WIDTH)
    kernels("rescale").scale_rows(floats(2, ROWS, WIDTH), floats(ROWS), rows, ids(ROWS))
    kernels("rescale").fold(rows, floats(ROWS), floats(ROWS, WIDTH), floats(1), False)
    kernels("rescale").scale(rows, floats(1))


@case(BF16)
def hoppers_gemms(new):
    x, hopper = new(72, 72), kernels("hopper")
    if hopper.WARPS_APART:
        _glu.projected_glu(x, (x, x), (x, x), "silu")
        _glu.projected_glu(x, (x, x), (), "silu", (x, x, x))
        _glu.glu_input_gradient(x, x, 1.0, (), (x, x), (x, x, x), "silu")
        _glu.glu_input_gradient(x, x, 1.0, (), (x, x), (x, x, x), "gelu_tanh")
        _glu.glu_input_gradient(x, x, 0.5, (x, x), (x, x), (x, x, None), "gelu_tanh")
        _glu.glu_input_gradient(x, x, 1.0, (x, x), (x, x), (x, x, x), "silu", _low_rank.Dropout(8, 2**62, 2**30))
        if hopper.fits(x):
            scales = (floats(72),) * 3
            kernels("float8_gemm").product(x, x, scales[:2], (x, x), x)
            _glu.projected_glu(x, (x, x), (x, x), "silu", (x, x, x), scales)
            _glu.glu_input_gradient(x, x, 1.0, (x, x), (x, x), (x, x, x), "silu", None, scales[:2])
    operands = new(ROWS, WIDTH), new(1000, WIDTH), new(1000), ids(ROWS), floats(ROWS), new(ROWS, 1024)
    for apart in {False, hopper.WARPS_APART} if hopper.fits(*operands[:2]) else ():
        with mock.patch.object(hopper, "WARPS_APART", apart):
            kernels("exp_gemm").rows(*operands, scale=1.0, softcap=30.0, source=(floats(ROWS, WIDTH), ids(ROWS)))


def both_ways(name, inputs, *options, spent=()):
    """As `liger_dist.ops._rare.fused` calls a module."""
    module = kernels(f"rare.{name}")
    out, *kept = module.forward(*inputs, *options)
    module.backward(out, (True,) * len(inputs), *inputs, *kept, *options, *spent)


@case(BF16, smallest=FP32)
def whole_rows(new):
    x, weight = new(ROWS, WIDEST_ROW), floats(WIDEST_ROW)
    both_ways("attention_residual", (new(2, ROWS, WIDEST_ROW), weight), 1e-6)
    both_ways("modulated_norm", (x, x, weight, x), 1e-6, 1.0, True, spent=(False, False))
    both_ways("poly_norm", (x, new(3), new(1)), 1e-6)
    x = new(ROWS, 16384)
    kernels("rare.simplex").backward(x, kernels("rare.simplex").forward(x, True, True), True)


@case(smallest=BF16)
def a_whole_row_of_odd_width(new):
    x = new(ROWS, WIDEST_ROW - 1)
    kernels("rare.modulated_norm").forward(x, x, new(WIDEST_ROW - 1), x, 1e-6, 1.0, True)


@case(BF16, FP32)
def projected_streams(new):
    """The fewest streams have the widest tiles."""
    for count in (4, _MOST_STREAMS):
        both_ways("normed_projection", (new(ROWS, count * 4096), new(count * 4096, count * (count + 2))), 1e-6)


@case(BF16, smallest=FP32)
def rare_layers(new):
    mix = floats(ROWS, _MOST_STREAMS, _MOST_STREAMS)
    both_ways("sinkhorn", (mix,), 20, 1e-6)
    both_ways("stream_mix", (new(ROWS, _MOST_STREAMS, WIDTH), mix, new(ROWS, WIDTH), floats(ROWS, _MOST_STREAMS)))
    both_ways("neighbourhood", [new(2, ROWS, 512)] * 3, 7, 2, 0.1)
    kernels("rare.embedding").backward(new(ROWS, WIDTH), ids(ROWS), 64, 0)


@case(BF16, smallest=FP32)
def rare_losses(new):
    logits, target, row, module = new(ROWS, VOCABULARY), ids(ROWS), floats(ROWS), kernels("rare.row_losses")
    module.kl(logits, floats(ROWS, VOCABULARY), target, row, 0.5, 1e-9)
    module.cosine(logits, logits, target, row, 0.5, 0.5)
    module.softmax_statistics(logits, 0.5)
    module.scaled_softmax(logits, row, row, 0.5)
    *_, statistics = kernels("rare.variation").forward(logits, logits, target, -100)
    kernels("rare.variation").backward(row, row, logits, logits, target, statistics, -100)
    rows = ids(ROWS, _MOST_IDS), floats(ROWS, _MOST_IDS), row, row, row, row
    kernels("rare.score_centering").centre(logits, rows, 0.5, 1e-6, -1, 1, 2, centred=True, form="ppo clamp")
    values = new(2, ROWS)
    kernels("rare.clipped_policy").costs(floats(2, ROWS), values, (values,) * 3, 0.8, 1.2, 4.0, 0.1, weighted=True)


@case(BF16, FP32)
def attention(new):
    """Heads of 256 take the most, since they have two stages."""
    for size, *options in ((256, 30.0, 2**27, 2**62), (512, None, 0, 0)):
        q, k, settings = new(ROWS, 8, size), new(ROWS, 1, size), (ids(4, ROWS).int(), 1.0, *options)
        out, lse = kernels("attention").forward(q, k, k, settings)
        kernels("attention").backward(out, q, k, k, out, lse, settings)


@case(BF16)
def hoppers_attention(new):
    for size in (64, 128) if kernels("hopper").WARPS_APART and kernels("hopper").fits(new(8, 8)) else ():
        q, k, settings = new(ROWS, 8, size), new(ROWS, 1, size), (ids(4, ROWS).int(), 1.0, None, 0, 0)
        out, lse = kernels("warp_attention").forward(q, k, k, settings)
        kernels("warp_attention").backward(out, q, k, k, out, lse, settings)


@case(BF16, FP32)
def shared_prefixes(new):
    kernels("copies").summed(new(ROWS, 2048), ids(ROWS).int(), ids(ROWS + 1).int())


@case(BF16, FP32)
def recurrence(new):
    module, chunks = kernels("recurrence"), (ids(2).int(), ids(2).int())
    key = module.LARGEST_KEY_BYTES // new(0).element_size()
    k, v, state = new(ROWS, 2, key), new(ROWS, 4, 256), floats(1, 4, key, 256)
    inputs = module.Inputs(k, k, v, floats(ROWS, 4), new(ROWS, 4), state)
    if module.takes(k):
        module.forward(inputs, chunks, 1.0, True, True)
        module.backward(v, state, inputs, chunks, 1.0, True)


@case(BF16, smallest=FP32)
def convolution(new):
    inputs = new(ROWS, WIDTH), new(WIDTH, 8), new(WIDTH), ids(ROWS).int(), True
    kernels("convolution").backward(kernels("convolution").forward(*inputs), *inputs, (True, True, True))


@case(BF16)
def float8(new):
    if not torch.version.hip and torch.cuda.get_device_capability(0) >= (8, 9):
        stored = _float8.Blocks(torch.empty(WIDTH, WIDTH, dtype=_float8.E4M3), floats(2, 2), (WIDTH // 2,) * 2)
        _float8.by_rows(*[new(ROWS, 16384)] * 3)
        _float8.each_by_rows(stored, new(ROWS, WIDTH)), _float8.by_columns(stored, new(ROWS, WIDTH))
        x, wide, table = new(ROWS, 8192), new(ROWS, 16384), floats(1, ROWS, 128)
        kernels("norm").forward(x, x[0], None, x, NORM, casts=True)
        kernels("norm").backward(x, x, x, x[0], None, (True, True, False), NORM, casts=True)
        kernels("glu").forward(wide, wide, wide, "silu", cast_for=wide)
        kernels("glu").backward(*[wide] * 6, "silu", cast_for=wide)
        kernels("rope").rotate(*[x.view(1, ROWS, -1, 128)] * 4, table, table, (False, 2, None), True, [x] * 3)


@case(BF16, smallest=FP32)
def adamw(new):
    weight = torch.empty(WIDTH, dtype=BF16)
    kernels("adamw").step([(weight, new(WIDTH), *_adamw.State.zeros(weight))], 7, (0.5,) * 7)
