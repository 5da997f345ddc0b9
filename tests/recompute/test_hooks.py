"""A recompute runs the hooks that the first run ran, and there is a note if a module has changed itself since."""

import pytest
import torch

import liger_dist
from tests.compare import assert_close
from tests.recompute.test_tiles import Observed, ScaledByTensor
from tests.support import batch, noted, tiny


def _double_output(_, __, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def _double_input(_, args, kwargs):
    return tuple(2 * it for it in args), kwargs


@pytest.mark.parametrize("level", ["mlp", "layer", "offload", "checkpointing"])
@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.act_fn", "self_attn", "self_attn.q_proj", "input_layernorm"])
@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_hook_that_is_there_for_one_pass_alone(level, name, during):
    found = []
    for model in (tiny(), tiny()):
        if found and level == "checkpointing":
            model.gradient_checkpointing_enable()
        if found:
            liger_dist.apply(model, {} if level == "checkpointing" else {"activations": level, "mlp_tile_tokens": 8})
        module, loss = model.model.layers[1].get_submodule(name), None
        if during == "backward":
            loss = model(**batch()).loss
        pre_hook = module.register_forward_pre_hook(_double_input, with_kwargs=True)
        with pre_hook, module.register_forward_hook(_double_output):
            loss = model(**batch()).loss if loss is None else loss.backward()
        if loss is not None:
            loss.backward()
        found.append(torch.cat([it.grad.flatten() for it in model.parameters()] + [model(**batch()).loss[None]]))
    assert_close(found[1], found[0])


class _Averaging(torch.nn.Linear):
    def forward(self, x):
        self.mean.lerp_(x.detach().mean(), 0.1)
        return super().forward(x)


@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize("name", ["mlp.up_proj", "self_attn.q_proj"])
@pytest.mark.parametrize("kind", [Observed, _Averaging, ScaledByTensor])
def test_a_module_that_changes_its_state_is_noted_where_it_is_recomputed(level, name, kind):
    model = tiny()
    module = model.model.layers[1].get_submodule(name)
    module.__class__, module.mean = kind, torch.nn.Buffer(torch.zeros(()))
    report = liger_dist.apply(model, activations=level)
    model(**batch()).loss.backward()
    recomputed = level == "layer" or name.startswith(level)
    assert bool(noted(report, "changes its own state")) == (recomputed and kind is not ScaledByTensor)
