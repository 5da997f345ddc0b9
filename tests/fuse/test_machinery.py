"""Torch's own machinery gives stock's results on a fused model, unfused if need be."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import assert_script_agrees, batch, gradients_of, noted, padded, pair, step, tiny, with_lora

IDS = batch()["input_ids"]


def _model(prepare, lora=False):
    model = tiny(attn_implementation="eager")
    step(model := prepare(with_lora(model) if lora else model), **batch())
    return model


def _functional(model):
    """The loss as a function of the trained weights and the ids, and those weights."""
    weights = {name: it.detach() for name, it in model.named_parameters() if it.requires_grad}
    return lambda given, ids: torch.func.functional_call(model, given, (ids,), {"labels": ids}).loss, weights


def _dual(loss, weights):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(it, it.cos()) for name, it in weights.items()}
        return {"tangent": forward_ad.unpack_dual(loss(duals, IDS)).tangent}


TRANSFORMS = {
    "grad": lambda loss, weights: torch.func.grad(loss)(weights, IDS),
    "for each sample": lambda loss, weights: torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, IDS[:, None]),
    "jvp": lambda loss, weights: {"tangent": torch.func.jvp(lambda it: loss(it, IDS), (weights,), (weights,))[1]},
    "forward-mode AD": _dual,
    "make_fx": lambda loss, weights: {"loss": make_fx(loss)(weights, IDS)(weights, IDS.flip(1))},
}


@pytest.mark.parametrize("how", TRANSFORMS)
@pytest.mark.parametrize(("lora", "level"), [(False, "lean"), (True, "layer")])
def test_a_transform_of_the_models_own_loss(how, lora, level, device):
    def script(prepare):
        model = _model(prepare, lora)
        return TRANSFORMS[how](*_functional(model)) | {"afterwards": model(**batch()).loss}

    report = assert_script_agrees(script, 1e-4, activations=level)
    assert report.fused.get("base_model.model.lm_head" if lora else "lm_head") == "loss" and not noted(
        report, "at work"
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_export(strict, training):
    def script(prepare):
        inputs = padded([11, 4]) | {"use_cache": False} | ({} if training else {"labels": None})
        output = torch.export.export(prepare(tiny()).train(training), (), inputs, strict=strict).module()(**inputs)
        return {name: it.detach() for name, it in output.items()}

    assert_script_agrees(script)


@pytest.mark.parametrize("level", ["lean", "layer", "fit"])
@pytest.mark.parametrize("how", ["meta", "fake weights", "fake inputs"])
@pytest.mark.parametrize("more", [{}, {"position_ids": torch.arange(11)[None]}], ids=["plain", "positions"])
def test_tensors_with_no_values(how, level, more):
    def script(prepare):
        model, mode = prepare(tiny()), FakeTensorMode(allow_non_fake_inputs=True)
        convert = (lambda it: it.to("meta")) if how == "meta" else mode.from_tensor
        if how != "fake inputs":
            model.model.rotary_emb.inv_freq = convert(model.model.rotary_emb.inv_freq)
            model.load_state_dict({name: convert(it) for name, it in model.state_dict().items()}, assign=True)
        inputs = {name: convert(it) for name, it in (batch() | more).items()}
        with mode if how != "meta" else torch.device("meta"):
            grads = torch.autograd.grad(model(**inputs).loss, list(model.parameters()))
        return {"sizes": torch.tensor([float(it.numel()) for it in grads])}

    assert_script_agrees(script, activations=level)


@pytest.mark.parametrize(
    ("level", "lora", "dynamo"), [("keep", False, True), ("lean", False, False), ("layer", True, False)]
)
def test_compiled_autograd(level, lora, dynamo, triton_device):
    device = triton_device

    def script(prepare):
        model = tiny(num_hidden_layers=1, tie_word_embeddings=True).to(device)
        model = prepare(with_lora(model) if lora else model)
        torch.compiler.reset()
        compiler = torch.compile(backend="eager") if dynamo and "forward" in vars(model) else lambda graph: graph
        for seed in range(2 - dynamo):
            loss = model(**padded([7, 4], 7, seed=seed, device=device)).loss
            with compiled_autograd._enable(compiler):
                loss.backward()
        return {name: it.grad for name, it in model.named_parameters() if it.requires_grad}

    assert_script_agrees(script, 1e-4, activations=level)


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "gemma2"])
def test_a_retained_graph(kind, level):
    def script(prepare):
        model = prepare(tiny(kind))
        loss = model(**padded([11, 4])).loss
        (grad,) = torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight, retain_graph=True)
        (loss / 3).backward(retain_graph=True)
        return gradients_of(model, loss / grad.norm())

    assert_script_agrees(script, 1e-4, activations=level)


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize(("kind", "lora"), [("qwen3", False), ("llama", True), ("mixtral", False), ("phi", False)])
def test_a_second_derivative(kind, lora, level):
    def script(prepare):
        model = prepare(with_lora(tiny(kind)) if lora else tiny(kind))
        trained, is_fused = [it for it in model.parameters() if it.requires_grad], "forward" in vars(model.model)
        with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * (is_fused and kind != "phi")]):
            loss = model(**padded([11, 4])).loss
            first = torch.autograd.grad(loss, trained, create_graph=True)
            second = torch.autograd.grad(sum(it.square().sum() for it in first), trained)
        return {"second": torch.cat([it.flatten() for it in second])}

    assert_script_agrees(script, 1e-4, activations=level)


class _Rounding(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.tanh() if func is F.linear else result


class _Halving(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.ops.aten.mm.default else result


@pytest.mark.parametrize("mode", [_Rounding, _Halving])
@pytest.mark.parametrize("level", ["lean", "layer"])
def test_a_mode_that_changes_results_gets_stocks_ops(mode, level):
    def script(prepare):
        model = prepare(tiny())
        step(model, **padded([11, 4]))
        with mode():
            loss = model(**padded([11, 4])).loss
        return gradients_of(model, loss)

    assert noted(assert_script_agrees(script, activations=level), mode.__name__)


class _Looking(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_mode_that_has_ended_before_the_recompute():
    def script(prepare):
        model = prepare(tiny())
        model.gradient_checkpointing_enable()
        with _Looking():
            loss = model(**padded([11, 4])).loss
        return gradients_of(model, loss)

    assert_script_agrees(script)


def test_a_default_device_is_no_obstacle():
    _, fused, report = pair()
    with torch.device("cpu"):
        step(fused, **padded([11, 4]))
    assert not report.notes
