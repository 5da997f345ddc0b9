"""`fit` under a `device_map`."""

import peft
import pytest
import torch

import liger_dist
from tests.device_maps import split
from tests.planner.test_plan import Job, budgets, fit_of
from tests.support import batch, tiny


def held_by(*modules):
    return sum(parameter.nbytes for parameter in torch.nn.ModuleList(modules).parameters())


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_each_device_counts_its_own_weights_and_the_head_only_where_it_is(tied, lora):
    model = whole = split(tiny(num_hidden_layers=5, tie_word_embeddings=tied), 2)
    if lora:
        whole = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    liger_dist.apply(whole, activations="fit")
    whole(**batch()).loss.backward()

    trunk = model.model
    first, second = (fit_of(trunk.layers[i])._survey for i in (0, -1))
    assert first.footprint.weights == held_by(trunk.embed_tokens, *trunk.layers[:2])
    assert second.footprint.weights == held_by(*trunk.layers[2:], trunk.norm, *[model.lm_head] * (not tied))
    assert [len(survey.outline.stacks[0]) for survey in (first, second)] == [2, 3]
    assert (first.outline.head is not None, second.outline.head is not None) == (tied, not tied)


def test_a_device_is_planned_as_a_model_of_only_its_layers_measures():
    half, whole = (Job(num_hidden_layers=count, tie_word_embeddings=True) for count in (6, 12))
    budget = budgets(half, 2, 128)[0]
    whole.fuse("fit", memory_budget=budget).step(2, 128)
    assert "lean" not in fit_of(whole.model)._runs[-1].levels

    split(whole.model, 6)
    whole.fuse("fit", memory_budget=budget).step(2, 128)
    assert 0.85 * budget < half.fuse("fit", memory_budget=budget).peak(2, 128) <= budget
    levels = fit_of(whole.model)._runs[-1].levels
    assert levels == fit_of(half.model)._runs[-1].levels and len(set(levels)) > 1


def test_the_device_that_is_short_is_named_and_the_other_stays_fast(capsys):
    job = Job(num_hidden_layers=8)
    split(job.model, 1)
    with pytest.raises(MemoryError, match="short on cpu:1 for 2 x 32 tokens"):
        job.fuse("fit", memory_budget=job.state).forward(2, 32)
    assert "fit runs model.layers on cpu at 1 x lean" in capsys.readouterr().err


def test_a_model_that_is_mapped_again_is_planned_again():
    model = tiny(num_hidden_layers=4)
    liger_dist.apply(model, activations="fit")
    for at in (1, 3, 2):
        split(model, at)(**batch()).loss.backward()
        assert [len(fit_of(model.model.layers[i])._runs[-1].levels) for i in (0, -1)] == [at, 4 - at]
