"""Liger's layers and their functions against float64 formulas, on both paths."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from liger_dist.compat import ops as liger_ops
from liger_dist.compat import transformers as liger
from liger_dist.compat.transformers import functional as fn
from tests.compare import assert_close
from tests.ops.layers import LAYOUTS, check, randn

SEEDS = pytest.mark.parametrize("seed", range(4))


def draws(seed, device):
    """A way to choose, and one to make tensors of this seed's dtype in any layout."""
    pick, dtype = random.Random(seed).choice, (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    return pick, lambda *shape: randn(shape, device, dtype, pick(LAYOUTS))


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def sparsemax(x, dim=-1):
    """By bisection on the threshold, and then exactly on the support."""
    high = x.detach().amax(dim, keepdim=True)
    low = high - 1
    for _ in range(60):
        middle = (low + high) / 2
        over = (x.detach() - middle).relu().sum(dim, keepdim=True) > 1
        low, high = middle.where(over, low), high.where(over, middle)
    support = x > high
    return (x - (x.where(support, 0).sum(dim, keepdim=True) - 1) / support.sum(dim, keepdim=True)).where(support, 0)


@SEEDS
def test_softmax_and_sparsemax(device, seed):
    pick, new = draws(seed, device)
    x, dim = new(*[(3, 2, 37), (5, 8), (4, 3, 130), (2, 17000)][seed]), pick([0, -1]) if seed < 2 else -1
    check(liger.LigerSoftmax(), lambda x: x.softmax(-1), x, grad_layout=pick(LAYOUTS))
    check(liger.LigerSparsemax(dim), partial(sparsemax, dim=dim), x / 4, grad_layout=pick(LAYOUTS))


@pytest.mark.parametrize("width", [5, 17000])
def test_masked_and_tied_logits(device, width):
    x = torch.full((1, width), -torch.inf, device=device)
    x[0, -2:] = 1e4
    for op in (fn.liger_softmax, fn.liger_sparsemax):
        assert torch.equal(op(x), (x > 0) / 2)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (2, 3), "padding": (1, 2), "dilation": 2, "groups": 2, "sparse": True},
        {"kernel_size": 3, "stride": 2, "bias": False},
    ],
    ids=str,
)
def test_multi_token_attention(device, options, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def formula(m, scores):
        masked = scores.masked_fill(torch.ones(7, 7, device=device).triu(1) > 0, -1e9)
        span, (rows, columns) = m.dilation[0] * (m.kernel_size[0] - 1), m.padding
        padded = F.pad(sparsemax(masked) if m.sparse else masked.softmax(-1), (columns, columns, span, 2 * rows - span))
        return F.conv2d(padded, m.weight, m.bias, m.stride, 0, m.dilation, m.groups).tril()

    check_module(liger.LigerMultiTokenAttention(2, 4, **options), formula, randn((2, 2, 7, 7), device))


def check_module(module, formula, *inputs):
    """`formula(module, *inputs)` runs on a float64 copy."""
    module = module.to(inputs[0].device)
    for parameter in module.parameters():
        parameter.data = 0.3 * torch.randn_like(parameter)
    exact = copy.deepcopy(module).double()
    check(module, partial(formula, exact), *inputs)
    for (name, found), right in zip(module.named_parameters(), exact.parameters(), strict=True):
        if right.grad.norm() > 1e-9:  # a softmax takes no notice of the keys' bias
            assert_close(found.grad, right.grad, what=name)


@SEEDS
def test_poly_norm(device, seed):
    pick, new = draws(seed, device)

    def formula(x, w, b):
        return w[0] * rms(x**3, 0.1) + w[1] * rms(x**2, 0.1) + w[2] * rms(x, 0.1) + b

    x = new(2, 3, pick([7, 48, 130]))
    check(partial(fn.liger_poly_norm, eps=0.1), formula, x, new(3), new(1)[0], frozen=[(), (0,), (1, 2), ()][seed])
    check_module(liger.LigerPolyNorm(0.1), lambda m, x: formula(x, m.weight, m.bias), x.float())


@pytest.mark.parametrize(("seed", "rows"), list(enumerate([(), (3,), (3, 1), (3, 5), (1, 5), (3, 5)])))
def test_modulated_rms_norm(device, seed, rows):
    pick, new = draws(seed, device)
    offset, mode, width = pick([0.0, 1.0]), ("llama", "gemma", "none")[seed // 2], pick([7, 48])

    def formula(x, weight, scale, shift):
        scale, shift = (it[:, None] if it is not None and it.ndim == 2 else it for it in (scale, shift))
        return rms(x, 0.1) * (1 if weight is None else offset + weight) * (1 + scale) + (0 if shift is None else shift)

    op = partial(fn.liger_modulated_rms_norm, eps=0.1, offset=offset, casting_mode=mode)
    x, scale = new(3, 5, width), new(*rows, width)
    check(op, formula, x, None if seed == 1 else new(width), scale, None if seed == 2 else new(*rows, width))
    module = liger.LigerModulatedRMSNorm(width, 0.1, offset, mode, elementwise_affine=seed != 3)
    check_module(module, lambda m, x, scale: formula(x, m.weight, scale, None), x.float(), scale.float())


@pytest.mark.parametrize("name", [name for name in liger.__all__ if name.startswith("LigerRMSNormFor")])
def test_each_models_norm_starts_as_the_plain_one(name):
    module, x = getattr(liger, name)(8), torch.randn(3, 8)
    assert_close(module(x), rms(x.double(), 1e-6))
    check_module(module, lambda m, x: rms(x, 1e-6) * (m.offset + m.weight), x)


@pytest.mark.parametrize("mode", ["llama", "gemma", "none"])
def test_the_casting_mode_decides_where_a_norm_rounds(device, mode):
    x, weight = randn((9, 64), device, torch.bfloat16), randn((64,), device)
    normed = rms(x.double(), 1e-6)
    right = ((normed if mode == "gemma" else normed.bfloat16()) * weight).bfloat16()
    for found in (
        fn.liger_rms_norm(x, weight, 1e-6, 0, mode),
        fn.liger_modulated_rms_norm(x, weight, 0 * weight, None, 1e-6, 0, mode),
    ):
        assert found.dtype == torch.bfloat16 and (found == right).float().mean() > 0.98
    scale = torch.zeros_like(weight, requires_grad=True)
    fn.liger_modulated_rms_norm(x, None, scale, None, 1e-6, 0, mode).sum().backward()
    assert_close(scale.grad, (normed if mode == "gemma" else normed.bfloat16().double()).sum(0), 1e-4)


def test_the_functions_of_the_common_layers(device):
    x, y, (w, b), (c, d) = randn((2, 6, 8), device), randn((2, 6, 8), device), *(randn((2, n), device) for n in (8, 6))
    check(fn.liger_swiglu, lambda a, b: F.silu(a) * b, x, y)
    check(fn.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, x, y)
    check(liger.LigerReLUSquared(), lambda x: x.relu() ** 2, x)
    check(partial(fn.liger_layer_norm, eps=0.1), lambda x, w, b: F.layer_norm(x, (8,), w, b, 0.1), x, w, b)
    check(lambda *t: fn.liger_group_norm(*t, 6, 2, 0.1), lambda x, w, b: F.group_norm(x, 2, w, b, 0.1), x, c, d)
    check(fn.liger_dyt, lambda x, a, w, b: w * (a * x).tanh() + b, x, c[:1], w, b)
    check(
        lambda *t: fn.liger_fused_add_rms_norm(*t, 0.1, 1.0),
        lambda x, r, w: (rms(x + r, 0.1) * (1 + w), x + r),
        x,
        y,
        w,
    )


@SEEDS
def test_embedding(device, seed):
    pick, new = draws(seed, device)
    ids, padding = torch.randint(6, (3, 9), device=device).to(pick([torch.int32, torch.int64])), [None, 2, -2, 0][seed]
    module, kept = liger.LigerEmbedding(7, 5, padding), (ids != (-1 if padding is None else padding % 7))[..., None]

    def op(weight):
        return torch.func.functional_call(module, {"weight": weight}, ids)

    check(op, lambda weight: weight[ids] * kept, new(7, pick([5, 1100])), grad_layout=pick(LAYOUTS))


def neighbourhood(q, k, v, window, dilation, scale):
    gap = (position := torch.arange(q.shape[-2], device=q.device))[:, None] - position
    return F.scaled_dot_product_attention(
        q, k, v, (gap % dilation == 0) & (gap.abs() <= window // 2 * dilation), scale=scale
    )


@SEEDS
def test_neighbourhood_attention(device, seed):
    pick, new = draws(seed, device)
    shape, options = (
        (2, 1, *[(37, 64), (9, 5), (40, 48), (3, 16)][seed]),
        (pick([3, 5, 9]), pick([1, 2]), pick([None, 0.3])),
    )
    tensors, frozen = (new(*shape) for _ in range(3)), (1, 2) if seed == 2 else ()
    check(
        lambda *t: fn.liger_fused_neighborhood_attention(*t, *options),
        lambda *t: neighbourhood(*t, *options),
        *tensors,
        frozen=frozen,
    )


def test_neighbourhood_attention_layer():
    def formula(m, x):
        inward = m.attention.q_proj, m.attention.k_proj, m.attention.v_proj
        heads = neighbourhood(*(it(m.layer_norm(x)).view(2, 9, 2, 4).transpose(1, 2) for it in inward), 3, 2, 0.3)
        return x + m.attention.out_proj(heads.transpose(1, 2).reshape(x.shape))

    settings, x = liger.LigerFusedNeighborhoodAttentionConfig(8, 2, 3, 2, scale=0.3).to_dict(), torch.randn(2, 9, 8)
    check_module(liger.LigerFusedNeighborhoodAttentionLayer(**settings), formula, x)
    assert torch.equal(liger.LigerFusedNeighborhoodAttentionLayer(**settings | {"dropout": 1.0})(x), x)


@SEEDS
def test_attention_residuals(device, seed):
    pick, new = draws(seed, device)

    def formula(blocks, query, weight):
        return ((rms(blocks, 0.1) * weight @ query).softmax(0)[..., None] * blocks).sum(0)

    width = pick([7, 48])
    tensors = new([3, 5, 2, 34][seed], *[(2, 7), (3,), (3,), (2,)][seed], width), new(width) / 4, new(width)
    check(lambda v, *more: fn.liger_attn_res(list(v) if seed == 1 else v, *more, 0.1), formula, *tensors)


def coefficients(x, phi, b, pre, post, res):
    streams = x.shape[-2]
    z = (rms(x.flatten(-2), 0.1) @ phi).split([streams, streams, streams**2], -1)
    mix = (z[2] * res + b[2 * streams :]).unflatten(-1, (streams, streams)).softmax(-1) + 0.01
    for step in range(5):
        mix = mix / (mix.sum(-1 if step % 2 else -2, keepdim=True) + 0.01)
    return (z[0] * pre + b[:streams]).sigmoid() + 0.2, (z[1] * post + b[streams : 2 * streams]).sigmoid() * 1.5, mix


def written(x, update, gains, mix):
    return mix @ x + gains[..., None] * update[..., None, :]


MHC = {"allow_fp32": True, "tmax": 3, "rms_eps": 0.1, "pre_eps": 0.2, "sinkhorn_eps": 0.01, "post_mult": 1.5}


@SEEDS
def test_hyper_connections(device, seed):
    _, new = draws(seed, device)
    tokens, streams, width = [(37, 4, 40), (3, 3, 7), (5, 2, 1100), (2, 6, 16)][seed]
    x, outputs = new(1, tokens, streams, width), streams * (streams + 2)
    small = randn((outputs,), device), *(1 + randn((3,), device) / 4)
    check(partial(fn.liger_mhc_coeffs, **MHC), coefficients, x, new(streams * width, outputs) / width**0.5, *small)
    x = x[:, :3]
    weights, gains, mix = (randn((*x.shape[:-1], *more), device) for more in ((), (), (streams,)))

    def both(x, update, weights, gains, mix):
        return written(x, update, gains, mix), (x * weights[..., None]).sum(-2)

    found = check(partial(fn.liger_mhc_apply, return_x_in=True), both, x, new(*x.shape[:2], width), weights, gains, mix)
    assert {it.dtype for it in found} == {x.dtype}


def test_hyper_connection_module(device):
    def formula(m, x):
        pre, post, mix = coefficients(x, m.phi, m.b, m.alpha_pre, m.alpha_post, m.alpha_res)
        return written(x, m.layer((x * pre[..., None]).sum(-2)), post, mix)

    module = liger.LigerMHC(torch.nn.Linear(8, 8), hc=2, c=8, phi_dtype=torch.float32, **MHC)
    check_module(module, formula, randn((5, 2, 8), device))


@pytest.mark.parametrize("sizes", [(1, 4, 1), (37, 280, 130), (130, 512, 16)], ids=str)
def test_int8_times_int2(device, sizes):
    a = torch.randint(-128, 128, sizes[:2], device=device, dtype=torch.int8)
    weights = torch.randint(-1, 3, sizes[1:], device=device)
    packed = liger_ops.pack_weights(weights)
    assert torch.equal(liger_ops.unpack_weights(packed), weights.int())
    assert torch.equal(packed.long() % 4 - 1, weights[: len(packed)])
    assert torch.equal(liger_ops.matmul(a, packed), (a.double() @ weights.double()).int())


def config(**more):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_kv_shared_layers": 1}
    return SimpleNamespace(**sizes | {"hidden_act": "silu", "mlp_multipliers": (0.7, 1.3)} | more)


def gated(m, x, activation=F.silu):
    return m.down_proj(activation(m.gate_proj(x)) * m.up_proj(x))


def falcon(m, x):
    return 1.3 * gated(m, x, lambda z: F.silu(0.7 * z))


geglu = partial(gated, activation=partial(F.gelu, approximate="tanh"))
MLPS = [
    ("LigerMLP", (config(),), gated),
    ("LigerMLP", (config(mlp_bias=True),), gated),
    ("LigerFalconH1MLP", (config(),), falcon),
    ("LigerFalconH1SwiGLUMLP", (config(),), falcon),
    ("LigerFalconH1SwiGLUMLP", (config(mlp_bias=True),), falcon),
    ("LigerQwen3MoeSwiGLUMLP", (config(), 5), gated),
    ("LigerHunyuanV1SwiGLUMLP", (config(), 0), gated),
    ("LigerSwiGLUMLPForMuseGlimmer", (config(hidden_act=None, hidden_activation="silu"),), gated),
    ("LigerTiledSwiGLUMLP", (config(),), gated),
    ("LigerTiledGEGLUMLP", (config(hidden_act="gelu_new"), 3), geglu),
    ("LigerGEGLUMLPForGemma4", (config(use_double_wide_mlp=True), 1), geglu),
    ("LigerBlockSparseTop2MLP", (config(),), lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x))),
]


@pytest.mark.parametrize(("name", "arguments", "formula"), MLPS)
def test_mlps(device, name, arguments, formula):
    check_module(getattr(liger, name)(*arguments), formula, randn((2, 11, 8), device, layout="transposed"))


def test_a_gradient_that_a_hook_has_seen_is_not_overwritten(device):
    module, seen = liger.LigerSwiGLUMLP(config()).to(device), []
    module.down_proj.register_full_backward_hook(lambda module, grads, _: seen.extend((grads[0], grads[0].clone())))
    module(randn((3, 8), device)).sum().backward()
    assert torch.equal(*seen)


def test_gemma_4_doubles_only_the_layers_that_share_keys():
    widths = [liger.LigerGEGLUMLPForGemma4(config(use_double_wide_mlp=True), i).intermediate_size for i in (None, 0, 1)]
    assert widths == [12, 12, 24]


@pytest.mark.parametrize("name", ["LigerMLP", "LigerTiledSwiGLUMLP"])
def test_an_mlp_that_recomputes_keeps_nothing_wide_and_runs_hooks(device, name):
    module, x, widths = getattr(liger, name)(config()).to(device), randn((2, 11, 8), device), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: (widths.add(it.shape[-2:]), it)[1], lambda it: it):
        module(x)
    assert widths and all(shape[-1] == 8 or shape == (8, 12) for shape in widths if len(shape) == 2)
    module.up_proj.register_forward_hook(lambda module, inputs, output: 0 * output)
    assert not module(x).any()


def test_experts(device):
    chosen = torch.rand(2, 5, 4, device=device).topk(2).indices

    def formula(m, x, scores):
        gate, up = (m.gate_up_proj[chosen] @ x[..., None, :, None]).chunk(2, -2)
        return ((m.down_proj[chosen] @ (F.silu(gate) * up))[..., 0] * scores[..., None]).sum(-2)

    class Routed(liger.LigerExperts):
        def forward(self, x, scores):
            return super().forward(x, chosen, scores)

    check_module(Routed(config(num_local_experts=4)), formula, randn((2, 5, 8), device), randn((2, 5, 2), device))


def test_rotary_functions(device):
    (q, k), angles = randn((2, 2, 5, 3, 8), device), randn((3, 2, 5, 4), device)

    def turned(angles, heads, interleaved=False):
        def one(x):
            pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
            z = torch.complex(*pairs) * (1j * angles.double().unsqueeze(heads)).exp()
            return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat((z.real, z.imag), -1)

        return lambda q, k: (one(q), one(k))

    def given(op, *tables):
        return lambda q, k: op(q, k, *tables)

    table, (cos, sin) = (1j * angles[0]).exp(), (angles.cos().tile(2), angles.sin().tile(2))
    for form in (table, torch.view_as_real(table)):
        check(given(liger.liger_llama4_text_rotary_pos_emb, form), turned(angles[0], -2, True), q, k)
    check(given(liger.liger_llama4_vision_rotary_pos_emb, table[0, :, None]), turned(angles[0, 0], -2, True), q, k)
    check(given(liger.liger_rotary_pos_emb_vision, cos[0, 0], sin[0, 0]), turned(angles[0, 0], -2), q[0], k[0])
    first = q.transpose(0, 1), k.transpose(0, 1)
    check(
        given(liger_ops.LigerStridedRopeFunction.apply, cos[0, 0], sin[0, 0]), turned(angles[0, 0, :, None], -2), *first
    )
    q, k, mixed = (
        q.transpose(1, 2),
        k.transpose(1, 2),
        torch.cat((angles[0, ..., :2], angles[1, ..., 2:3], angles[2, ..., 3:]), -1),
    )
    check(given(fn.liger_qwen2vl_mrope, cos, sin, [2, 1, 1]), turned(mixed, 1), q, k)
    check(given(liger.liger_rotary_pos_emb_gpt_oss, cos[0, ..., :4], sin[0, ..., :4]), turned(angles[0], 1), q, k)
    check(given(fn.liger_rope, cos[0], sin[0], torch.arange(5)[None]), turned(angles[0], 1), q, k)


@pytest.mark.parametrize("op", [fn.liger_softmax, fn.liger_sparsemax, lambda x: fn.liger_attn_res(x, x[0], x[1])])
def test_second_derivatives(triton_device, op):
    def penalty_gradient(x):
        (grad,) = torch.autograd.grad(op(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x = randn((3, 6), triton_device) / 2
    assert_close(penalty_gradient(x.clone()), penalty_gradient(x.double()))


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fn.liger_modulated_rms_norm(X, None, torch.ones(4, 4)), "must divide"),
        (lambda: fn.liger_modulated_rms_norm(X, None, X, X[0]), "as many rows"),
        (lambda: fn.liger_rms_norm(X, None, 0.1, 0, "lama"), "casting_mode must be one of"),
        (lambda: fn.liger_poly_norm(X, X[0, 0], X[0, 0, 0]), r"weight must have shape \(3,\)"),
        (lambda: fn.liger_fused_neighborhood_attention(X, X, X[:1]), "one shape"),
        (lambda: fn.liger_multi_token_attention(X, X), "length, length"),
        (lambda: fn.liger_mhc_coeffs(X, X, X, X, X, X), "allow_fp32=True"),
        (lambda: fn.liger_mhc_pre(X, X), "h_pre must have shape"),
        (lambda: liger.LigerMLP(config(hidden_act="gelu")), "use LigerGEGLUMLP"),
        (lambda: liger_ops.pack_weights(3 * X.long()), "from -1 to 2"),
        (lambda: liger_ops.matmul(X[0].char(), X[0].byte()), "four columns"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
