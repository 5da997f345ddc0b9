"""Packed rows, windows and sinks need no dense mask. Any other mask stays stock's."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations import flash_attention
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import liger_dist
from liger_dist import ops
from liger_dist.config import LEVELS
from liger_dist.ops import _attention
from tests.compare import assert_close
from tests.support import assert_same_step, batch, noted, packed, padded, pair, shapes_in, step
from tests.tokens.test_padding import KINDS


@pytest.fixture
def forwards(monkeypatch):
    """One item each time that the op computes its result."""
    calls, blockwise = [], _attention._blockwise
    monkeypatch.setattr(_attention, "_blockwise", lambda q, *rest: calls.append(q.dtype) or blockwise(q, *rest))
    return calls


@pytest.mark.parametrize("level", [*LEVELS, "fit"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
def test_packed_rows(kind, level, forwards):
    stock, fused, report = pair(kind, {"activations": level}, **KINDS[kind])
    inputs = packed([5, 1, 7, 2, 11], rows=2)
    assert_same_step(stock, fused, **inputs)
    assert forwards.count(torch.float32) == 2  # a recompute is given the result
    assert not shapes_in(fused, **inputs).masks and not noted(report, "has no effect")


@pytest.mark.parametrize(
    ("kind", "length", "ours"), [("llama", 11, 0), ("mistral", 4, 0), ("mistral", 5, 2), ("gpt_oss", 3, 2)]
)
@pytest.mark.parametrize("ones", [False, True])
def test_full_rectangles_stay_with_sdpa_unless_they_have_windows_or_sinks(kind, length, ours, ones, forwards):
    stock, fused, report = pair(kind, **KINDS[kind])
    inputs = batch(2, length) | ({"attention_mask": torch.ones(2, length, dtype=torch.long)} if ones else {})
    assert_same_step(stock, fused, **inputs)
    assert forwards.count(torch.float32) == ours
    assert not shapes_in(fused, **inputs).masks and not noted(report, "has no effect")


@pytest.mark.parametrize("inputs", [packed([5, 6]), padded([11, 3, 6]), batch()])
def test_a_softcap_needs_no_dense_mask(inputs, device):
    stock, fused, report = pair("gemma2", None, device, attn_logit_softcapping=0.5, attn_implementation="eager")
    inputs = {name: it.to(device) if torch.is_tensor(it) else it for name, it in inputs.items()}
    assert_same_step(stock, fused, **inputs)
    assert not noted(report, "has no effect") or stock._supports_sdpa  # and then eager attention is the user's choice


@pytest.mark.parametrize("level", ["lean", "mlp", "layer", "checkpointing"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dropout_needs_no_dense_mask_and_a_recompute_draws_the_same(kind, level):
    settings = {"attention_dropout": 0.3} if kind == "llama" else {}
    _, kept, _ = pair(kind, {"activations": "keep"}, **settings)
    _, other, report = pair(kind, {} if level == "checkpointing" else {"activations": level}, **settings)
    other.gradient_checkpointing_enable() if level == "checkpointing" else None
    for inputs in (packed([5, 6]), padded([11, 3, 6], side="left")):
        assert_same_step(kept, other, **inputs)
        assert not shapes_in(other, **inputs).masks and not noted(report, "has no effect")
        assert other(**inputs).loss != other(**inputs).loss


def test_dropout_has_stocks_mean_and_spread():
    (stock, fused, _), inputs = pair(attention_dropout=0.4, num_hidden_layers=1), packed([5, 6] * 400, 400)
    inputs["input_ids"][:] = inputs["input_ids"][0]
    theirs, ours = (model.model(**inputs).last_hidden_state.detach() for model in (stock, fused))
    assert (ours.mean(0) - theirs.mean(0)).norm() < 1.3 * (2 * theirs.var(0).sum() / 400).sqrt()
    assert ours.var(0).sum().item() == pytest.approx(theirs.var(0).sum().item(), rel=0.05)


def test_a_users_own_mask_stays():
    stock, fused, _ = pair()
    mask = torch.ones(11, 11).tril().bool()
    mask[:4, :4] = True
    assert_same_step(stock, fused, **batch(), attention_mask=mask.expand(2, 1, 11, 11))


@pytest.mark.parametrize(
    ("function", "is_one_range"),
    [
        (lambda b, h, q, k: (k <= q) | (k < 3), True),
        (lambda b, h, q, k: (k <= q) & ((q - k < 4) | (k == 0)), False),
        (lambda b, h, q, k: (k <= q) & (q - k < 4), True),
        (lambda b, h, q, k: (k <= q) & (q - k != 3), False),
        (lambda b, h, q, k: (k <= q) & (q - k < 1 + 3 * (q % 2)), False),
    ],
)
def test_another_pattern_is_told_by_its_behaviour(function, is_one_range, monkeypatch):
    stock, fused, report = pair()
    monkeypatch.setattr(masking_utils, "causal_mask_function", function)
    assert_same_step(stock, fused, **packed([11]) | {"position_ids": torch.tensor([[*range(9), 0, 1]])})
    assert bool(noted(report, '"attention" has no effect', "more than causal")) != is_one_range


def test_a_function_that_the_user_chose_stays_and_is_given_stocks_mask():
    masks = []

    def theirs(module, q, k, v, mask, **options):
        masks.append(mask)
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    AttentionInterface.register("theirs", theirs)
    AttentionMaskInterface.register("theirs", masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"])
    stock, fused, report = pair()
    for model in (stock, fused):
        model.set_attn_implementation("theirs")
    assert_same_step(stock, fused, **padded([11, 3]))
    assert torch.equal(masks[0], masks[-1]) and noted(report, "function that you chose")


def test_a_flash_attention_that_the_user_chose_is_given_the_documents(monkeypatch):
    """transformers' own wrapper runs, and only the kernel's call beneath it is stood in for."""
    given = []

    def kernel(q, k, v, mask, cu_seq_lens_q, softmax_scale, **_):
        given.append((mask, cu_seq_lens_q.tolist()))
        return ops.attention(q[0], k[0], v[0], cu_seqlens=cu_seq_lens_q, scale=softmax_scale)[None]

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    monkeypatch.setattr("liger_dist.layers.attention.documents.has_foreign_flash", lambda _: False)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    stock, fused, _ = pair()
    fused.config._attn_implementation = "flash_attention_2"
    assert_same_step(stock, fused, **padded([11, 3]))
    assert given == [(None, [0, 11, 14])] * 2


def test_a_replaced_call_of_flash_attention_gets_stocks_arguments(monkeypatch):
    """Other trainers put their exchange among ranks there. verl's is skipped in silence if it gets no positions."""
    given = []

    def exchange(q, k, v, mask, position_ids, **_):
        given.append((q.shape[:2], mask.shape, position_ids.shape))
        return q

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", exchange)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    _, fused, report = pair()
    fused.config._attn_implementation = "flash_attention_2"
    step(fused, **padded([11, 3]))
    assert given == [((2, 11), (2, 11), (1, 11))] * 2 and noted(report, "replaced transformers' call")


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss"])
def test_generation_is_stocks(kind):
    stock, fused, _ = pair(kind, **KINDS[kind])
    for inputs in (padded([11, 3], side="left"), padded([11, 11])):
        del inputs["labels"]
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        right, found = (torch.stack(model.eval().generate(**inputs, **options).logits) for model in (stock, fused))
        assert_close(found, right)


def test_attention_weights_are_returned_when_asked_for_and_cost_nothing_afterwards():
    stock, fused, report = pair("gpt_oss", **KINDS["gpt_oss"])
    right, found = (step(model, **batch(), output_attentions=True)[0].attentions for model in (stock, fused))
    assert_close(torch.stack(found), torch.stack(right))
    report.notes.clear()
    assert_same_step(stock, fused, **padded([11, 3]))
    assert not noted(report, "hook") and not noted(report, "has no effect")


def test_off_is_stocks_mask():
    _, fused, report = pair(options={"attention": False})
    assert shapes_in(fused, **packed([5, 6])).masks and report.notes == []
    fused(**padded([11, 3]))
    assert noted(report, '"unpad" has no effect', '"attention" is off')
    liger_dist.remove(fused)
    assert shapes_in(fused, **padded([11, 3])).masks
