"""Torch's own machinery on every public op: `torch.func`, forward mode, export, fake tensors and compiled autograd."""

import math
from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx

from liger_dist import nn, ops
from liger_dist.compat import ops as functions
from liger_dist.compat.transformers import functional as fn
from tests.compare import assert_close
from tests.losses import cases
from tests.losses.cases import CLASSES, WIDTH, tensors


def tiled(t):
    def mlp(weight, x):
        return ops.swiglu(x @ weight.T, x @ weight.T + 1)

    return functions.LigerTiledMLPFunction.apply(mlp, t.w, t.x, 2)


def streams(t):
    phi, bias, alpha = t.w.T.repeat(3, 2)[:, :15], t.z[0].flatten()[:15], t.b[0]
    return fn.liger_mhc_forward(t.x, torch.tanh, phi, bias, alpha, alpha, alpha, allow_fp32=True, tmax=2)


def attention(t):
    q, k = t.x.reshape(6, 4, 4), t.ref_x.reshape(6, 4, 4)
    return ops.attention(q, k[:, :2], k[:, 2:], cu_seqlens=[0, 2, 6], window=3, sinks=t.b[:4])


def experts(t):
    weights = t.ref_x.reshape(3, 4, WIDTH), t.w[:6].reshape(3, WIDTH, 2)
    return ops.experts(t.x[:, 0], t.ids[:, :2] % 4, t.each[:, :2], *weights)


def heads(x):
    return x[:, None]


LAYERS = {
    "rms_norm": ("x w", lambda t: ops.rms_norm(t.x, t.w[0], 1e-6)),
    "add_rms_norm": ("x ref_x w", lambda t: ops.add_rms_norm(t.x, t.ref_x, t.w[0], 1e-6)),
    "layer_norm": ("x w", lambda t: ops.layer_norm(t.x, t.w[0], t.w[1], 1e-5)),
    "group_norm": ("x w", lambda t: ops.group_norm(t.x.mT, 2, t.w[0], t.w[1], 1e-5)),
    "dyt": ("x w b", lambda t: ops.dyt(t.x, t.b[0], t.w[0], t.w[1])),
    "swiglu": ("x ref_x", lambda t: ops.swiglu(t.x, t.ref_x)),
    "geglu": ("x", lambda t: ops.geglu(t.x)),
    "rope": ("x ref_x", lambda t: ops.rope(heads(t.x), heads(t.ref_x), t.w[:3].cos(), t.w[:3].sin())),
    "Liger's norm": ("x w", lambda t: fn.liger_rms_norm(t.x * 2, t.w[0], 1e-6)),
    "Liger's gate": ("x ref_x", lambda t: fn.liger_swiglu(t.x * 2, t.ref_x * 2)),
    "mlp": ("x w ref_w", lambda t: functions.LigerMLPFunction.apply(t.x, t.w, t.ref_w, t.w.T)),
    "tiled": ("x w", tiled),
    "relu_squared": ("x", lambda t: fn.liger_relu_squared(t.x)),
    "softmax": ("x", lambda t: fn.liger_softmax(t.x)),
    "sparsemax": ("x", lambda t: fn.liger_sparsemax(t.x + t.w[0] / 7)),
    "poly_norm": ("x b", lambda t: fn.liger_poly_norm(t.x, t.b[:3], t.b[3])),
    "modulated": ("x ref_x", lambda t: fn.liger_modulated_rms_norm(t.x * 2, t.w[0], t.ref_x * 2)),
    "embedding": ("w", lambda t: functions.LigerEmbeddingFunction.apply(t.w, t.ids, 1)),
    "neighbours": ("x ref_x", lambda t: fn.liger_fused_neighborhood_attention(*map(heads, (t.x, t.ref_x, t.x)), 3)),
    "multi-token": ("x w", lambda t: fn.liger_multi_token_attention(heads(t.x[..., :3]), t.w[None, None, :2, :2])),
    "attn_res": ("x w", lambda t: fn.liger_attn_res(t.x, t.w[0], t.w[1])),
    "attention": ("x ref_x b", attention),
    "experts": ("x ref_x w each", experts),
    "streams": ("x w", streams),
}
ALL = LAYERS | cases.CASES
FUSED = LAYERS | cases.OPS


def bound(name, t):
    return cases.bound(name, t, ALL)


def exact(name, **replaced):
    """The value and the gradients, by ordinary autograd in float64."""
    function, inputs = bound(name, tensors(dtype=torch.float64))
    return (value := function(*inputs, **replaced)), *grad(value, inputs)


def assert_all_close(found, right, tolerance=2e-5):
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, tolerance)


def other_labels(t):
    mask = t.mask.roll(1, 1) | (t.ids == 3)
    return {"mask": mask, "y": t.ids.masked_fill(~mask, -100)}


@pytest.mark.parametrize("name", ALL)
def test_torch_func_and_forward_mode(triton_device, name):
    function, inputs = bound(name, tensors(triton_device, fill=None if name in LAYERS else math.nan))
    inputs, (value, *gradients) = tuple(it.detach() for it in inputs), exact(name)
    each = tuple(range(len(inputs)))
    assert_all_close(torch.func.grad(function, each)(*inputs), gradients)
    tangents = tuple(it.to(triton_device, torch.float32) for it in gradients)
    slope = sum(it.square().sum() for it in gradients)
    assert_all_close(torch.func.jvp(function, inputs, tangents), (value, slope))
    with forward_ad.dual_level():
        assert_all_close(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents))), (value, slope))


@pytest.mark.parametrize("name", ALL)
def test_gradients_for_each_sample_with_labels_of_its_own(triton_device, name):
    function, inputs = bound(name, t := tensors(triton_device))
    others = other_labels(t)
    batched = [torch.stack((it, it)).detach() for it in inputs]
    labels = {key: torch.stack((getattr(t, key), it)) for key, it in others.items()}
    found = torch.func.vmap(torch.func.grad(lambda given, labels: function(*given, **labels)))(batched, labels)
    assert_all_close([it[0] for it in found], exact(name)[1:])
    assert_all_close([it[1] for it in found], exact(name, **other_labels(tensors()))[1:])


@pytest.mark.parametrize("name", sorted(FUSED.keys() - {"tiled"}))  # torch's checkpoint takes no batch
def test_a_batch_of_backwards_through_an_ordinary_forward(device, name):
    function, inputs = bound(name, tensors(device))
    value, factors = function(*inputs), torch.tensor([2.0, -1.0], device=device)
    right = [torch.stack((2 * it, -it)) for it in exact(name)[1:]]
    found = grad(value, inputs, factors, retain_graph=True, is_grads_batched=True)
    assert_all_close(found, right)
    assert not any(it.requires_grad for it in found)
    assert_all_close(torch.func.vmap(lambda factor: grad(value, inputs, factor))(factors), right)


@pytest.mark.parametrize("name", ALL)
def test_tensors_with_no_values(triton_device, name):
    def check(t):
        function, inputs = bound(name, t)
        assert [it.shape for it in grad(function(*inputs), inputs)] == [it.shape for it in inputs]

    check(tensors("meta"))
    if name in FUSED:
        real, mode = tensors(triton_device), FakeTensorMode()
        with mode:
            check(cases.Tensors(**{key: mode.from_tensor(it) for key, it in vars(real).items()}))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs, others):
        return self.function(*inputs, **others)


def traced(name, device, trace):
    """The traced program must follow other labels than those that it was traced with."""
    function, inputs = bound(name, t := tensors(device))
    others = {key: it for key, it in vars(t).items() if key not in ALL[name][0].split()}
    program = trace(Calls(function), (inputs, others))
    value = program(inputs, others | other_labels(t))
    assert_all_close((value, *grad(value, inputs)), exact(name, **other_labels(tensors())))


@pytest.mark.parametrize(
    "name",
    [
        *cases.OPS,
        "attention",
        "experts",
        "rope",
        "Liger's gate",
        "streams",
        "tiled",
        "Liger's orpo",
        "Liger's dapo",
        "dpo",
    ],
)
def test_export(triton_device, name):
    traced(name, triton_device, lambda *it: torch.export.export(*it).module())


def by_make_fx(module, given):
    graph = make_fx(lambda both: module(*both))(list(given))
    return lambda *both: graph(list(both))


TRACERS = {
    "strict": lambda *it: torch.export.export(*it, strict=True).module(),
    "make_fx": by_make_fx,
    "jit": partial(torch.jit.trace, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["linear", "logits", "distillation", "rms_norm", "dpo"])
def test_other_tracers(triton_device, name, tracer):
    traced(name, triton_device, TRACERS[tracer])


def test_the_head_exports_with_any_number_of_tokens(triton_device):
    head, t = nn.LinearCrossEntropy(WIDTH, CLASSES, device=triton_device), tensors(triton_device)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(head, (t.x, t.y), dynamic_shapes=(rows, rows)).module()
    assert_close(program(t.x[:2], t.y[:2]), head(t.x[:2], t.y[:2]))


def test_a_traced_label_out_of_range_still_raises():
    t = tensors()
    for label in (-1, CLASSES):
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.func.grad(ops.linear_cross_entropy)(t.x, t.w, torch.full_like(t.y, label))


def test_a_compiled_transform_is_one_graph(triton_device):
    function, inputs = bound("linear", tensors(triton_device))
    compiled = torch.compile(torch.func.grad(function, (0, 1, 2)), backend="eager", fullgraph=True)
    assert_all_close(compiled(*inputs), exact("linear")[1:])


def test_torch_compile_leaves_the_loss_fused(triton_device):
    t = tensors(triton_device)
    loss = torch.compile(lambda x: ops.linear_cross_entropy(x * 2, t.w, t.y), backend="eager")(t.x.requires_grad_())
    assert loss.grad_fn.name() == "_SummedBackward"


@pytest.mark.parametrize(
    "names",
    [("linear", "logits in place", "add_rms_norm", "Liger's gate"), pytest.param(FUSED, marks=pytest.mark.gpu)],
    ids=["some", "all"],
)
def test_compiled_autograd(device, names):
    """In one graph, since each takes seconds. The parameters' gradients add up over two backwards."""
    torch.compiler.reset()
    total, leaves, right = 0, [], []
    for name in sorted({*names} - {"tiled"}):
        function, inputs = bound(name, tensors(device))
        leaves += (own := [torch.nn.Parameter(it) for it in inputs])
        total, right = total + function(*own), [*right, *exact(name)[1:]]
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward(retain_graph=True)
        total.backward(torch.tensor(2.0, device=device))
    assert_all_close([it.grad / 3 for it in leaves], right)


def test_compiled_autograd_uses_one_graph_for_other_values(triton_device):
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for step, stance in enumerate(("default", "fail_on_recompile")):
        function, inputs = bound("linear", t := tensors(triton_device))
        value = function(*inputs, y=t.y.roll(step))
        with compiled_autograd._enable(compiler), torch.compiler.set_stance(stance):
            value.backward()
        assert_all_close([it.grad for it in inputs], exact("linear", y=t.y.roll(step).cpu())[1:])


@pytest.mark.parametrize("name", LAYERS)
def test_after_its_backward_a_node_holds_nothing(triton_device, name):
    function, inputs = bound(name, tensors(triton_device))
    (value := function(*inputs)).backward()
    pending, ours = [value.grad_fn], []
    while pending:
        node = pending.pop()
        pending += [it for it, _ in node.next_functions if it is not None]
        ours += [vars(node)] if hasattr(node, "_forward_cls") else []
    assert ours and all(it == {"freed": True} for it in ours)
