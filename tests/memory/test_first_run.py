"""A recompute has the hooks, adapters, modes, tensors and random draws of its first run, and changes nothing."""

import random
from functools import partial

import peft
import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import liger_dist
from tests.compare import assert_close
from tests.support import assert_script_agrees, batch, gradients_of, packed, padded, tiny, with_lora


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
        self.mean.lerp_(x.detach().abs().mean(), 0.1)
        return super().forward(x / self.mean.clone())


class _Counting(torch.nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x * self.calls).sin()


class _Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x * random.random() * torch.rand((), generator=self.generator))


@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize("name", ["mlp.up_proj", "self_attn.q_proj"])
@pytest.mark.parametrize("kind", [_Averaging, _Counting, _Noisy])
def test_a_module_changes_its_own_state_once_a_step(level, name, kind):
    def script(prepare):
        model = tiny()
        module = model.model.layers[1].get_submodule(name)
        module.__class__, module.mean, module.generator = kind, torch.nn.Buffer(torch.ones(())), torch.Generator()
        random.seed(0), prepare(model)
        losses = [model(**batch(seed=seed)).loss for seed in range(2)]
        return gradients_of(model, sum(losses)) | {"next": model(**batch()).loss, "mean": module.mean}

    assert_script_agrees(script, activations=level)


def _switch_adapter(model):
    model.set_adapter("second")
    for name, parameter in model.named_parameters():  # PEFT has frozen the first
        parameter.requires_grad_("lora_" in name)


def _attention(model):
    return next(module for module in model.modules() if hasattr(module, "q_proj"))


BETWEEN = {
    "another adapter": _switch_adapter,
    "no adapter": lambda model: (model.base_model.disable_adapter_layers(), model.requires_grad_()),
    "another scale": lambda model: _attention(model).q_proj.scale_layer(3),
    "eval mode": lambda model: model.eval(),
    "another setting": lambda model: setattr(_attention(model), "scaling", 1.0),
    "another forward": lambda model: setattr(_attention(model).v_proj, "forward", lambda x: x[..., :8]),
    "another attention": lambda model: model.get_base_model().set_attn_implementation("eager"),
}


@pytest.mark.parametrize("change", BETWEEN)
@pytest.mark.parametrize(
    ("kind", "level", "options"),
    [("llama", "layer", {}), ("phi", "layer", {}), ("llama", "mlp", {"use_dora": True}), ("phi", None, {})],
    ids=["blocks", "own code", "DoRA's tiles", "checkpointing"],
)
def test_a_change_between_forward_and_backward(kind, level, options, change):
    def script(prepare):
        noisy = {"attention_dropout": 0.3, "attn_implementation": "eager"}  # which draws the masks that stock does
        model = with_lora(tiny(kind, **noisy if kind == "phi" else {}), **options)
        model.add_adapter("second", peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options))
        prepare(model).train()
        if level is None and "forward" in vars(model.get_base_model()):
            model.get_base_model().gradient_checkpointing_enable()
        loss = model(**padded([11, 4])).loss
        BETWEEN[change](model)
        found = gradients_of(model, loss)
        return {name: it for name, it in found.items() if "embed" not in name} | {"next": model(**batch()).loss}

    assert_script_agrees(script, 1e-4, **{"activations": level} if level else {})


@pytest.mark.parametrize("level", ["mlp", "layer"])
@pytest.mark.parametrize("kind", ["llama", "phi", "mixtral"])
def test_functional_call(kind, level):
    def script(prepare):
        model = prepare(tiny(kind))
        weights = {name: (1.3 * it).detach().requires_grad_() for name, it in model.named_parameters()}
        loss = torch.func.functional_call(model, weights, (), padded([11, 4])).loss
        return {"all": torch.cat([it.flatten() for it in torch.autograd.grad(loss, list(weights.values()))])}

    assert_script_agrees(script, activations=level)


def _through_data(_, inputs):
    inputs[0].data.mul_(3).round_().div_(2)


def _through_numpy(_, inputs):
    inputs[0].detach().numpy()[...] *= 1.5


@pytest.mark.parametrize("hook", [_through_data, _through_numpy])
@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize(
    "name", ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm"]
)
def test_an_input_that_is_changed_behind_autograds_back(name, level, hook):
    def script(prepare):
        model = tiny()
        model.model.layers[1].get_submodule(name).register_forward_pre_hook(hook)
        return gradients_of(model, prepare(model)(**batch()).loss)

    assert_script_agrees(script, activations=level)


_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]


def _all_but_views(_, operator, *__, **___):
    made = any(word in operator.__name__ for word in ("mm", "attention", "softmax", "logsumexp", "silu", "rsqrt"))
    return CheckpointPolicy.MUST_SAVE if made else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("policy", [_PRODUCTS, _all_but_views], ids=["products", "more"])
@pytest.mark.parametrize("where", ["transformers", "round a layer", "round the model"])
@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 4}), ("mixtral", {})])
def test_a_checkpoint_that_saves_some_ops(kind, settings, where, policy, device):
    options = {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, policy)}

    def script(prepare):
        model, found = prepare(tiny(kind, **settings, num_hidden_layers=1, use_cache=False).to(device)), {}
        call, layer = model, model.model.layers[0]
        if "forward" not in vars(model):
            pass
        elif where == "transformers":
            model.gradient_checkpointing_enable(options)
        elif where == "round a layer":
            layer.forward = partial(checkpoint, layer.forward, **options)
        else:
            call = partial(checkpoint, lambda **inputs: model(**inputs), **options)
        for index, inputs in enumerate((padded([7, 4], 7, device=device), packed([3, 5], device=device))):
            found |= {f"{name} {index}": it for name, it in gradients_of(model, call(**inputs).loss).items()}
        return found

    assert_script_agrees(script, 1e-4)
