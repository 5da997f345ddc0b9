"""The loss head against the unpatched model."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaForCausalLM

import liger_dist
from scripts.sweep.meter import Meter
from tests.compare import assert_close
from tests.head.patterns import is_lazy
from tests.support import assert_same_step, batch, pair, step, tiny

LOSS_ONLY = {"norm": False, "mlp": False, "rope": False, "activations": "keep"}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "cohere", "phi", "gpt2", "mixtral"])
@pytest.mark.parametrize("tied", [False, True])
def test_loss_and_gradients_are_stocks(kind, tied):
    stock, fused, report = pair(kind, LOSS_ONLY, tie_word_embeddings=tied)
    extra = {"output_router_logits": True} if kind == "mixtral" else {}
    output = assert_same_step(stock, fused, **batch(), **extra)
    assert report.fused == {"lm_head": "loss"} and not report.skipped
    assert is_lazy(output.logits)


def test_on_the_kernels(triton_device):
    stock, fused, _ = pair("gemma2", device=triton_device)
    assert_same_step(stock, fused, **batch(device=triton_device))


@pytest.mark.parametrize("count", [7, torch.tensor(31), torch.tensor([31])])
def test_num_items_in_batch_and_shift_labels(count):
    stock, fused, _ = pair()
    inputs = batch()
    assert_same_step(stock, fused, **inputs, num_items_in_batch=count)
    assert_same_step(stock, fused, **inputs, shift_labels=inputs["labels"].flip(1), num_items_in_batch=count)


def test_no_labelled_token_gives_zero():
    fused, inputs = pair()[1], batch()
    inputs["labels"].fill_(-100)
    for extra in ({}, {"num_items_in_batch": 0}):
        output, grads = step(fused, **inputs, **extra)
        assert output.loss == 0 and len(grads) == len(list(fused.parameters()))
        assert not any(grad.any() for grad in grads.values())


def test_logits_never_exist_whole():
    fused = pair(options={"loss_scratch_mib": 0.5}, vocab_size=8192, hidden_size=16)[1]
    with Meter() as meter:
        step(fused, **batch(rows=4, length=128))
    assert meter.peak < 4 * 128 * 8192 * 4 / 3


def test_logits_are_kept_where_they_are_wanted():
    stock, fused, _ = pair("gemma2")
    inputs = batch()
    assert_close(fused(**inputs, skip_logits=False).logits, stock(**inputs).logits)
    assert_close(
        fused(inputs["input_ids"], logits_to_keep=2).logits, stock(inputs["input_ids"], logits_to_keep=2).logits
    )
    stock.eval(), fused.eval()
    assert_close(fused(**inputs).logits, stock(**inputs).logits)
    with torch.inference_mode():
        output = fused(**batch(), skip_logits=True)
    assert_close(output.loss, stock(**inputs).loss)
    assert is_lazy(output.logits)
    tokens = [model.generate(inputs["input_ids"], max_new_tokens=3, do_sample=False) for model in (stock, fused)]
    assert torch.equal(*tokens)
    assert is_lazy(fused(inputs["input_ids"], skip_logits=True).logits)


def test_tuples_positional_labels_and_logits_to_keep():
    stock, fused, _ = pair()
    ids, labels = batch().values()
    output = fused(ids, labels=labels, return_dict=False)
    assert_close(output[0], stock(ids, labels=labels).loss)
    assert is_lazy(output[1])
    gap = list(inspect.signature(fused.forward).parameters).index("labels") - 1
    assert is_lazy(fused(ids, *[None] * gap, labels).logits)
    assert_same_step(stock, fused, input_ids=ids, labels=labels[:, -4:], logits_to_keep=4)


@pytest.mark.parametrize("frozen", ["model.", "lm_head."])
def test_a_frozen_part(frozen):
    stock, fused, _ = pair()
    for model in (stock, fused):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(frozen))
    assert_same_step(stock, fused, **batch())


def test_embeddings_resized_after_apply():
    stock, fused, _ = pair()
    for model in (stock, fused):
        torch.manual_seed(1)
        model.resize_token_embeddings(131, mean_resizing=False)
    inputs = batch()
    inputs["labels"][0, 3] = 130
    assert is_lazy(assert_same_step(stock, fused, **inputs).logits)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    "lora", [{"target_modules": ["lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}]
)
def test_an_adapter_on_the_head_trains_with_the_loss_fused(lora, late):
    peft = pytest.importorskip("peft")
    stock, fused = tiny(), tiny()
    report = liger_dist.apply(fused) if late else None
    models = []
    for model in (stock, fused):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **lora)))
    report = report or liger_dist.apply(models[1])
    assert_same_step(*models, **batch())
    assert "loss" in report.fused.values() and not report.skipped


def test_a_users_loss_function_and_a_hook_on_the_head_are_left_alone():
    stock, fused = tiny(), tiny()
    stock.loss_function = fused.loss_function = lambda logits, **_: logits.square().mean()
    assert "loss_function" in liger_dist.apply(fused).skipped["lm_head"]
    assert_same_step(stock, fused, **batch())
    stock, fused, report = pair()
    for model in (stock, fused):
        model.lm_head.register_forward_hook(lambda module, args, logits: logits.sin())
    assert_same_step(stock, fused, **batch())
    assert "hook" in report.skipped["lm_head"]


class Halved(torch.Tensor):
    """A weight with a matrix product of its own, as quantised ones have."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args) / 2


def test_a_head_weight_of_a_special_kind_keeps_its_own_product():
    stock, fused, report = pair()
    for model in (stock, fused):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().as_subclass(Halved), requires_grad=False)
    assert_same_step(stock, fused, **batch())
    assert "Halved" in report.skipped["lm_head"]


def _in_place(z):
    z /= 3
    z *= 1.5
    return z


def _aliased(z):
    rows = z.view(-1, z.size(-1))
    z *= 3
    return rows.view(z.shape)


def _copied_then_changed(z):
    doubled = z * 2
    z.add_(doubled.sin())
    return doubled + z


class Custom(LlamaForCausalLM):
    change = None

    def forward(self, input_ids, labels=None):
        logits = type(self).change(self.lm_head(self.model(input_ids).last_hidden_state))
        counted = labels[:, 1:] >= 0
        rows = logits[..., :-1, :][counted].contiguous().float()
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(rows.view(-1, rows.shape[-1]), labels[:, 1:][counted])
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize(
    ("change", "fuses"),
    [
        (lambda z: 0.5 * z, True),
        (lambda z: -2 * torch.tanh(z.to(torch.float32) / 0.7) / 3, True),
        (_in_place, True),
        (_aliased, False),
        (_copied_then_changed, False),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: z + torch.arange(z.shape[-1]) / 50, False),
        (lambda z: torch.cat([z[..., :50], z[..., 50:] * 2], dim=-1), False),
        (lambda z: z * torch.tensor(2.0), False),
        (lambda z: F.log_softmax(z, dim=-1), False),
    ],
)
def test_what_a_model_does_to_its_logits_is_followed_or_built(change, fuses, monkeypatch):
    monkeypatch.setattr(Custom, "change", change)
    stock = Custom(tiny().config).train()
    fused = copy.deepcopy(stock)
    report = liger_dist.apply(fused)
    output = assert_same_step(stock, fused, **batch())
    assert is_lazy(output["logits"]) == fuses
    assert ("lm_head" in report.fused, "lm_head" in report.skipped) == (fuses, not fuses)
    if not fuses:
        liger_dist.apply(fused, strict=True)
        with pytest.raises(RuntimeError, match="needs them whole"):
            fused(**batch())


def test_logits_that_enter_an_autograd_function_raise_rather_than_lose_their_gradient(monkeypatch):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: z * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    monkeypatch.setattr(Custom, "change", Doubled.apply)
    model = Custom(tiny().config).train()
    liger_dist.apply(model)
    with pytest.raises(RuntimeError, match='"loss": false'):
        model(**batch())


def test_an_exception_in_forward_leaves_no_stand_in():
    stock, fused, _ = pair()

    def fail(*_):
        raise torch.OutOfMemoryError

    hook = fused.model.layers[1].mlp.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        fused(**batch())
    hook.remove()
    assert type(fused.lm_head) is nn.Linear
    inputs = batch()
    inputs["labels"][0, 2] = 999
    with pytest.raises(ValueError, match="label 999"):
        fused(**inputs)
    assert_same_step(stock, fused, **batch())


@pytest.mark.parametrize("level", ["lean", "layer"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_weights(duplicate, level):
    stock, fused, _ = pair(options={"activations": level})
    step(fused, **batch())
    twin = duplicate(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    assert type(twin) is type(stock) and list(twin.state_dict()) == list(stock.state_dict())
    assert is_lazy(assert_same_step(stock, twin, **batch()).logits)


def test_remove_and_reconfigure_leave_no_trace(tmp_path):
    model, other = tiny(), tiny()
    before = [set(vars(module)) for module in model.modules()]
    liger_dist.apply(model, activations="layer")
    assert not is_lazy(other(**batch()).logits)
    assert "loss" not in liger_dist.apply(model, {"loss": False}).fused.values()
    assert not is_lazy(model(**batch()).logits)
    liger_dist.apply(model)
    model.save_pretrained(tmp_path)
    assert_same_step(LlamaForCausalLM.from_pretrained(tmp_path).train(), model, **batch())
    liger_dist.remove(model)
    added = {key for keys, module in zip(before, model.modules(), strict=True) for key in set(vars(module)) - keys}
    assert not [key for key in added if "liger" in key or "forward" in key or "loss" in key]


def test_under_autocast():
    stock, fused, _ = pair("granite")
    _, exact = step(stock, **batch())
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model(**batch()) for model in (stock, fused)]
    stock.zero_grad()
    sum(output.loss for output in outputs).backward()
    ours, theirs = (model.lm_head.weight.grad - exact["lm_head.weight"] for model in (fused, stock))
    assert fused.lm_head.weight.grad.dtype == torch.float32 and ours.norm() < 1.5 * theirs.norm()


@pytest.mark.parametrize("level", ["lean", "layer"])
def test_a_compiled_model_compiles_its_trunk_whole_and_builds_no_logits(level):
    stock, fused, _ = pair("gemma2", {"activations": level})
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum("torch._C._nn.linear(" in line for line in graph.print_readable(False).splitlines()))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    fused.compile(backend=backend)
    # Where Hugging Face's `kernels` is installed, it sets a variable in each norm, which a traced checkpoint refuses.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_same_step(stock, fused, **batch(), use_cache=False)
        assert is_lazy(assert_same_step(stock, fused, **batch(), use_cache=False).logits)
    assert max(graphs) == 2 * 7


def test_layers_that_are_compiled_one_by_one_share_one_graph():
    stock, fused, _ = pair(num_hidden_layers=3)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for layer in fused.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same_step(stock, fused, **batch(), use_cache=False)
    assert len(graphs) == 1


def test_offloaded_weights_of_a_device_map():
    from accelerate import cpu_offload

    stock, fused = tiny().eval(), cpu_offload(tiny().eval(), torch.device("cpu"))
    assert liger_dist.apply(fused).fused["lm_head"] == "loss"
    with torch.no_grad():
        output = fused(**batch(), skip_logits=True)
    assert_close(output.loss, stock(**batch()).loss)
    assert is_lazy(output.logits)


def test_a_model_with_nothing_to_fuse_says_so_and_strict_raises():
    model = nn.Sequential(nn.Linear(2, 2))
    assert "no loss to fuse" in str(liger_dist.apply(model))
    with pytest.raises(ValueError, match='"strict" is set'):
        liger_dist.apply(model, strict=True)


@pytest.mark.parametrize("state", ["fused", "stock", "hooked"])
@pytest.mark.parametrize("kind", ["gemma2", "granite", "mixtral"])
def test_logprobs_through_a_model(kind, state):
    stock, model = tiny(kind), tiny(kind)
    if state != "stock":
        liger_dist.apply(model)
    if state == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    ids, labels = batch().values()
    found = liger_dist.logprobs(model, ids, labels, temperature=0.7, entropy=True)
    everything = (stock(ids).logits[:, :-1] / 0.7).log_softmax(-1)
    picked = everything.gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]
    expected = [F.pad(x * (labels[:, 1:] >= 0), (0, 1)) for x in (picked, -(everything.exp() * everything).sum(-1))]
    seeds = torch.randn(2, *ids.shape).unbind()
    found += torch.autograd.grad(found, list(model.parameters()), seeds)
    expected += torch.autograd.grad(expected, list(stock.parameters()), seeds)
    for value, right in zip(found, expected, strict=True):
        assert_close(value, right, 1e-4)
    assert ("forward" in vars(model)) == (state != "stock")
