import pytest
import torch

import liger_dist
from scripts.sweep.meter import Meter
from tests.compare import assert_close
from tests.ops.test_distillation import of_logits
from tests.support import batch, tiny


def stock_loss(student, teacher, input_ids, labels, attention_mask=None, **options):
    logits = (model(input_ids=input_ids, attention_mask=attention_mask).logits[:, :-1] for model in (student, teacher))
    return of_logits(*(side.double() for side in logits), labels[:, 1:], **options)


def check(student, teacher, inputs, fuse=False, **options):
    parameters = [parameter for parameter in student.parameters() if parameter.requires_grad]
    expected = stock_loss(student, teacher, **inputs, **options)
    right = torch.autograd.grad(3 * expected, parameters)
    for model in (student, teacher) if fuse else ():
        liger_dist.apply(model, loss_scratch_mib=0.005)
    loss = liger_dist.distill(student, teacher, **inputs, **options)
    assert_close(loss, expected)
    with torch.no_grad():
        assert_close(liger_dist.distill(student, teacher, **inputs, **options), expected)
    loss *= 3
    loss.backward()
    assert_close(torch.cat([p.grad.flatten() for p in parameters]), torch.cat([grad.flatten() for grad in right]))
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.mark.parametrize(
    ("kinds", "vocabulary", "fuse"),
    [(("llama", "gemma2"), 128, False), (("gemma2", "granite"), 100, True), (("granite", "phi"), 128, True)],
)
def test_each_models_own_transform_applies(device, kinds, vocabulary, fuse):
    student, teacher = tiny(kinds[0]), tiny(kinds[1], hidden_size=64, vocab_size=vocabulary).eval()
    inputs = batch(length=6, device=device)
    inputs["attention_mask"] = torch.ones_like(inputs["labels"]).index_fill(1, torch.tensor([1], device=device), 0)
    check(student.to(device), teacher.to(device), inputs, fuse, beta=0.3, temperature=2.0, hard_weight=0.25)
    assert ("forward" in student.__dict__) == ("forward" in teacher.__dict__) == fuse


@pytest.mark.parametrize("hooked", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("vocabularies", [(100, 130), (130, 100)])
def test_a_head_that_cannot_be_fused_gives_its_real_logits(device, hooked, vocabularies):
    models = tiny(vocab_size=vocabularies[0]).to(device), tiny("gemma2", vocab_size=vocabularies[1]).to(device)
    for index in hooked:
        models[index].lm_head.register_forward_hook(lambda module, args, logits: logits.roll(1, -1))
    check(*models, batch(length=6, device=device), hard_weight=0.25)


def test_an_adapter_on_the_head_trains():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    check(peft.get_peft_model(tiny(), config), tiny("granite"), batch(), beta=1)


@pytest.mark.parametrize("hooked", [False, True])
def test_accumulation_and_a_batch_with_no_labels(hooked):
    student, teacher, inputs = tiny(), tiny("granite"), batch(rows=3)
    if hooked:
        student.lm_head.register_forward_hook(lambda *_: None)
    inputs["labels"][1] = -100
    count = (inputs["labels"][:, 1:] != -100).sum()
    rows = [{name: value[row : row + 1] for name, value in inputs.items()} for row in range(3)]
    parts = [liger_dist.distill(student, teacher, **row, num_items_in_batch=count) for row in rows]
    expected = stock_loss(student, teacher, **inputs)
    assert parts[1] == 0
    assert_close(sum(parts), expected)
    assert_close(*(torch.autograd.grad(loss, student.lm_head.weight)[0] for loss in (sum(parts), expected)))


def test_neither_models_logits_are_built():
    student, teacher = (tiny(kind, vocab_size=8192, num_hidden_layers=1) for kind in ("llama", "granite"))
    liger_dist.apply(student, loss_scratch_mib=1)
    with Meter() as meter:
        liger_dist.distill(student, teacher, **batch(rows=8, length=32))
    assert meter.peak < 8 * 32 * 8192 * 4


def test_vocabularies_that_padding_cannot_explain_name_the_tokenizer():
    with pytest.raises(ValueError, match=r"100 ids and the teacher 5000.*tokenizers differ"):
        liger_dist.distill(tiny(), tiny(vocab_size=5000), **batch())


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="beta must"):
        liger_dist.distill(tiny(), tiny(), **batch(), beta=-1)
    with pytest.raises(ValueError, match="gives logits at"):
        liger_dist.distill(tiny(), tiny(), **batch(), logits_to_keep=2)
    with pytest.raises(TypeError, match="a model or an engine"):
        liger_dist.distill(tiny(), "teacher", **batch())
