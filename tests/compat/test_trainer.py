"""`LigerORPOTrainer` against TRL's own, and all that needs real ranks."""

import datasets
import pytest
import torch
from trl.experimental import orpo

from tests.compare import assert_close
from tests.engines.support import launch
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore")


def orpo_trainer(kind, folder, *family, **settings):
    from tests.losses.test_against_trl import PROMPTS, tokenizer

    answers = [" " + " ".join(prompt.split()[: 1 + row % 2] * 2) for row, prompt in enumerate(PROMPTS)]
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": answers, "rejected": answers[::-1]})
    usual = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "bf16": False}
    config = orpo.ORPOConfig(str(folder), use_cpu=True, report_to=[], save_strategy="no", logging_steps=1, **usual)
    return kind(tiny(*family, vocab_size=102, **settings), config, train_dataset=rows, processing_class=tokenizer())


def pairs(trainer, rows):
    return trainer.data_collator([trainer.train_dataset[row] for row in rows])


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mixtral", {"output_router_logits": True})])
def test_it_trains_as_trls_does_and_builds_no_logits(family, settings, tmp_path):
    from liger_dist.compat.transformers.trainer.orpo_trainer import LigerORPOTrainer

    stock, ours = (orpo_trainer(kind, tmp_path, family, **settings) for kind in (orpo.ORPOTrainer, LigerORPOTrainer))
    stock.train()
    with torch.profiler.profile(record_shapes=True) as profile:
        ours.train()
    assert not [it for it in profile.events() for shape in it.input_shapes if len(shape) == 3 and shape[-1] == 102]
    for found, right in zip(ours.model.parameters(), stock.model.parameters(), strict=True):
        assert_close(found, right)
    found, right = ours.state.log_history[1], stock.state.log_history[1]
    assert found.keys() == right.keys()
    for name in found.keys() - {"logits/chosen", "logits/rejected"}:  # TRL's take in the padding
        assert found[name] == pytest.approx(right[name], rel=1e-4, abs=1e-6), name


def test_on_two_ranks(tmp_path):
    assert launch("tests.compat.ranks", tmp_path).count("all checked") == 2
