"""Learn whether experts behind transformers' experts interface compute what `ops.experts` does, and with which gate."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import clone_with, own_tensor
from liger_dist._internals.transformers import GATE, behind_experts_interface, default_experts
from liger_dist.ops._experts import Form, formula
from liger_dist.ops._routing import Gate
from liger_dist.probe.code import settings_key
from liger_dist.probe.mlp import ACTIVATIONS
from liger_dist.probe.samples import Run, call, judge, sample
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

WEIGHTS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")


def recognise_experts(module: nn.Module) -> Form | None:
    """None for a module of another kind. The type in the result means nothing."""
    if not behind_experts_interface(module):
        return None
    names = WEIGHTS[: 4 if getattr(module, "has_bias", False) else 2]
    if GATE in vars(module) or any(own_tensor(module, name) is None for name in names):
        raise Declined("they have no gate, or one of their own")
    children = [child for child in module.children() if next(child.parameters(), None) is None]
    return judge(
        Guard(module.modules(), GATE, calls=False),
        lambda: ("experts", settings_key(module, *children), *_gate_run(module, 1).trace.steps),
        partial(_probe, module, names),
    )


def _gate_run(module: nn.Module, size: float) -> Run:
    x = (sample((24, 48), 0) * size).detach().requires_grad_()
    trace = Trace((x,), clamps=True)
    return Run((x,), (call(trace, clone_with(module, {}, True), GATE, x),), trace)


def _gate(module: nn.Module) -> Gate:
    """A clamp is vouched for by samples round each constant of the code, and far beyond the largest."""
    constants = sorted(it for it in _gate_run(module, 1).trace.constants | {1.0} if 0 < it < 1e15)
    runs = [_gate_run(module, size) for size in (*constants, 30 * constants[-1])]
    for options in product(ACTIVATIONS, (False, True), (None, *constants), constants, (0.0, 1.0)):
        if all(run.equals(Gate(*options)) for run in runs):
            return Gate(*options)
    raise Declined("their gate is none that the op has")


def _probe(module: nn.Module, names: tuple[str, ...]) -> Form:
    """The module's default implementation runs, on three small experts."""
    form = Form(_gate(module), torch.float64, bool(getattr(module, "is_transposed", False)))
    shapes = [(3, *shape[:: -1 if form.transposed else 1]) for shape in ((48, 16), (16, 24))] + [(3, 48), (3, 16)]
    weights = [sample(shape, seed) for seed, shape in enumerate(shapes[: len(names)])]
    x, scores, chosen = sample((40, 16), 5), sample((40, 2), 6), torch.arange(80).view(40, 2) % 7 % 3
    copy = clone_with(module, {**dict(zip(names, weights, strict=True)), "num_experts": 3}, True)
    try:
        out = default_experts()(copy, x, chosen, scores)
    except Exception as error:
        raise Declined(f"they fail on a sample input ({type(error).__name__})") from None

    def ours(*tensors: Tensor) -> Tensor:
        return formula(form, chosen, *tensors, *[None] * (4 - len(names)))

    if not Run((x, scores, *weights), (out,), Trace(())).equals(ours):
        raise Declined("they do more than project, gate and project")
    return replace(form, dtype=torch.float32)
