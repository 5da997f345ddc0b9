"""Each loss, over `liger_dist.logprobs`, against TRL's own trainer on the same model and batch."""

import importlib

import datasets
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import liger_dist
from liger_dist import losses
from tests.compare import assert_close
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = ["3 4 5", "6", "7 8", "9 10"]
CHOSEN, REJECTED = [" 11 12", " 13 14 15 16", " 17", " 30 31"], [" 18", " 19 20", " 21 22 23", " 32"]
PAIRS = {"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED}


def tokenizer():
    words = Tokenizer(models.WordLevel({str(id): id for id in range(100)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="</s>")


def trainer_of(name, rows, folder, settings, **arguments):
    module = importlib.import_module(f"trl.experimental.{name.lower()}" if name in ("ORPO", "CPO") else "trl")
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "per_device_train_batch_size": 4}
    config = getattr(module, f"{name}Config")(str(folder), report_to=[], **common, **settings)
    return getattr(module, f"{name}Trainer")(
        model=policy(),
        args=config,
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=tokenizer(),
        **arguments,
    )


def policy():
    return tiny(vocab_size=102)


def reference():
    return tiny(vocab_size=102, initializer_range=0.2)


def scored(model, ids, completion):
    labels = ids.masked_fill(completion == 0, -100)
    return liger_dist.logprobs(model, ids, labels), losses.label_mask(labels)


def assert_same(model, result, trainer, loss, metrics):
    """The loss, its gradient, and each of our metrics under TRL's name."""
    assert_close(result[0], loss)
    assert_close(
        torch.autograd.grad(result[0], model.lm_head.weight)[0],
        torch.autograd.grad(loss, trainer.model.lm_head.weight)[0],
    )
    for name, value in result[1].items():
        assert value.item() == pytest.approx(torch.tensor(metrics[name]).item(), rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("kind", ["sigmoid", "hinge", "ipo"])
def test_dpo(kind, tmp_path):
    trainer = trainer_of("DPO", PAIRS, tmp_path, {"loss_type": [kind], "beta": 0.3}, ref_model=reference())
    batch, model = next(iter(trainer.get_train_dataloader())), policy()
    ours, mask = scored(model, batch["input_ids"], batch["completion_mask"])
    frozen, _ = scored(reference(), batch["input_ids"], batch["completion_mask"])
    loss = trainer.compute_loss(trainer.model, batch)
    assert_same(model, losses.dpo(ours, frozen, mask, beta=0.3, kind=kind), trainer, loss, trainer._metrics["train"])


@pytest.mark.parametrize("name", ["orpo", "cpo", "simpo"])
def test_losses_without_a_reference(name, tmp_path):
    options = {"beta": 0.3} | ({} if name == "orpo" else {"label_smoothing": 0.1})
    settings = options | ({"loss_type": "simpo", "cpo_alpha": 0.0} if name == "simpo" else {})
    trainer = trainer_of("ORPO" if name == "orpo" else "CPO", PAIRS, tmp_path, settings)
    batch, model = next(iter(trainer.get_train_dataloader())), policy()
    joined = trainer.concatenated_inputs(batch, padding_value=100)
    ids, labels, real = (joined[f"concatenated_{key}"] for key in ("input_ids", "labels", "attention_mask"))
    ours, everything = scored(model, ids, real)
    options |= {"nll_mask": everything} if name == "orpo" else {}
    result = getattr(losses, name)(ours, losses.label_mask(labels), **options)
    assert_same(model, result, trainer, *trainer.get_batch_loss_metrics(trainer.model, batch))


@pytest.mark.parametrize("sharper", [False, True])
def test_kto(sharper, tmp_path):
    rows = {"prompt": PROMPTS, "completion": CHOSEN, "label": [True, False, False, True]}
    options = {"beta": 0.3, "desirable_weight": 1.2, "undesirable_weight": 0.9}
    frozen = tiny(vocab_size=102, initializer_range=0.3 if sharper else 0.01)  # the sign of the KL's estimate
    trainer = trainer_of("KTO", rows, tmp_path, options, ref_model=frozen)
    batch, model = next(iter(trainer.get_train_dataloader())), policy()
    loss = trainer.compute_loss(trainer.model, batch)
    (ours, mask), (theirs, _) = (scored(each, batch["input_ids"], batch["completion_mask"]) for each in (model, frozen))
    now, before = (scored(each, batch["KL_input_ids"], batch["KL_completion_mask"])[0] for each in (model, frozen))
    result = losses.kto(ours, theirs, mask, torch.as_tensor(batch["label"]), kl=(now - before).sum(1), **options)
    assert_same(model, result, trainer, loss, trainer._metrics["train"])


@pytest.mark.parametrize(
    ("kind", "divide_by", "ratio", "weighted"),
    [
        ("grpo", "sequence", "token", False),
        ("bnpo", "token", "sequence", True),
        ("dr_grpo", 4 * 7, "token", True),
        ("dapo", 23, "token", False),
    ],
)
def test_grpo(kind, divide_by, ratio, weighted, tmp_path):
    settings = {"loss_type": kind, "importance_sampling_level": ratio, "use_bias_correction_kl": weighted}
    settings |= {"num_generations": 2, "max_completion_length": 7, "epsilon_high": 0.3, "temperature": 0.8}
    trainer = trainer_of("GRPO", {"prompt": PROMPTS}, tmp_path, settings, reward_funcs=lambda **_: [0.0] * 4)
    # Given in the config, beta would make the trainer load a reference model by name.
    trainer.beta, trainer.current_gradient_accumulation_steps = 0.1, 1
    ids, advantages, model = torch.randint(100, (4, 7)), torch.randn(4), policy()
    completion = torch.arange(5) < torch.tensor([[5], [2], [4], [1]])
    labels = torch.cat((torch.full((4, 2), -100), ids[:, 2:].masked_fill(~completion, -100)), 1)
    ours = liger_dist.logprobs(model, ids, labels, temperature=0.8)[:, 1:-1]
    old, frozen = ours.detach() + 0.4 * torch.randn(2, 4, 5)
    inputs = {"prompt_ids": ids[:, :2], "prompt_mask": torch.ones(4, 2, dtype=torch.long), "completion_ids": ids[:, 2:]}
    inputs |= {"completion_mask": completion.long(), "advantages": advantages, "num_items_in_batch": torch.tensor(23.0)}
    loss = trainer.compute_loss(trainer.model, inputs | {"old_per_token_logps": old, "ref_per_token_logps": frozen})
    options = {"epsilon_high": 0.3, "ratio": ratio, "weighted_kl": weighted, "divide_by": divide_by}
    result = losses.grpo(ours, advantages, completion, old=old, reference=frozen, beta=0.1, **options)
    if ratio == "sequence":  # TRL then counts clipped sequences, and we their tokens
        result = result[0], {"kl": result[1]["kl"]}
    assert_same(model, result, trainer, loss, trainer._metrics["train"])
