"""A layer is planned once, a warm call asks no questions, and a new kind of block is one class in one file."""

import gc
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.layers.body import FusedBody
from liger_dist.layers.linear.modules import projection_of
from liger_dist.layers.sublayers import Body
from liger_dist.memory.cost import Part
from liger_dist.patches.fused import FusedModule
from liger_dist.report import describe_layers, fused_layers
from tests.support import assert_same_step, batch, padded, pair, step, tiny, with_lora

PACKAGE = Path(liger_dist.__file__).parent


def calls_in_a_forward(model, inputs):
    """By file, once the model is warm."""
    counts = Counter()

    def count(frame, event, _):
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            counts[path.relative_to(PACKAGE).as_posix()] += 1

    liger_dist.apply(model)
    for _ in range(2):
        step(model, **inputs)
    sys.setprofile(count)
    try:
        model(**inputs)
    finally:
        sys.setprofile(None)
    return counts


def test_a_warm_layer_with_lora_on_padded_rows_makes_few_calls_and_none_into_the_probes():
    more, fewer = (calls_in_a_forward(with_lora(tiny(num_hidden_layers=n)), padded([11, 3, 6])) for n in (3, 2))
    assert (more - fewer).total() <= 200
    assert not [name for name in more if name.startswith("probe/")]


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2", "cohere"])
@pytest.mark.parametrize("level", ["lean", "layer"])
def test_new_lengths_and_new_values_of_the_weights_need_no_new_plan(kind, level, monkeypatch):
    model = with_lora(tiny(kind), target_modules=["q_proj", "o_proj"])
    liger_dist.apply(model, activations=level)
    step(model, **padded([11, 3])), step(model, **batch())
    monkeypatch.setattr("liger_dist.fuse.layer.plan_layer", None)
    monkeypatch.setattr("liger_dist.fuse.layer.rows_needed", None)
    monkeypatch.setattr("liger_dist.layers.body.Planning", None)
    for length in (7, 16):
        torch.optim.SGD(model.parameters(), 0.1).step()
        step(model.eval().train(), **padded([length, 2, 5], length)), step(model, **batch(3, length))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere"])
@pytest.mark.parametrize("child", ["self_attn", "mlp", "mlp.up_proj", "input_layernorm"])
def test_a_plan_keeps_no_module_alive_that_is_taken_out(kind, child):
    _, fused, _ = pair(kind)
    step(fused, **padded([11, 3]))
    layer = fused.model.layers[0]
    weight = weakref.ref(next(layer.get_submodule(child).parameters()))
    gc.disable()
    try:
        layer.set_submodule(child, nn.Identity())
        assert weight() is None
    finally:
        gc.enable()


def test_the_report_has_one_line_for_each_kind_of_layer():
    _, fused, report = pair(
        "qwen3_moe", mlp_only_layers=[0, 1], num_hidden_layers=3, num_experts=4, num_experts_per_tok=2
    )
    step(fused, **batch())
    assert describe_layers(report) == [
        "2 x Qwen3MoeDecoderLayer runs Qwen3MoeAttention and Qwen3MoeMLP fused",
        "1 x Qwen3MoeDecoderLayer runs Qwen3MoeAttention fused, and Qwen3MoeSparseMoeBlock as its own code, "
        "with fused norms and experts",
    ]
    assert all(line in " ".join(str(report).split()) for line in describe_layers(report))


class TanhMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return self.down(self.up(x).tanh())


@pytest.fixture
def new_kind(monkeypatch):
    """What CONTRIBUTING.md says that a file in `layers/` must have."""
    monkeypatch.setattr(FusedModule, "kinds", FusedModule.kinds[:])

    class TanhBody(Body):
        def __init__(self, in_proj, out_proj):
            super().__init__(out_proj, in_proj)
            self.in_proj = in_proj

        def start(self, run, policy, rows, needs_input_grad):
            first = self.in_proj.prepare(run, rows)
            inner = self.in_proj.forward(run, rows, first)[0].tanh_()
            saved = inner, first, self.out_proj.prepare(run, inner)
            return saved, saved

        def finish(self, run, policy, rows, started, out):
            self.out_proj.forward(run, started[0], started[2], (out,))

        def needs_rows(self, run, saved):
            return run.trains(self.in_proj.slots)

        def backward(self, run, policy, rows, grad, saved, out):
            inner, first, last = saved
            self.out_proj.backward(run, (grad,), inner, last, of_inner := torch.empty_like(inner))
            self.in_proj.backward(run, (of_inner.mul_(1 - inner.square()),), rows, first, out)

        def formula(self, run, rows):
            return self.out_proj.formula(run, self.in_proj.formula(run, rows)[0].tanh())[0]

        def cost(self, precision):
            return Part(kept=self.out_proj.inputs * precision.compute)

    class FusedTanh(FusedBody):
        @classmethod
        def of(cls, module):
            return cls(module) if type(module) is TanhMlp else None

        def recognised(self):
            return TanhMlp

        def body(self, planning):
            return TanhBody(*(projection_of([it], planning) for it in (self.module.up, self.module.down)))


@pytest.mark.parametrize("level", [*LEVELS, "fit"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_new_kind_of_block_runs_at_every_level_with_no_other_change(new_kind, level, lora):
    models = []
    for model in (tiny(), tiny()):
        torch.manual_seed(0)
        for layer in model.model.layers:
            layer.mlp = TanhMlp()
        models.append(with_lora(model) if lora else model)
    report = liger_dist.apply(models[1], activations=level)
    assert_same_step(*models, **padded([11, 3], side="left"))
    assert fused_layers(report) == (2, 2) and describe_layers(report)[0].endswith("LlamaAttention and TanhMlp fused")
