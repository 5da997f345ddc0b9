"""The compact optimizer on real ranks, and in an unmodified Trainer."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import Trainer, TrainingArguments

import liger_dist
from liger_dist.optim import CompactAdamW
from tests.engines.support import launch
from tests.optim import ranks
from tests.support import batch, noted

RANKS = 1 if torch.cuda.is_available() else 2  # DTensor's collectives crash gloo on CUDA tensors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch("tests.optim.ranks", folder := tmp_path_factory.mktemp("compact"), ranks=RANKS)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def flat(weights):
    return torch.cat([weights[name].detach().flatten().double() for name in sorted(weights)])


@pytest.fixture(scope="module")
def reference():
    """The start, and the end of stock AdamW on fp32 copies of the stock model's weights."""
    model = ranks.new_model()
    copies = {name: it.detach().float() for name, it in model.named_parameters()}
    start, optimizer = flat(copies), torch.optim.AdamW(copies.values(), **ranks.SETTINGS)
    for step, rate in enumerate(ranks.RATES):
        calls = [
            ranks.rows(step, forward, rank, "cpu") for forward in range(ranks.ACCUMULATION) for rank in range(RANKS)
        ]
        (sum(model(**it).loss for it in calls) / len(calls)).backward()
        for name, weight in model.named_parameters():
            copies[name].grad, weight.grad = weight.grad.float(), None
        torch.nn.utils.clip_grad_norm_(copies.values(), ranks.CLIP)
        optimizer.param_groups[0]["lr"] = ranks.SETTINGS["lr"] * rate
        optimizer.step()
        model.load_state_dict(copies, strict=False)
    return start, flat(dict(model.named_parameters()))


@pytest.mark.parametrize("name", [*ranks.TORCH, *ranks.ZERO])
def test_every_engine_follows_adamw_in_compact_state_and_resumes_bit_for_bit(name, found, reference):
    start, end = reference
    for own in (it[name] for it in found):
        # Adam turns the bf16 rounding of a gradient near zero into a whole update, with any optimizer.
        assert (flat(own["weights"]) - end).norm() < 0.08 * (end - start).norm()
        assert torch.equal(flat(own["weights"]), flat(found[0][name]["weights"]))
        assert torch.equal(flat(own["resumed"]), flat(own["weights"]))
        assert own["types"] == {torch.bfloat16} and own["bytes"] < 3.2


def test_a_gradient_in_terms_is_summed_first(found):
    for own in found:
        torch.testing.assert_close(own["partial"], -torch.ones(80))


def test_one_process_loads_the_state_of_uneven_shards(folder):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model = ranks.new_model()
    optimizer = CompactAdamW(model.parameters())
    dcp.load(saved := {"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "fsdp2")
    set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    for name, state in get_optimizer_state_dict(model, optimizer)["state"].items():
        stored = saved["optimizer"]["state"][name]
        assert state["step"] == 2 and stored["exp_avg_ratio"].any()
        assert torch.equal(state["correction"], stored["correction"])
        torch.testing.assert_close(state["exp_avg_ratio"], stored["exp_avg_ratio"], rtol=0, atol=1 / 128)
        torch.testing.assert_close(state["exp_avg_sq"], stored["exp_avg_sq"], rtol=1 / 8, atol=0)


@pytest.mark.parametrize("reason", ranks.DECLINED)
def test_deepspeed_keeps_an_optimizer_that_cannot_be_compact_and_says_so(reason, found):
    kind, notes = found[0][reason]
    assert kind != "CompactAdamW" and any("has no effect" in it and reason in it for it in notes), notes


@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp_trainer_makes_fp32_weights_only_for_another_optimizer(version, found):
    (kind, types, losses), other = found[0][f"Trainer {version}"]
    assert (kind, types) == ("CompactAdamW", {torch.bfloat16}) and losses[2] < losses[1] < losses[0]
    assert other[:2] == ("RMSprop", {torch.float32}) and other[2][0] == losses[0]


def train(folder, dtype=torch.bfloat16, resume=None, strict=False, **settings):
    model = ranks.new_model().to(dtype)
    report = liger_dist.apply(model, compact_optimizer=True, strict=strict)
    settings |= {"learning_rate": 3e-3, "adam_beta2": 0.9, "weight_decay": 0.1, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(folder, max_steps=4, save_steps=2, report_to=[], disable_tqdm=True, **settings)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": it, "labels": it} for it in batch(8)["input_ids"]])
    trainer.train(resume_from_checkpoint=resume)
    return trainer.optimizer.optimizer, flat(dict(model.named_parameters())), report


@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_trainer_gets_it_with_its_own_settings_and_resumes(tmp_path):
    optimizer, weights, report = train(tmp_path)
    assert type(optimizer) is CompactAdamW and noted(report, "the optimizer is CompactAdamW")
    settings = [(it["initial_lr"], it["lr"], it["betas"], it["weight_decay"]) for it in optimizer.param_groups]
    assert settings == [(3e-3, 0, (0.9, 0.9), 0.1), (3e-3, 0, (0.9, 0.9), 0)]
    assert {it["step"] for it in optimizer.state.values() if "grid" in it} == {4}
    assert torch.equal(train(tmp_path, resume=tmp_path / "checkpoint-2")[1], weights)


@pytest.mark.parametrize(("settings", "reason"), [({"optim": "sgd"}, "SGD"), ({"dtype": torch.float32}, "in bf16")])
def test_trainer_keeps_an_optimizer_that_cannot_be_compact_and_says_so(settings, reason, tmp_path):
    optimizer, _, report = train(tmp_path, **settings)
    assert type(optimizer) is not CompactAdamW and noted(report, "has no effect", reason)
    with pytest.raises(ValueError, match=f"not compact.*{reason}"):
        train(tmp_path, strict=True, **settings)


def test_a_trainer_with_its_own_scheduler_gets_it_at_the_first_step_even_with_no_fused_loss(tmp_path):
    model = ranks.new_model()
    liger_dist.apply(model, compact_optimizer=True, loss=False)
    arguments = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": it, "labels": it} for it in batch(8)["input_ids"]])

    def create_scheduler(*_, **__):
        trainer.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(trainer.optimizer)
        return trainer.lr_scheduler

    trainer.create_scheduler = create_scheduler
    trainer.train()
    assert type(trainer.optimizer.optimizer) is CompactAdamW
