"""MoE experts as `ops.experts`, with PEFT's adapters on their weights at low rank. The router runs its own code."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from liger_dist._internals.autograd import keeps_order
from liger_dist._internals.expert_parallel import dispatchers
from liger_dist._internals.modules import children, clone_with, own_tensor
from liger_dist._internals.peft import LORA_ON_PARAMETER, acts_on_columns, kind_name
from liger_dist._internals.transformers import GATE, behind_experts_interface, chosen_experts, default_experts
from liger_dist._types import Args, Kwargs
from liger_dist.layers.gate import FusedGate, GatedExperts
from liger_dist.layers.linear.lora import Adapter, LoraLayer, adapters_of
from liger_dist.layers.mlp import ACTIVATIONS
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._experts import Form, begin, check, compute_dtype, formula
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._packed import NF4_BLOCK, Packed
from liger_dist.ops._routing import Gate
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.patch import Fusion, Patch, own_forward, patch_of, uninstall
from liger_dist.patches.strict import Failure
from liger_dist.probe.code import settings_key
from liger_dist.probe.samples import Comparison, call_traced, judge, sample, takes_one_tensor
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined, declining_errors, explain, note, starred
from liger_dist.state.guard import Guard

_ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")
# A call that the op has been found to take. It runs apart from those checks: what a graph's trial refuses in it is no
# reason for the experts to run their own code.
Ready = Callable[[], Tensor]


def weight_names(module: nn.Module) -> tuple[str, ...]:
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    return first, "down_proj", f"{first}_bias", "down_proj_bias"


def may_be_dense(module: nn.Module) -> bool:
    """Whether it has stacks of weights and takes no routing, as those of `dense_experts` do."""
    holds_stacks = all(own_tensor(module, name) is not None for name in weight_names(module)[:2])
    return holds_stacks and not behind_experts_interface(module) and takes_one_tensor(type(module).forward)


def is_stack(module: nn.Module, name: str) -> bool:
    """Whether `name` is one of the two stacks of weights of experts."""
    return name in weight_names(module)[:2] and (behind_experts_interface(module) or may_be_dense(module))


def can_pack(module: nn.Module, name: str, shape: Sequence[int]) -> bool:
    """Whether it is such a stack, and can be held in 4 bits. No block may lie in two experts."""
    return len(shape) == 3 and shape[1] * shape[2] % NF4_BLOCK == 0 and is_stack(module, name)


class FusedExperts(GatedExperts):
    part = label = "experts"

    def __init__(self, module: nn.Module, form: Form) -> None:
        super().__init__(module, list(children(module)))
        self.form: Form = form

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        """Whether this class of patch is the one to try on `module`."""
        return not may_be_dense(module) and not dispatchers(module)

    @classmethod
    def of(cls, module: nn.Module) -> "FusedExperts | None":
        form = recognise_experts(module)
        return None if form is None else cls(module, form)

    @classmethod
    def fuse(cls, module: nn.Module, name: str, fusion: Fusion) -> None:
        """On top of their fused gate, which stays for the calls that the op does not take."""
        report = fusion.report
        try:
            if not (fusion.config.mlp and fusion.config.experts) or not cls.takes(module):
                return
            if (patch := cls.of(module)) is None:
                if patch_of(module, FusedGate) is not None:
                    raise Declined("they are not behind transformers' experts interface")
                return
            if (obstacle := patch.install(fusion, name).others_code(fusion)) or not patch.ensure_installed():
                uninstall(patch)
                raise Declined(obstacle or own_forward(module, fusion) or patch.unreached, "undo that")
            patch.check_choice()
            report.fused[name], _ = patch.part, report.skipped.pop(name, None)
            (fusion.failures or {}).pop(name, None)  # the op needs no fused gate
        except Declined as reason:
            what = f'{starred(name)} runs its own code, so "experts" has no effect'
            fusion.fail(Failure("experts", what, str(reason), reason.remedy), name)
            topic = name if patch_of(module, cls) else None  # they are asked again in each call
            note(report, explain(what, reason, reason.remedy), aloud=False, topic=topic)

    def is_in_effect(self) -> bool:
        return super().is_in_effect() and chosen_experts(self.module) is None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ready = self.unless_declined(self.prepare, args, kwargs)
        return self.stock(*args, **kwargs) if ready is None else ready()

    def unless_declined(self, prepare: Callable[..., Ready], *arguments: object) -> Ready | None:
        try:
            return prepare(*arguments) if self.applies() else None
        except Declined as reason:
            if torch.is_grad_enabled():
                self.fall_short("experts", 'runs its own code, so "experts" has no effect', str(reason), reason.remedy)
            return None

    def check_choice(self) -> None:
        if (name := chosen_experts(self.module)) is not None:
            raise Declined(f'you chose the implementation "{name}", which stays', "drop experts_implementation")

    def prepare(self, args: Args, kwargs: Kwargs, wrappers: Sequence[LoraLayer] = ()) -> Ready:
        """Raises `Declined` unless the op takes the call. `wrappers` are PEFT's, from the outermost."""
        module, given = self.module, [*args, *(kwargs[name] for name in _ARGUMENTS[len(args) :] if name in kwargs)]
        self.check_choice()
        if is_parametrized(module) or GATE in vars(module):
            raise Declined("their weights are parametrized, or their gate has been replaced")
        weights: list[Any] = [
            own_tensor(module, name) if index < 2 or getattr(module, "has_bias", False) else None
            for index, name in enumerate(weight_names(module))
        ]
        if not len(given) == len(args) + len(kwargs) == 3 or not all(type(it) in ORDINARY for it in given):
            raise Declined("they have other inputs than usual")
        x, chosen, scores = given
        adapters = [(it, adapter) for it in wrappers for adapter in adapters_of(it)]
        for _, adapter in adapters:
            adapter.check_bypass()
        adapted = tuple(weight_names(module).index(it.parameter_name) for it, _ in adapters)
        form = replace(self.form, dtype=compute_dtype(x, weights[0]), adapted=adapted)
        factors = (it for wrapper, adapter in adapters for it in _factors(wrapper, adapter, form, *self.share()))
        return self.checked(form, chosen, x, scores, *weights, factors=factors)

    def adapted(self, args: Args, kwargs: Kwargs, wrappers: Sequence[LoraLayer]) -> Ready:
        """For a call of the outermost of PEFT's wrappers."""
        self.ensure_installed()
        check_bypass(self.module)
        return self.prepare(args, kwargs, wrappers)

    def share(self) -> tuple[int, int]:
        """Which of how many equal parts of the experts the module has."""
        return 0, 1

    def checked(self, form: Form, chosen: Tensor, *tensors: Any, factors: Iterable[Tensor] = ()) -> Ready:
        """The `factors` are made only if the op takes the other tensors."""
        plain = all(it is None or type(it) in (*ORDINARY, Packed) for it in tensors)
        if not plain or tensors[2].dtype not in KERNEL_DTYPES or not keeps_order():
            raise Declined("they have tensors of a class or type that the op does not take")
        try:
            check(form, chosen, *tensors[:6])
        except (TypeError, ValueError) as error:
            raise Declined(str(error).split(";")[0]) from None
        return partial(self.compute, form, chosen, *tensors, *factors)

    def compute(self, form: Form, chosen: Tensor, *tensors: Any) -> Tensor:
        """The op, at the layer's level."""
        policy = current_policy() or CheckpointPolicy("keep", 0)
        if not (keeps := policy.level in ("keep", "lean")):
            policy.reach("mlp")
        with policy.no_attention():
            policy.before_save()
            out, finish = begin(replace(form, keeps=keeps), chosen, *tensors)
            policy.after_save()
            self.complete(policy, out, finish)
        return out

    def complete(self, policy: CheckpointPolicy, out: Tensor, finish: Callable[[], None]) -> None:
        if not policy.restore(out):
            finish()
            policy.record(out)

    def cost_of(self, width: int, inner: int, choices: int, precision: Precision) -> Part:
        """Beside the input, which the router keeps too."""
        size, parts = precision.compute, self.form.gate.parts
        # In backward: the gradient's rows, and the gradients of the product and of its two factors.
        working = choices * (width + (1 + parts) * inner) * size + (0 if precision.kernels else 8 * width)
        kept = choices * (parts * inner * size + 18 + precision.stream)
        return Part(kept, 0, working, multiplied=choices * parts * inner * width, tiles="experts")


def _factors(wrapper: Any, adapter: Adapter, form: Form, part: int, parts: int) -> tuple[Tensor, Tensor]:
    """(experts, inputs, rank) and (experts, rank, outputs), with a rank that grouped GEMMs take."""
    (a, b), experts = adapter.matrices(needs_input_grad=False), wrapper.num_experts
    a, b = a.view(experts, -1, a.shape[1]), (b * adapter.scale).view(len(b), -1, experts).permute(2, 1, 0)
    spare = -a.shape[1] % 8 * a.is_cuda
    own = (it if parts == 1 else it.chunk(parts)[part] for it in (a, b))
    a, b = (F.pad(it.to(form.dtype), (0, 0, 0, spare)).contiguous() for it in own)
    return (a.mT, b) if acts_on_columns(wrapper) != form.transposed else (b.mT, a)


class AdaptedExperts(Patch):
    """The outermost of PEFT's wrappers round experts, which would add a whole stack of deltas to their weights."""

    wraps_anything = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrappers, inner = list[Any](), self.module
        while kind_name(inner) == LORA_ON_PARAMETER:
            wrappers.append(inner)
            inner = children(inner)["base_layer"]
        patch = patch_of(inner, FusedExperts)

        def prepare(patch: FusedExperts) -> Ready:
            for module in wrappers[1:]:
                check_bypass(module)
            if any(wrapper.parameter_name not in weight_names(inner)[:2] for wrapper in wrappers):
                raise Declined("an adapter is on another of their parameters than the two weights")
            return patch.adapted(args, kwargs, wrappers)

        ready = None if patch is None or self.removed else patch.unless_declined(prepare, patch)
        return self.stock(*args, **kwargs) if ready is None else ready()


def recognise_experts(module: nn.Module) -> Form | None:
    """None for a module of another kind. The type in the result means nothing."""
    if not behind_experts_interface(module):
        return None
    names = weight_names(module)[: 4 if getattr(module, "has_bias", False) else 2]
    if GATE in vars(module) or any(own_tensor(module, name) is None for name in names):
        raise Declined("they have weights or a gate of their own")
    children = [child for child in module.children() if next(child.parameters(), None) is None]
    return judge(
        Guard(module.modules(), GATE, calls=False),
        lambda: ("experts", settings_key(module, *children), *_gate_run(module, 1).trace.steps),
        partial(_probe, module, names),
    )


def _gate_run(module: nn.Module, size: float) -> Comparison:
    x = (sample((24, 48), 0) * size).detach().requires_grad_()
    is_gated, clone = getattr(module, "has_gate", True), cast(Any, clone_with(module, {}, True))
    trace = Trace((x,), clamps=is_gated, relu=not is_gated)
    return Comparison((x,), (call_traced(trace, clone, GATE, x) if is_gated else trace.run(clone.act_fn, x),), trace)


def _gate(module: nn.Module) -> Gate:
    """A clamp is vouched for by samples round each constant of the code, and far beyond the largest."""
    constants = sorted(it for it in _gate_run(module, 1).trace.constants | {1.0} if 0 < it < 1e15)
    runs = [_gate_run(module, size) for size in (*constants, 30 * constants[-1])]
    gated = product(ACTIVATIONS, (False, True), (None, *constants), constants, (0.0, 1.0))
    for options in cast(Any, gated if getattr(module, "has_gate", True) else [("relu_squared",)]):
        if all(run.equals(Gate(*options)) for run in runs):
            return Gate(*options)
    raise Declined("their gate is none that the op has")


def _probe(module: nn.Module, names: tuple[str, ...]) -> Form:
    """The module's default implementation runs, on three small experts."""
    form = Form(_gate(module), torch.float64, bool(getattr(module, "is_transposed", False)))
    wide = 24 * form.gate.parts
    shapes = [(3, *shape[:: -1 if form.transposed else 1]) for shape in ((wide, 16), (16, 24))] + [(3, wide), (3, 16)]
    weights = [sample(shape, seed) for seed, shape in enumerate(shapes[: len(names)])]
    x, scores, chosen = sample((40, 16), 5), sample((40, 2), 6), torch.arange(80).view(40, 2) % 7 % 3
    copy = clone_with(module, {**dict(zip(names, weights, strict=True)), "num_experts": 3}, True)
    with declining_errors("they fail on a sample input"):
        out = default_experts()(copy, x, chosen, scores)

    def ours(*tensors: Tensor) -> Tensor:
        return formula(form, chosen, *tensors, *[None] * (4 - len(names)))

    if not Comparison((x, scores, *weights), (out,), Trace(())).equals(ours):
        raise Declined("they do more than project, gate and project")
    return replace(form, dtype=torch.float32)
