"""The forward of a model: it decides what must be decided before its layers and their hooks run."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import call
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.autograd import never_compiled
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.modes import has_no_values, is_batched, is_exporting
from liger_dist._internals.transformers import CHECKPOINT, named_kernels
from liger_dist._types import Args, Kwargs, ModelConfig
from liger_dist.engines.zero3 import make_unit, under_zero3
from liger_dist.fuse.callers import is_classifier
from liger_dist.fuse.document_rows import run_as_rows
from liger_dist.fuse.layer import RECOMPUTING, CheckpointPatch, LayerPatch, has_cache
from liger_dist.fuse.sequence import SplitCall
from liger_dist.fuse.trunk import LOST, Readers, Trunk, may_have_padding
from liger_dist.graphs.stack import Graphs
from liger_dist.ops._attention import LARGEST_FLASH_HEAD
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Patch, own_forward, patch_of
from liger_dist.patches.strict import Failure, is_enforced
from liger_dist.report import note, record_own_code, reviewing
from liger_dist.tokens import masks
from liger_dist.tokens.cache import continue_with, is_cache, with_refused_cache
from liger_dist.tokens.positions import cutting_at_starts, starts, watch_packed_rows
from liger_dist.tokens.recurrent import deferring_forward, recurs_without_mask


class ModelPatch(Patch):
    """Any of transformers' nested models may be the one that is called, so each has one."""

    of_model = True

    def __init__(self, model: nn.Module, layers: list[LayerPatch]) -> None:
        super().__init__(model)
        self.layers, self.readers, self.is_classifier = layers, Readers(), is_classifier(model)
        sizes = (vars(module).get("head_dim") for layer in layers for module in layer.module.modules())
        self.graphs, self.has_large_heads = Graphs(), any(type(it) is int and it > LARGEST_FLASH_HEAD for it in sizes)
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._takes_cache = "use_cache" in self._names or ("kwargs" in self._names and is_hf_model(model))
        self.recurs_without_mask = is_hf_model(model) and recurs_without_mask(model, [it.module for it in layers])
        if is_hf_model(model):
            watch_packed_rows()

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"readers": Readers(), "layers": list(filter(Patch.has_module, self.layers))}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.removed or is_exporting():
            return self.stock(*args, **kwargs)
        if torch.compiler.is_compiling():
            self._keep_padding(
                self.argument("attention_mask", args, kwargs), "the model is compiled", "drop torch.compile"
            )
            return self._without_cache(args, kwargs, False)(*args, **kwargs)
        with reviewing(self.fusion.report) if torch.is_grad_enabled() else nullcontext():
            return self._eager(args, kwargs)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None or torch.compiler.is_compiling() or not (copy := deferring_forward(self.module)):
            return super().stock(*args, **kwargs)
        return copy(self.module, *args, **kwargs)

    def _eager(self, args: Args, kwargs: Kwargs) -> Any:
        self.layers = [layer for layer in self.layers if layer.reference() is not None]  # some may have been taken out
        split, config = self._split() if dist.is_initialized() else None, self.fusion.config
        use_cache = kwargs.get("use_cache")
        forward = partial(self._without_cache(args, kwargs, split is not None), *args, **kwargs)
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        continue_with(
            next((it for it in arguments.values() if is_cache(type(it))), None), arguments.get("attention_mask")
        )
        covered = self._prepare()
        for layer in self.layers:
            layer.without_gradients = False
        if split is not None:
            self._keep_padding(arguments.get("attention_mask"), "the sequence is split among ranks", "pack the rows")
            output = split.run(forward, arguments.get("position_ids"))
        elif (config.attention or config.unpad) and is_hf_model(self.module):
            trunk = Trunk(self, self.layers, self.readers, self.graphs, arguments)
            output = run_as_rows(self, self.layers, arguments, trunk) or trunk.run(forward)
        else:
            output = forward()
        self._review(covered, [layer for layer in self.layers if layer.without_gradients])
        return output if kwargs.get("use_cache") is use_cache or self._trains() else with_refused_cache(output)

    def _keep_padding(self, mask: object, reason: str, remedy: str) -> None:
        """For a call that has no `Trunk`. Only `strict` is worth a wait for the device, and a break in a graph."""
        if mask is not None and torch.is_grad_enabled() and is_enforced(self.fusion.config, "unpad"):
            self._fail_if_padded(mask, reason, remedy)

    @never_compiled
    def _fail_if_padded(self, mask: object, reason: str, remedy: str) -> None:
        if may_have_padding(mask, exact=True):
            self.fusion.fail(Failure("unpad", LOST["unpad"], reason, remedy))

    def _without_cache(self, args: Args, kwargs: Kwargs, split: bool) -> Callable[..., Any]:
        """The forward to call. If the call must go without a key-value cache, this says so in `kwargs`."""
        if not (self.layers and self._drops_cache(args, kwargs, split)):
            return self.stock
        kwargs["use_cache"] = False
        # Then stock has none either.
        checkpointed = self.module.training and getattr(self.layers[0].module, "gradient_checkpointing", False)
        return partial(cutting_at_starts, self.stock) if self._config_wants_cache() and not checkpointed else self.stock

    def _trains(self) -> bool:
        return self.module.training and torch.is_grad_enabled()

    def _config_wants_cache(self) -> bool:
        config: ModelConfig = getattr(self.module, "config", None)
        return bool(
            getattr(config.get_text_config() if hasattr(config, "get_text_config") else config, "use_cache", True)
        )

    def argument(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        position = self._names.index(name) if name in self._names else len(args)
        return args[position] if position < len(args) else kwargs.get(name)

    def _split(self) -> SplitCall | None:
        return SplitCall.of(self) if self.layers and is_hf_model(self.module) else None

    def _drops_cache(self, args: Args, kwargs: Kwargs, split: bool) -> bool:
        """Whether a call that has not asked for a key-value cache must go without."""
        by_position = "use_cache" in self._names[: len(args)]
        if (
            not self._takes_cache
            or by_position
            or kwargs.get("use_cache") is not None
            or has_cache(*args, *kwargs.values())
        ):
            return False
        trains = self._trains()
        if split and trains:  # it would hold a part of the sequence only
            return True
        # A recompute would write to it twice, so, as with transformers' checkpointing, there is none.
        level, compiling = self.fusion.config.activations, torch.compiler.is_compiling()
        recomputes = trains and (level in RECOMPUTING or (compiling and level == "mlp"))
        tensors = (it for it in (*args, *kwargs.values()) if isinstance(it, Tensor))
        if recomputes and not compiling and (mode_obstacle() or any(map(has_no_values, tensors))):
            recomputes = False  # no level applies, and with no cache transformers would read the positions
        positions = self.argument("position_ids", args, kwargs)
        if not isinstance(positions, Tensor) or self.argument("attention_mask", args, kwargs) is not None:
            return recomputes
        # A compiled call cannot look, and in eval mode it may begin a generation.
        return (
            self._config_wants_cache() and (self.module.training if compiling else self._is_packed(positions))
        ) or recomputes

    @never_compiled
    def _is_packed(self, positions: Tensor) -> bool:
        """With a cache, transformers lets the documents of a packed row attend to each other."""
        readable = positions.ndim == 2 and positions.numel() and not (has_no_values(positions) or is_batched(positions))
        packed = bool(readable and starts(positions)[:, 1:].any())
        if packed:
            what = "A packed row gets no key-value cache, though the config asks for one"
            sentence = f"{what}: with a cache its documents always mix; pass use_cache=True to let them."
            note(self.fusion.report, sentence, topic="")
        return packed

    @never_compiled
    def _prepare(self) -> list[Patch]:
        """Returns the patches whose place somebody else's function has taken."""
        fusion, is_distributed = self.fusion, dist.is_initialized()
        fusion.named_kernels = fusion.named_kernels.union(named_kernels(self.module))
        for layer in self.layers:
            state = vars(module := cast(nn.Module, layer.reference()))
            if is_distributed and not layer.is_unit and known_to_zero3(module) and under_zero3(module):
                make_unit(module)
                layer.is_unit = True
            if CHECKPOINT.uses in state and CHECKPOINT and layer.recomputable and not patch_of(module, CheckpointPatch):
                CheckpointPatch(module).install(fusion, layer.name)
        if self.layers and self.layers[0].fit is not None:
            self.layers[0].fit.enter(self.module)
        if isinstance(outer := masks.thread.maker, Trunk) and outer.fusion is fusion:  # which has looked at them all
            return []
        covered = [patch for patch in fusion.displaced() if not patch.ensure_installed()]
        for patch in filter(None, map(call, fusion.patches)) if fusion.report.skipped.keys() - {""} else ():
            was_aside = patch.name in fusion.report.skipped and patch not in covered
            if (
                was_aside
                and isinstance(patch, FusedModule)
                and not patch.removed
                and patch.has_module()
                and not patch.others_code(fusion)
            ):
                patch.set_aside(None)
        return covered

    @never_compiled
    def _review(self, covered: list[Patch], without_gradients: list[LayerPatch]) -> None:
        """A wrapper calls what it has covered, and a replacement does not."""
        for patch in covered if torch.is_grad_enabled() else ():
            if not patch.reached and (patch.part or isinstance(patch, LayerPatch)):
                patch.set_aside(
                    (isinstance(patch, FusedModule) and own_forward(patch.module, self.fusion)) or patch.unreached
                )
                if isinstance(patch, LayerPatch):
                    record_own_code(self.fusion.report, patch.name)
        if torch.is_grad_enabled():
            for layer in without_gradients if self.fusion.config.activations != "keep" else ():
                what = f'keeps nothing, so "{self.fusion.config.activations}" changes nothing'
                layer.note(
                    what, "it runs without gradients, as under a reentrant checkpoint", "take that away to use it"
                )


def is_hf_model(module: nn.Module) -> bool:
    return hasattr(type(module), "config_class")
