import random
from functools import partial

import pytest
import torch

from liger_dist.ops import rope
from tests.compare import assert_close
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn

TABLES = (2, 3)


def reference(q, k, cos, sin, interleaved=False, unsqueeze_dim=1, sections=None):
    """`rotate` as a matrix, and the sections as an index."""
    rot = cos.shape[-1]
    pairs = torch.arange(rot // 2)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + rot // 2)
    rotate = torch.zeros(rot, rot, dtype=torch.float64)
    rotate[second, first], rotate[first, second] = -1, 1
    if sections:
        index = torch.arange(3).repeat_interleave(torch.tensor(sections)).repeat(2).to(q.device).expand(cos[:1].shape)
        cos, sin = cos.gather(0, index)[0], sin.gather(0, index)[0]
    cos, sin = ((table if table.dim() == 3 else table[None]).unsqueeze(unsqueeze_dim) for table in (cos, sin))
    return tuple(
        torch.cat((x[..., :rot] * cos + x[..., :rot] @ rotate.to(x.device) * sin, x[..., rot:]), -1)
        for x in (q, k)
        if x is not None
    )


@DTYPES
@pytest.mark.parametrize("interleaved", [False, True])
def test_matches_float64_with_tables_whose_halves_differ(device, dtype, interleaved):
    q, k = (randn((2, heads, 3, 128), device, dtype, "transposed") for heads in (20, 4))
    ops = (partial(op, interleaved=interleaved) for op in (rope, reference))
    check(*ops, q, k, *randn((2, 2, 3, 128), device, dtype), frozen=TABLES)


@pytest.mark.parametrize("seed", range(18))
def test_any_shape_strides_and_options(device, seed):
    pick = random.Random(seed).choice
    dim, rot = pick([(2, 2), (16, 16), (24, 24), (80, 20), (9, 6), (160, 32)])
    sections = (rot // 8, rot // 4, rot // 2 - rot // 8 - rot // 4) if seed % 3 == 0 else None
    options = {"interleaved": pick([False, True]), "unsqueeze_dim": pick([1, 2]), "sections": sections}
    dtypes, seq = [torch.float32, torch.bfloat16], pick([1, 3])
    q, k = (
        randn(
            (2, heads, seq, dim) if options["unsqueeze_dim"] == 1 else (2, seq, heads, dim), device, pick(dtypes), how
        )
        for heads, how in ((pick([1, 5]), LAYOUTS[seed % 6]), (2, pick(LAYOUTS)))
    )
    lead = (3, pick([1, 2])) if sections else pick([(), (1,), (2,)])
    layout = pick(LAYOUTS)
    cos, sin = (randn((*lead, seq, rot), device, pick(dtypes), how) for how in (layout, pick([layout, "contiguous"])))
    k = pick([k, k, None])
    ops = partial(rope, **options), partial(reference, **options)
    results = check(*ops, q, k, cos, sin, frozen=TABLES, grad_layout=pick(LAYOUTS))
    assert [out.dtype for out in results] == [x.dtype for x in (q, k) if x is not None]


def test_sections_are_qwen2_vls(device):
    q, k = (randn((2, heads, 3, 128), device, torch.bfloat16, "transposed") for heads in (7, 1))
    ops = (partial(op, sections=[16, 24, 24]) for op in (rope, reference))
    check(*ops, q, k, *randn((2, 3, 2, 3, 128), device, torch.bfloat16), frozen=TABLES)


@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
def test_complex_table(device, layout):
    angles = randn((2, 3, 8), device, layout=layout)
    table = torch.polar(torch.full_like(angles, 1.5), angles).conj()

    def stock(*heads):
        pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in heads)
        return tuple(torch.view_as_real(x * table[:, :, None]).flatten(3) for x in pairs)

    q, k = randn((2, 3, 4, 16), device), randn((2, 3, 2, 16), device)
    check(lambda q, k: rope(q, k, table, None, unsqueeze_dim=2), stock, q, k)


@pytest.mark.parametrize("frozen", [(), (2,), (0, 1, 3)], ids=str)
def test_learned_tables_get_their_gradients(device, frozen):
    check(rope, reference, *randn((2, 2, 3, 4, 16), device), *randn((2, 1, 4, 8), device), frozen=frozen)


def test_a_learned_complex_table_gets_its_gradient(device):
    def op(q, angles):
        return rope(q, None, torch.polar(torch.ones_like(angles), angles), None)

    def stock(q, angles):
        angles = angles.repeat_interleave(2, -1)
        return reference(q, None, angles.cos(), angles.sin(), interleaved=True)

    check(op, stock, randn((2, 3, 4, 16), device), randn((4, 8), device))


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_unused(device, used):
    inputs = randn((1, 4, 3, 16), device), randn((1, 2, 3, 16), device), *randn((2, 3, 16), device)
    frozen = (1 - used, *TABLES)
    check(lambda *args: rope(*args)[used], lambda *args: reference(*args)[used], *inputs, frozen=frozen)


def test_results_and_gradients_have_the_layout_of_the_projections(device):
    q, k = (randn((2, heads, 3, 16), device, layout="transposed").requires_grad_() for heads in (4, 2))
    results = rope(q, k, *randn((2, 3, 16), device))
    grads = torch.autograd.grad(results, (q, k), [randn(x.shape, device) for x in results])
    assert [x.stride() for x in (*results, *grads)] == [q.stride(), k.stride()] * 2


def test_matches_llama(device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    inputs = randn((2, 4, 3, 16), device), randn((2, 2, 3, 16), device), *randn((2, 2, 3, 16), device)
    for actual, expected in zip(rope(*inputs), apply_rotary_pos_emb(*inputs), strict=True):
        assert_close(actual, expected)


def test_bad_input_is_named():
    q, cos = torch.randn(2, 4, 3, 16), torch.randn(2, 3, 16)
    for message, arguments, options in [
        (r"cos must be \(2 or 1, 4, rot\).*unsqueeze_dim", (q, q, cos, cos), {"unsqueeze_dim": 2}),
        ("1 or 2", (q, q, cos, cos), {"unsqueeze_dim": 0}),
        ("q must be", (q[0], None, cos, cos), {}),
        ("may differ only", (q, q[:1], cos, cos), {}),
        ("sin must have", (q, q, cos, cos[0]), {}),
        ("even number", (q, q, cos[..., :5], cos[..., :5]), {}),
        ("even number", (q[..., :8], None, cos, cos), {}),
        ("add up to 8", (q, q, *[cos.expand(3, 2, 3, 16)] * 2), {"sections": [2, 2, 2]}),
    ]:
        with pytest.raises(ValueError, match=message):
            rope(*arguments, **options)
    with pytest.raises(TypeError, match="complex table"):
        rope(q, q, cos, None)


@pytest.mark.gpu
def test_huge_input():
    cos, sin = huge(2, 64, 128)
    q = huge(2**13 + 3, 64, 32, 128).transpose(1, 2)
    check_last_rows(lambda q: rope(q, None, cos, sin)[0], lambda q: reference(q, None, cos, sin)[0], q)
