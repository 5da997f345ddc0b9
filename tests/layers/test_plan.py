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
from liger_dist.layers.mlp import MlpProbe, probe_mlp
from liger_dist.layers.sublayers import Body
from liger_dist.memory.cost import Part
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import patches
from liger_dist.probe.samples import Case, matching
from liger_dist.report import Declined, describe_layers, fused_layers
from tests.support import assert_same_step, batch, packed, padded, pair, step, tiny, with_lora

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
    assert (more - fewer).total() <= 185 and len(more - fewer) <= 32
    assert not [name for name in more if name.startswith("probe/")]


@pytest.mark.parametrize("inputs", [padded([11, 3, 6]), packed([4, 7, 5, 6], rows=2)], ids=["padded", "packed"])
def test_a_layer_that_attends_within_documents_is_three_autograd_nodes(inputs):
    def nodes(layers):
        liger_dist.apply(model := with_lora(tiny(num_hidden_layers=layers)))
        found = [model(**inputs).loss.grad_fn]
        for node in found:
            found += {it for it, _ in node.next_functions if it is not None and it not in found}
        return sum(not hasattr(node, "variable") for node in found)

    assert nodes(3) - nodes(2) == 3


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


class TanhGlu(Body):
    """`down(tanh(gate) * up)`."""

    def __init__(self, in_proj, out_proj):
        super().__init__(out_proj, in_proj)
        self.in_proj = in_proj

    def start(self, run, policy, rows, needs_input_grad):
        first = self.in_proj.prepare(run, rows)
        gate, up = self.in_proj.forward(run, rows, first)
        inner = gate.tanh_() * up
        saved = inner, self.out_proj.prepare(run, inner), first, gate, up
        return saved, saved

    def finish(self, run, policy, rows, started, out):
        self.out_proj.forward(run, *started[:2], (out,))

    def needs_rows(self, run, saved):
        return run.trains(self.in_proj.slots)

    def backward(self, run, policy, rows, grad, saved, out):
        inner, last, first, tanh, up = saved
        self.out_proj.backward(run, (grad,), inner, last, of_inner := torch.empty_like(inner))
        self.in_proj.backward(run, (of_inner * up * (1 - tanh.square()), of_inner * tanh), rows, first, out)

    def formula(self, run, rows):
        gate, up = self.in_proj.formula(run, rows)
        return self.out_proj.formula(run, gate.tanh() * up)[0]

    def cost(self, precision):
        return Part(kept=3 * self.out_proj.inputs * precision.compute)


class TanhProbe(MlpProbe):
    def decide(self):
        self.run(Case())
        is_tanh = len(self.order) == 3 and matching(self.run, [torch.tanh], lambda f, x, g, u, y: (x, x, f(g) * u, y))
        if not is_tanh:
            raise Declined("its gate is no tanh")
        self.check_types()
        return self.form(None)


@pytest.fixture(params=["tried first", "tried last"])
def new_kind(monkeypatch, request):
    """With the two classes above, what CONTRIBUTING.md says that a file in `layers/` must have."""
    monkeypatch.setattr(FusedModule, "kinds", FusedModule.kinds[:])

    class FusedTanhGlu(FusedBody):
        def __init__(self, module, form):
            super().__init__(module, form.bypassed)
            self.form = form

        @classmethod
        def of(cls, module):
            form = probe_mlp(module, TanhProbe)
            return None if form is None else cls(module, form)

        def body(self, planning):
            return TanhGlu(*self.form.projections(self.module, planning))

    if request.param == "tried first":
        FusedModule.kinds.insert(0, FusedModule.kinds.pop())


@pytest.mark.parametrize("level", [*LEVELS, "fit"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_new_kind_of_block_runs_at_every_level_with_no_other_change(new_kind, level, lora):
    models = [with_lora(model) if lora else model for model in (tiny(hidden_act="tanh"), tiny(hidden_act="tanh"))]
    report = liger_dist.apply(models[1], activations=level)
    assert_same_step(*models, **padded([11, 3], side="left"))
    assert fused_layers(report) == (2, 2) and not report.skipped


@pytest.mark.parametrize("activation", ["tanh", "silu"])
def test_a_kind_of_block_gets_neither_the_refusal_nor_the_verdict_of_another(new_kind, activation):
    stock, fused = tiny(hidden_act=activation), tiny(hidden_act=activation)
    assert not liger_dist.apply(fused, strict=True).skipped
    assert len(patches(fused.model.layers[0].mlp)) == 1
    assert_same_step(stock, fused, **padded([11, 3]))
