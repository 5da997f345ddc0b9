"""Rows and documents that begin alike run that beginning once, wherever that gives stock's step."""

import random
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, LlamaModel
from transformers.integrations import flash_attention
from transformers.integrations.neftune import neftune_post_forward_hook

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.fuse.trunk import NOT_SHARED, SHARED
from liger_dist.ops._attention import Pattern, attend
from liger_dist.ops._documents import Documents
from liger_dist.tokens.prefixes import TokenKeys
from tests import checks, families
from tests.compare import assert_close, error
from tests.head import patterns
from tests.support import Shapes, assert_same_step, gradients_of, noted, pair, shapes_in, step, tiny, with_lora

KINDS = {
    "llama": {},
    "qwen3": {"num_key_value_heads": 2},
    "mistral": {"sliding_window": 4},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "mixtral": {},
    "gemma4_text": {},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}
FORMS = ("right", "left", "left, with positions", "packed", "full", "full, with a mask")
# Two groups, in one of which two rows share more. 20 of the 44 tokens are those of an earlier row.
PROMPT, OTHER = [3, 4, 5, 6, 7, 8], [9, 10, 11, 12, 13]
ROWS = [
    [*PROMPT, 20, 21, 22],
    [*OTHER, 23, 24],
    [*PROMPT, 25, 26, 27, 28],
    [*OTHER, 29, 30, 31],
    [*PROMPT, 20, 21, 22, 32],
]


def batch_of(rows, form="right", device="cpu"):
    """Full rows are filled up with tokens that differ. Labels lie on the shared tokens too, and differ between rows."""
    length, left = max(map(len, rows)), form.startswith("left")
    if form == "packed":
        ids = torch.tensor([[token for row in rows for token in row]])
        inputs = {"position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None], "use_cache": False}
        counts = inputs["position_ids"] > 0
    else:
        ids = torch.tensor([[*row, *[90 + number] * (length - len(row))] for number, row in enumerate(rows)])
        real = torch.arange(length) < torch.tensor([length if "full" in form else len(row) for row in rows])[:, None]
        if left:
            ids, real = (
                torch.stack([it.roll(length - len(row)) for it, row in zip(ids, rows, strict=True)]),
                real.flip(1),
            )
        inputs, counts = {} if form == "full" else {"attention_mask": real.long()}, real & (real.cumsum(1) > 1)
        inputs |= {"position_ids": (real.cumsum(1) - 1).clamp(min=0)} if "positions" in form else {}
    counts = counts & (torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)) < 0.8)
    inputs |= {"input_ids": ids, "labels": ids.masked_fill(~counts, -100)}
    return {name: it.to(device) if isinstance(it, torch.Tensor) else it for name, it in inputs.items()}


def drawn_rows(draw, count=6, lengths=(0, 1, 2, 5, 9)):
    """Each goes on from nothing, a part or the whole of an earlier row, with few tokens or none."""
    rows = [[draw.randrange(3, 90) for _ in range(max(lengths))]]
    for _ in range(count - 1):
        earlier = draw.choice(rows)
        start = earlier[: draw.choice((0, 1, draw.randint(0, len(earlier)), len(earlier), len(earlier)))]
        rows.append(start + [draw.randrange(3, 90) for _ in range(draw.choice(lengths))] or [3])
    draw.shuffle(rows)
    return rows


def prefixes_of(rows):
    inputs = batch_of(rows, "packed")
    keys = TokenKeys({name: inputs[name] for name in ("input_ids", "position_ids")}, inputs["input_ids"].shape)
    return keys.prefixes(np.arange(sum(map(len, rows))), [0, *accumulate(map(len, rows))])


def test_a_token_runs_in_the_place_of_those_with_the_same_past_and_nearly_all_do():
    for seed in range(300):
        rows = drawn_rows(random.Random(seed))
        pasts, found = [tuple(row[: end + 1]) for row in rows for end in range(len(row))], prefixes_of(rows)
        sources = range(len(pasts)) if found is None else found.sources
        assert [pasts[it] for it in sources] == pasts and all(sources[it] == it for it in sources)
        assert len(set(sources)) <= len(set(pasts)) + 2 * (len(rows) - 1)  # a row's first and last may run again


@pytest.mark.parametrize("seed", range(14))
def test_prefixes_that_are_nested_empty_or_a_whole_row_give_stocks_step(seed):
    draw, kind, shared = random.Random(seed), list(KINDS)[seed % len(KINDS)], 0
    stock, fused, report = pair(kind, {"activations": draw.choice((*LEVELS, "fit"))}, **KINDS[kind])
    for form in FORMS:
        inputs = batch_of(drawn_rows(draw), form)
        if "left" in form and kind not in ("gemma4_text", "gpt2") and seed % 2:  # padding predicts the first tokens
            inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        report.notes.clear()
        assert_same_step(stock, fused, 3e-5, **inputs)
        assert not noted(report, NOT_SHARED)
        shared += SHARED in report.notes
    assert shared >= 3


@pytest.mark.parametrize(
    ("form", "tokens"), list(zip(FORMS, (24, 38, 24, 24, 30, 30), strict=True))
)  # on the left, rows of unequal length have other positions
def test_only_tokens_with_another_past_run(form, tokens):
    stock, fused, report = pair()
    assert_same_step(stock, fused, **(inputs := batch_of(ROWS, form)))
    assert shapes_in(fused, **inputs).rows == {tokens} and report.notes == [SHARED]
    liger_dist.apply(fused, share_prefixes=False)
    assert shapes_in(fused, **inputs).rows == {50 if "full" in form else 44}


@pytest.mark.parametrize("level", [*LEVELS, "checkpointing", "reentrant"])
@pytest.mark.parametrize("kernels", [False, True])
def test_with_lora_and_a_window_at_every_level(kernels, level, request):
    """Not with `device`, whose `torch.empty` would count as a user's code."""
    device = request.getfixturevalue("triton_device") if kernels else "cpu"
    stock, fused = (with_lora(tiny("mistral", sliding_window=7)).to(device) for _ in range(2))
    report = liger_dist.apply(fused, {"activations": level} if level in LEVELS else {}, strict=level != "offload")
    for model in (stock, fused) if level not in LEVELS else ():
        model.gradient_checkpointing_enable({"use_reentrant": level == "reentrant"})
    assert_same_step(stock, fused, 2e-5, **batch_of(ROWS, "left, with positions", device))
    assert SHARED in report.notes


@pytest.mark.parametrize("form", ["left, with positions", "packed", "full"])
def test_through_logprobs_with_and_without_gradients(form):
    (stock, fused, report), inputs = pair(), batch_of(ROWS, form)
    labels, weights = inputs.pop("labels"), torch.randn(inputs["input_ids"].shape)[:, :-1]
    right = -F.cross_entropy(stock(**inputs).logits[:, :-1].mT, labels[:, 1:], reduction="none")
    with torch.no_grad():
        assert_close(liger_dist.logprobs(fused, labels=labels, **inputs)[:, :-1], right)
    found = liger_dist.logprobs(fused, labels=labels, **inputs)[:, :-1]
    found, right = gradients_of(fused, (found * weights).sum()), gradients_of(stock, (right * weights).sum())
    assert max(error(found[name], right[name]) for name in right) < 1e-5 and SHARED in report.notes


@pytest.mark.parametrize("form", ["packed", "full", "full, with a mask"])
def test_with_no_padding_anyone_may_read_all_positions(form):
    (stock, fused, report), inputs = pair(), batch_of(ROWS, form)
    del inputs["labels"]
    right, found = (
        gradients_of(it, it.model(**inputs).last_hidden_state.cumsum(0).sin().sum()) for it in (stock, fused)
    )
    assert max(error(found[name], right[name]) for name in right) < 1e-5 and SHARED in report.notes
    with torch.no_grad():
        assert_close(fused.eval()(**inputs).logits, stock(**inputs).logits)
        assert shapes_in(fused, **inputs).rows == {24 if form == "packed" else 30}
        assert_close(fused.model(**inputs, return_dict=False)[0], stock.model(**inputs)[0])


@pytest.mark.parametrize("form", ["left, with positions", "packed"])
def test_lazy_logits_stay_lazy_and_may_be_read_at_the_padding(form):
    (stock, fused, report), inputs = pair(), batch_of(ROWS, form)
    del inputs["labels"]
    uses = inputs["input_ids"].roll(-1, 1), patterns.counted(inputs)
    for reads_all in (False, False, True):  # the first call keeps its padding
        report.notes.clear()
        logits = [model(**inputs).logits for model in (stock, fused)]
        losses = [it.sin().sum() if reads_all else patterns.tempered(it, *uses) for it in logits]
        right, found = map(gradients_of, (stock, fused), losses)
        assert max(error(found[name], right[name]) for name in right) < 2e-5
        assert reads_all or patterns.is_lazy(logits[1])
    assert SHARED in report.notes


def test_generation_from_equal_prompts_runs_each():
    stock, fused, _ = pair()
    inputs = {"input_ids": torch.tensor([PROMPT] * 3), "max_new_tokens": 2, "pad_token_id": 0}
    assert torch.equal(fused.eval().generate(**inputs), stock.eval().generate(**inputs))
    assert shapes_in(fused.generate, **inputs).rows == {18, 3}


def test_a_reward_model_shares_them():
    stock, fused = (
        (
            torch.manual_seed(0),
            AutoModelForSequenceClassification.from_config(tiny(num_labels=1, pad_token_id=0).config),
        )[1]
        for _ in range(2)
    )
    report, inputs = liger_dist.apply(fused), batch_of(ROWS) | {"labels": torch.randn(5)}
    inputs["input_ids"] *= inputs["attention_mask"]
    assert_same_step(stock, fused, **inputs)
    assert SHARED in report.notes


@pytest.mark.parametrize("kind", ["gemma3", "qwen2_vl", "qwen3_vl", "llava"])
def test_an_image_text_model_shares_text_and_equal_images_that_a_frozen_tower_embeds(kind):
    def tokens_in(inputs):
        checks.assert_same_step(checks.step(fused, inputs), checks.step(stock, inputs))
        with Shapes(96) as shapes:
            fused(**inputs)
        return max(shapes.rows - {32})  # the patches in Qwen's towers

    stock, fused = families.build(kind), families.build(kind)
    report, images = liger_dist.apply(fused), families.batch(stock)
    assert tokens_in(batch_of(ROWS) | ({"token_type_ids": torch.zeros(5, 10).long()} if kind == "gemma3" else {})) == 24
    images["input_ids"][1, :9] = images["input_ids"][0, :9]
    equal = images | {"pixel_values": torch.cat(images["pixel_values"].chunk(2)[:1] * 2)}
    assert tokens_in(equal) == 24 and noted(report, NOT_SHARED, "images")
    for name, weight in (*stock.named_parameters(), *fused.named_parameters()):
        weight.requires_grad_("language_model" in name)
    # Gemma's image tokens see each other. Before other images, the rows have two tokens in common.
    assert (tokens_in(equal), tokens_in(images)) == ((24, 24) if kind == "gemma3" else (15, 22))


def test_a_cache_that_is_read_and_a_second_derivative_are_stocks():
    (stock, fused, report), results = pair(), []
    stock.set_attn_implementation("eager")
    for model in (stock, fused):
        output, weight = model(**batch_of(ROWS, "full")), model.model.layers[0].self_attn.k_proj.weight
        (grad,) = torch.autograd.grad(output.loss, weight, create_graph=True)
        results.append((output.past_key_values.layers[1].keys, *torch.autograd.grad(grad.square().sum(), weight)))
    assert max(map(error, results[1], results[0])) < 1e-4 and SHARED in report.notes


def _with_noise(model):
    (embedding := model.get_input_embeddings()).neftune_noise_alpha = 5.0
    embedding.register_forward_hook(neftune_post_forward_hook)


def _with_a_gradient_for_each_row(model):
    def weigh(module, args, embedded):
        embedded.register_hook(lambda grad: grad * torch.arange(len(grad))[:, None, None])

    model.get_input_embeddings().register_forward_hook(weigh)


class _OwnTrunk(LlamaModel):
    def forward(self, input_ids, inputs_embeds=None, **kwargs):
        embedded = self.embed_tokens(input_ids)
        return super().forward(inputs_embeds=torch.cat((embedded[:1].detach(), embedded[1:])), **kwargs)


_NO_DROPOUT = KINDS["gpt2"]
# The kind of model, its settings, a change to it, and the words of the note.
OBSTACLES = {
    "attention's dropout": ("llama", {"attention_dropout": 0.1}, None, "attention has dropout"),
    "an adapter's": ("llama", {}, lambda model: with_lora(model, lora_dropout=0.1), "dropout"),
    "the embeddings'": ("gpt2", _NO_DROPOUT | {"embd_pdrop": 1e-6}, None, "outside its layers"),
    "a residual's": ("phi3", {"resid_pdrop": 0.1}, None, "dropout"),
    "one that is no module": ("starcoder2", {"residual_dropout": 0.1}, None, "dropout"),
    "a balancing loss": ("mixtral", {"output_router_logits": True}, None, "balancing loss"),
    "a mixer": ("qwen3_5_text", {}, None, "cannot branch"),
    "NEFTune": ("llama", {}, _with_noise, "hook"),
    "a hook for gradients": ("llama", {}, _with_a_gradient_for_each_row, "hook"),
    "a trunk of one's own": ("llama", {}, lambda model: setattr(model.model, "__class__", _OwnTrunk), "of your own"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_where_it_would_not_be_exact_all_runs_as_without_the_option(obstacle):
    kind, settings, change, words = OBSTACLES[obstacle]
    models = [tiny(kind, **settings) for _ in range(2)]
    models = [(change and change(model)) or model for model in models]
    _, report = liger_dist.apply(models[0], share_prefixes=False), liger_dist.apply(models[1])
    for form in ("right", "full"):
        assert_same_step(*models, 0, **batch_of(ROWS, form))
        assert noted(report, NOT_SHARED, words) and SHARED not in report.notes


def test_dropout_that_is_switched_on_later_ends_it():
    model = with_lora(tiny(), lora_dropout=0.1)
    report = liger_dist.apply(model)
    for training in (False, True, False):
        for module in (it for it in model.modules() if isinstance(it, torch.nn.Dropout)):
            module.train(training)
        model(**batch_of(ROWS))
        assert (SHARED in report.notes, len(noted(report, NOT_SHARED))) == (not training, training)


@pytest.mark.parametrize("form", ["full", "full, with a mask", "right", "packed"])
def test_attention_that_is_made_bidirectional_later_is_so_wherever_stock_gives_it_no_mask(form):
    (stock, fused, report), inputs = pair(), batch_of(ROWS, form)
    assert_same_step(stock, fused, **inputs)
    assert_same_step(stock, fused, **inputs, is_causal=False)
    for model in (stock, fused):
        model.model.layers[1].self_attn.is_causal = False
    assert_same_step(stock, fused, **inputs)
    assert bool(noted(report, NOT_SHARED, "is_causal")) == ("full" in form)


def test_each_embedding_that_is_passed_in_gets_its_own_gradient():
    (stock, fused, _), inputs = pair(), batch_of(ROWS)
    embedded = stock.model.embed_tokens(inputs.pop("input_ids")).detach().requires_grad_()
    right, found = (
        torch.autograd.grad(it(inputs_embeds=embedded, **inputs).loss, embedded)[0] for it in (stock, fused)
    )
    assert_close(found, right)


@pytest.mark.parametrize("name", ["position_ids", "token_type_ids"])
def test_a_prefix_ends_where_another_input_differs(name):
    stock, fused, _ = pair("gpt2", **_NO_DROPOUT)
    values = torch.arange(9).repeat(2, 1) * (name == "position_ids")
    values[1, 4:] += 1
    inputs = batch_of([ROWS[0], ROWS[0]], "full, with a mask") | {name: values}
    assert_same_step(stock, fused, **inputs)
    assert 14 in shapes_in(fused, **inputs).rows


def test_too_little_in_common_is_left_alone():
    _, fused, report = pair()
    inputs = batch_of([[3, 4, *range(start, start + 40)] for start in (5, 6, 7)], "full")
    assert shapes_in(fused, **inputs).rows == {126} and not report.notes


def test_full_rows_wait_for_their_ids_only_after_a_batch_that_could_share(monkeypatch):
    fused, read, table = pair()[1], [], TokenKeys._table.func
    monkeypatch.setattr(TokenKeys, "need_a_wait", True)
    monkeypatch.setattr(TokenKeys, "_table", property(lambda keys: read.append(table(keys)[-1, 1]) or table(keys)))
    alike, unlike = batch_of(ROWS, "full"), batch_of([[3, *range(it, it + 9)] for it in range(10, 15)], "full")
    for number, (inputs, waits, tokens) in enumerate(
        ((unlike, True, 50), (unlike, False, 50), (alike, False, 50), (alike, True, 30), (unlike, True, 50))
    ):
        inputs["input_ids"] = inputs["input_ids"].clone()
        inputs["input_ids"][-1, -1] = number
        assert shapes_in(fused, **inputs).rows == {tokens} and (number in read) == waits


@pytest.mark.parametrize("form", ["right", "packed", "full"])
def test_a_flash_attention_that_the_user_chose_gets_whole_keys_for_shorter_queries(form, monkeypatch):
    def kernel(q, k, v, mask, cu_seq_lens_q, cu_seq_lens_k, softmax_scale, **_):
        documents = Documents.of(cu_seq_lens_q.tolist(), q.device, Documents.of(cu_seq_lens_k.tolist(), q.device))
        return attend(q[0], k[0], v[0], None, Pattern(documents, softmax_scale))[0][None]

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    monkeypatch.setattr("liger_dist.layers.attention.documents.has_foreign_flash", lambda _: False)
    stock, fused, report = pair()
    fused.config._attn_implementation = "flash_attention_2"
    assert_same_step(stock, fused, **batch_of(ROWS, form))
    assert SHARED in report.notes
    fused.model.layers[0].self_attn.is_causal = False
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda q, *_, **__: q)
    fused(**batch_of(ROWS, form))
    assert noted(report, NOT_SHARED, "is_causal")


def check_attention(seed, device, dtype, size, tolerance, lengths):
    """Against the same op on whole documents, in float64."""
    draw = random.Random(seed)
    rows = drawn_rows(draw, 4, lengths)
    found = prefixes_of([*rows, rows[0] + [3] * 3, [3] * 5, [3] * 5])
    documents, runs = found.documents(device), torch.as_tensor(found.runs, device=device)
    sources = (runs.cumsum(0) - 1)[found.sources]
    options = size**-0.5, True, draw.choice((None, 3, max(lengths))), (None, 3.0)[seed % 2]
    joint = torch.randn(int(runs.sum()), 8, size, device=device).to(dtype)
    tensors = *joint.split((4, 2, 2), 1), torch.randn(4, device=device)
    ours, exact = [x.detach().requires_grad_() for x in tensors], [x.double().requires_grad_() for x in tensors]
    out = attend(*ours, Pattern(documents, *options))[0]
    right = attend(*(x[sources] for x in exact[:3]), exact[3], Pattern(documents.whole, *options))[0][runs]
    grad = torch.randn_like(out) + out.detach()
    out.backward(grad), right.backward(grad.double())
    assert_close(out, right, tolerance)
    for name, own, wanted in zip(("q", "k", "v", "sinks"), ours, exact, strict=True):
        assert_close(own.grad, wanted.grad, tolerance * (1 + (name == "sinks")), name)


@pytest.mark.parametrize("seed", range(4))
def test_attention_with_shared_keys(seed, device):
    check_attention(seed, device, torch.float32, 16, 1e-5, (0, 1, 5, 40))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [0, 1, *range(2, 24, 2)])
def test_attention_with_shared_keys_in_16_bits(seed):
    dtype, tolerance = (torch.float16, 2e-3) if seed % 4 == 2 else (torch.bfloat16, 1e-2)
    check_attention(seed, torch.device("cuda"), dtype, (64, 128, 256)[seed % 3], tolerance, (0, 1, 17, 130, 300))


def test_the_gradients_of_many_copies_are_rounded_once(device):
    copies = Documents.of([0, 3], device, sources=np.arange(300) % 3).copies
    grad = torch.rand(300, 2, 600, device=device).bfloat16()
    with torch.no_grad():
        assert_close(copies.summed(grad), grad.double().unflatten(0, (-1, 3)).sum(0), 2**-8)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["right", "packed", "full"])
def test_in_bf16_it_is_as_near_to_fp32_as_stock(form):
    settings = {"hidden_size": 128, "num_key_value_heads": 2, "sliding_window": 200}
    stock, fused, report = pair("mistral", device="cuda", **settings)
    inputs = batch_of(drawn_rows(random.Random(1), 8, (0, 17, 130)), form, "cuda")
    right = checks.flat(step(stock, **inputs)[1])
    theirs, ours = (error(checks.flat(step(it.bfloat16(), **inputs)[1]), right) for it in (stock, fused))
    assert ours < 1.2 * theirs and SHARED in report.notes
