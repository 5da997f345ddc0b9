"""What every layer op promises."""

import itertools
import sys
from functools import partial

import pytest
import torch

from liger_dist import ops
from tests.compare import assert_close
from tests.ops.layers import as_tuple, check, randn

WIDTH = 24


def _rope(q, k):
    table = torch.arange(q.shape[1] * WIDTH, device=q.device, dtype=q.dtype).view(q.shape[1], WIDTH)
    return ops.rope(q, k, table.cos(), table.sin(), unsqueeze_dim=2)


# Each op and its inputs: x is (batch, length, 2, WIDTH), c is (batch, WIDTH, length), w a weight and a a scalar.
CASES = {
    "rms_norm": (partial(ops.rms_norm, eps=1e-6), "xw"),
    "add_rms_norm": (partial(ops.add_rms_norm, eps=1e-6), "xxw"),
    "layer_norm": (partial(ops.layer_norm, eps=1e-5), "xww"),
    "group_norm": (lambda x, weight, bias: ops.group_norm(x, 2, weight, bias, 1e-5), "cww"),
    "dyt": (ops.dyt, "xaww"),
    "swiglu": (ops.swiglu, "xx"),
    "joint_geglu": (ops.geglu, "x"),
    "rope": (_rope, "xx"),
}

pytestmark = pytest.mark.parametrize("name", CASES)


def case(name, device, batch=1, length=3, dtype=torch.float32):
    op, kinds = CASES[name]
    shapes = {"x": (batch, length, 2, WIDTH), "c": (batch, WIDTH, length), "w": (WIDTH,), "a": (1,)}
    return op, [randn(shapes[kind], device, dtype).requires_grad_() for kind in kinds]


def gradients(op, inputs, **options):
    return torch.autograd.grad(sum(out.sin().sum() for out in as_tuple(op(*inputs))), inputs, **options)


def test_float64_gradients_are_the_numerical_ones(name):
    assert torch.autograd.gradcheck(*case(name, "cpu", dtype=torch.float64), fast_mode=True)
    assert torch.autograd.gradgradcheck(*case(name, "cpu", dtype=torch.float64), fast_mode=True)


def test_any_inputs_may_be_frozen(device, name):
    op, inputs = case(name, device)
    for count in range(len(inputs)):
        for frozen in itertools.combinations(range(len(inputs)), count):
            check(op, op, *inputs, frozen=frozen)


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_empty_input_gives_zero_gradients(device, name, batch, length):
    op, inputs = case(name, device, batch, length)
    for grad, tensor in zip(gradients(op, inputs), inputs, strict=True):
        assert torch.equal(grad, torch.zeros_like(tensor))


def test_double_backward_is_right(device, name):
    def second(inputs):
        return torch.autograd.grad(sum(g.square().sum() for g in gradients(op, inputs, create_graph=True)), inputs)

    op, inputs = case(name, device)
    for actual, expected in zip(second(inputs), second([x.double() for x in inputs]), strict=True):
        assert_close(actual, expected)


def test_backward_twice_gives_the_same_bits_and_fires_hooks_once(device, name):
    op, inputs = case(
        name, device, batch=64 if device.type == "cuda" else 2, length=512 if device.type == "cuda" else 3
    )
    calls = []
    inputs[-1].register_hook(calls.append)
    loss = sum(out.sin().sum() for out in as_tuple(op(*inputs)))
    first, again = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, again))
    assert len(calls) == 2


def test_the_result_may_be_changed_in_place(device, name):
    op, inputs = case(name, device)
    frozen = [1] if name == "rope" else []
    check(
        lambda *args: as_tuple(op(*args))[0].mul_(2), lambda *args: as_tuple(op(*args))[0] * 2, *inputs, frozen=frozen
    )


def test_keeps_only_the_callers_own_tensors(device, name):
    op, inputs = case(name, device, length=16, dtype=torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = as_tuple(op(*inputs))
    others = [tensor for tensor in saved if not any(tensor is known for known in (*inputs, *results))]
    # RoPE's tables, and GroupNorm's statistics.
    assert sum(tensor.numel() for tensor in others) <= {"rope": 2 * 16 * WIDTH, "group_norm": 6}.get(name, 0)


def test_compiles_into_one_graph(triton_device, name):
    op, inputs = case(name, triton_device)
    torch.compiler.reset()
    check(torch.compile(op, fullgraph=True, backend="aot_eager"), op, *inputs)


@pytest.mark.gpu
def test_a_settled_launch_follows_types_alignment_and_streams(name):
    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x.detach()).requires_grad_()

    for dtype in (torch.bfloat16, torch.float32, torch.bfloat16):
        op, inputs = case(name, "cuda", 2, 16, dtype)
        first = gradients(op, inputs)
        for index in range(len(inputs)):
            moved = [shifted(x) if i == index else x for i, x in enumerate(inputs)]
            for found, right in zip(gradients(op, moved), first, strict=True):
                assert_close(found, right.double())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = [torch.zeros_like(x) for x in inputs]
            torch.cuda._sleep(10**7)
            late = [target.copy_(x.detach()).requires_grad_() for target, x in zip(late, inputs, strict=True)]
            assert all(map(torch.equal, gradients(op, late), first))


@pytest.mark.gpu
def test_frozen_inputs_get_no_buffer(name):
    def allocations(inputs):
        out = as_tuple(op(*inputs))[0]
        grad = torch.ones_like(out)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        torch.autograd.grad(out, inputs[0], grad)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    op, inputs = case(name, "cuda")
    assert allocations([inputs[0], *(x.detach() for x in inputs[1:])]) == 1


@pytest.mark.gpu
def test_a_new_length_or_batch_compiles_nothing(name):
    def compiled():
        from triton import JITFunction

        modules = [module for key, module in sys.modules.items() if key.startswith("liger_dist_kernels.")]
        kernels = {id(value): value for module in modules for value in vars(module).values()}.values()
        return sum(len(cache[0]) for k in kernels if isinstance(k, JITFunction) for cache in k.device_caches.values())

    gradients(*case(name, "cuda", 2, 3, torch.bfloat16))
    before = compiled()
    for batch, length in ((1, 1), (1, 16), (3, 17), (16, 2048)):
        gradients(*case(name, "cuda", batch, length, torch.bfloat16))
    assert compiled() == before > 0
