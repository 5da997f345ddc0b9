"""Nothing of a call lives on the model: threads, nested calls, `del`, `remove` at any moment, and old pickles."""

import gc
import io
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import liger_dist
from liger_dist import compat
from liger_dist._pickles import reopen
from liger_dist.config import LEVELS
from liger_dist.fuse.apply import report_of
from tests.checks import fused_nodes
from tests.compare import assert_close
from tests.engines.support import ROOT, environment
from tests.support import assert_same_step, batch, noted, padded, pair, step, tiny, with_lora

ALL_LEVELS = (*LEVELS, "fit")


def gradients(model, loss):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def assert_all_close(found, right):
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, 2e-5)


@pytest.mark.parametrize(
    ("kind", "level"), [("llama", "lean"), ("mixtral", "mlp"), ("gemma2", "layer"), ("phi", "fit")]
)
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "only logprobs"])
def test_threads_do_not_meet(kind, level, fuse):
    stock, model = tiny(kind), tiny(kind)
    liger_dist.apply(model, activations=level, enabled=fuse)

    def work(model, seed):
        inputs = batch(2, 5 + seed % 7, seed)
        if seed % 3 == 0:
            return gradients(model, model(**inputs).loss)
        if seed % 3 == 1:
            return gradients(model, model(inputs["input_ids"]).logits.square().mean())
        return gradients(model, liger_dist.logprobs(model, **inputs).sum())

    right, interval = [work(stock, seed) for seed in range(24)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            found = list(threads.map(partial(work, model), range(24)))
    finally:
        sys.setswitchinterval(interval)
    for ours, theirs in zip(found, right, strict=True):
        assert_all_close(ours, theirs)
    assert ("forward" in vars(model)) == fuse


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("labels", [False, True])
def test_a_call_from_inside_a_call(level, labels):
    results = []
    for model in pair(options={"activations": level})[:2]:
        inner = []

        def call_again(*_, model=model, inner=inner):
            if not inner:
                inner.append(None)
                output = model(**batch(1, 7, seed=3)) if labels else model(batch(1, 7, seed=3)["input_ids"])
                inner.append(output.loss if labels else output.logits.square().mean())

        model.model.layers[1].register_forward_pre_hook(call_again)
        results.append(gradients(model, model(**batch()).loss + inner[1]))
    assert_all_close(*results[::-1])


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "gpt2"])
def test_del_frees_the_weights_at_once(kind, level):
    pair(kind, {"activations": level})[1](**batch())  # whatever is imported or learnt only once
    model = tiny(kind)
    gc.collect()
    gc.disable()
    try:
        report = liger_dist.apply(model, activations=level)
        step(model, **batch())
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not [weight for weight in weights if weight() is not None] and report.fused
    finally:
        gc.enable()


@pytest.mark.parametrize("level", ALL_LEVELS)
def test_a_backward_and_a_trunk_outlive_their_model(level):
    stock, fused, _ = pair(options={"activations": level, "mlp_tile_tokens": 4})
    loss, parameters = fused(**batch()).loss, list(fused.parameters())
    del fused
    assert_all_close(torch.autograd.grad(loss, parameters), gradients(stock, stock(**batch()).loss)[1:])
    trunk, ids = pair(options={"activations": level})[1].model, batch()["input_ids"]
    assert_close(trunk(ids).last_hidden_state, stock.model(ids).last_hidden_state)


def by_hand(model):
    inner = type(model.model.layers[0]).__call__
    for layer in model.model.layers:
        call = lambda self, x, **kw: checkpoint(partial(inner, self, **kw), x, use_reentrant=False)  # noqa: E731
        layer.__class__ = type("Checkpointed", (type(layer),), {"__call__": call})


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "phi"])
@pytest.mark.parametrize("checkpointing", [None, "transformers", "by hand"])
@pytest.mark.parametrize("change", [liger_dist.remove, partial(liger_dist.apply, norm=False)], ids=["remove", "apply"])
def test_remove_between_forward_and_backward(level, kind, checkpointing, change):
    stock, fused = tiny(kind), tiny(kind)
    if checkpointing:
        by_hand(fused) if checkpointing == "by hand" else fused.gradient_checkpointing_enable()
    liger_dist.apply(fused, activations=level)
    loss = fused(**batch(), use_cache=False).loss
    change(fused)
    before = [dict(vars(module)) for module in fused.modules()]
    assert_all_close(gradients(fused, loss), gradients(stock, stock(**batch()).loss))
    assert [set(vars(module)) for module in fused.modules()] == [set(state) for state in before]
    assert_same_step(stock, fused, **batch(), use_cache=False)


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("where", ["model.layers.1", "model.layers.1.mlp", "model.norm"])
def test_remove_during_forward(level, where):
    stock, fused, _ = pair(options={"activations": level})
    fused.get_submodule(where).register_forward_pre_hook(lambda *_: liger_dist.remove(fused))
    assert_same_step(stock, fused, **batch())


PICKLE = """
import pickle, sys, peft, torch, transformers, liger_dist
from liger_dist import compat
assert liger_dist.__file__.startswith(sys.argv[1])
models, ids = [], torch.arange(8).view(2, 4)
for options in ({}, {"activations": "fit", "loss": False}, {"activations": "keep", "loss": False}, "liger", "lora"):
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], use_kernels=False).train()
    if options == "liger":
        compat.apply_liger_kernel_to_mixtral(model=model, cross_entropy=True, fused_linear_cross_entropy=False)
    elif options == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model.get_base_model()._set_gradient_checkpointing()
        liger_dist.apply(model, activations="layer")
    else:
        liger_dist.apply(model, options)
    model(input_ids=ids, attention_mask=(ids < 7).long(), labels=ids)
    models.append(pickle.dumps(model))
pickle.dump(models, open(sys.argv[1] + "/models", "wb"))
"""
PICKLE_AGAIN = """
import pickle, sys, liger_dist
assert liger_dist.__file__.startswith(sys.argv[1])
models = pickle.load(open(sys.argv[2], "rb"))
for place in (0, 1, 4):  # of the other two, this release leaves one unfused and cannot open the other
    models[place] = pickle.dumps(pickle.loads(models[place]))
pickle.dump(models, open(sys.argv[1] + "/models", "wb"))
"""


def pickled_by(release, folder, script, *arguments):
    archive = shutil.which("git") and subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if not archive or archive.returncode:
        pytest.skip("needs the history")
    tiny("mixtral").save_pretrained(folder)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-c", script, folder, *arguments], cwd=folder, env=environment(), check=True)
    return folder / "models"


@pytest.mark.parametrize("release", ["97021d2", "d87a00b"])
def test_a_model_that_a_release_pickled_opens_and_trains(release, tmp_path):
    assert_opens_and_trains(stored := pickled_by(release, tmp_path / "first", PICKLE), release)
    if release == "97021d2":
        assert_opens_and_trains(pickled_by("d87a00b", tmp_path / "second", PICKLE_AGAIN, stored), release)


def assert_opens_and_trains(stored, release):
    models = [pickle.loads(model) for model in pickle.loads(stored.read_bytes())]
    for model, level in zip(models, ("lean", "fit", "keep", "lean", "layer"), strict=True):
        stock = (
            tiny("mixtral")
            if level != "layer"
            else with_lora(tiny("mixtral"), r=8, lora_alpha=8, target_modules=["q_proj"])
        )
        stock.load_state_dict(model.state_dict()) if level == "layer" else None
        for inputs in (batch(), padded([11, 4])):
            assert_same_step(stock, model, **inputs)
        assert fused_nodes(model(**batch()).loss)
        if (release, level) != ("97021d2", "keep"):  # of which it stored no options
            report = report_of(model)
            assert report.activations == level and "runs MixtralAttention fused" in str(report)
            assert ("loss_function" in report.fused) == (model is models[3]) and not noted(report, "unfused")
        assert names_in(pickle.dumps(model)) <= {"liger_dist._pickles reopen", "liger_dist.report Report"}
        liger_dist.remove(model)
        assert not any("forward" in vars(module) for module in model.modules())


def names_in(stored):
    """Those of ours that a pickle needs."""

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            found.update([f"{module} {name}"] * module.startswith("liger_dist"))
            return super().find_class(module, name)

    found = set()
    Noting(io.BytesIO(stored)).load()
    return found


@pytest.mark.parametrize("kind", ["llama", "mixtral", "cohere"])
@pytest.mark.parametrize("how", ["apply", "lora", "liger", "wrapped"])
def test_a_pickle_holds_the_model_and_its_options_and_none_of_our_classes(kind, how):
    stock, model = (with_lora(tiny(kind)) if how == "lora" else tiny(kind) for _ in range(2))
    if how == "liger":
        compat.apply_liger_kernel_to_llama(model=model, rms_norm=False, layer_norm=False)
    else:
        liger_dist.apply(model, activations="mlp", rope=False)
    if how == "wrapped":
        model.model.norm.forward = partial(model.model.norm.forward)
    step(model, **padded([11, 4]))
    stored = pickle.dumps(model)
    assert names_in(stored) == {"liger_dist._pickles reopen"}
    opened = pickle.loads(stored)
    assert_same_step(stock, opened, **padded([11, 4]))
    assert report_of(opened) == report_of(model) or (how == "wrapped" and "model.norm" in report_of(opened).skipped)
    assert_same_step(stock, model, **padded([11, 4]))


def test_a_part_of_a_model_pickles_as_stock_and_a_later_format_is_refused():
    model = pair()[1]
    assert not names_in(pickle.dumps(model.model.layers[0]))
    assert report_of(pickle.loads(pickle.dumps(model.model))).fused
    with pytest.raises(ValueError, match="format 2, by a later liger-dist; upgrade"):
        reopen(tiny(), ({}, {"format": 2}))


def test_the_migration_is_loaded_only_for_an_older_pickle():
    script = "import sys, liger_dist; assert not {'liger_dist._old_pickles', 'liger_dist._pickles'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
