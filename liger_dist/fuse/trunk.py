"""Decide for each call of a model whether its layers attend within documents, and whether its padding is dropped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import CALL, children, only_autocasts, only_moved, unwrapped
from liger_dist._internals.transformers import has_foreign_experts, supports_sdpa
from liger_dist.engines.live import weights_of
from liger_dist.fuse.dry_run import attends_causally, drops_padding, form_of, passes_masks_on
from liger_dist.fuse.layer import LayerPatch
from liger_dist.fuse.second_run import CACHE, ROUTER_LOGITS, RandomState, SecondRun, is_sharded
from liger_dist.head.call import thread
from liger_dist.patches.fused import check_no_hook, check_own_code
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, patch_of, patches
from liger_dist.patches.strict import Failure
from liger_dist.probe.attend import check_stock_attention
from liger_dist.probe.samples import remembered
from liger_dist.report import Declined, looked_at, note
from liger_dist.state.guard import Guard
from liger_dist.state.saved import KEEPS_STATE
from liger_dist.tokens import masks
from liger_dist.tokens.layout import Rules, TokenLayout
from liger_dist.tokens.uncomputed import Uncomputed

LOST = {"attention": "Attention takes a dense mask", "unpad": "Padding is not dropped"}


@dataclass
class Readers:
    """What is known of the code that gets a trunk's outputs."""

    read: set[str] = field(default_factory=set)  # the outputs that it has read at the padding
    watched: bool = False  # whether it has had router logits with their padding, up to a backward


class Trunk(Rules):
    """One call of a model whose own forward may make masks."""

    def __init__(self, patch: Patch, layers: Sequence[Patch], readers: Readers, arguments: dict[str, Any]) -> None:
        self._swap, self.fusion, self._readers, self._arguments = patch, patch.fusion, readers, arguments
        self._layers = [layer.module for layer in layers]
        self._config, self._call, self._batch = patch.fusion.config, thread.call, TokenLayout(self)
        self._paths: list[str] = []  # of the layers that get the masks
        self._guards: list[Guard] = []  # of the model's own code, and if padding is dropped, then of each layer
        self._trains, self._outer = torch.is_grad_enabled(), masks.thread.maker
        self._exact = self._config.strict and self._trains  # whether to wait for the device, so that no error is false
        self._routed = bool(self._asked_for("output_router_logits"))
        self._random: RandomState | None = None
        self.asked = False  # whether this model, or one inside it, has asked for a mask

    def run(self, forward: "partial[Any]") -> Any:
        masks.watch_masks()
        outer, masks.thread.maker, batch = self._outer, self, self._batch
        if self._call is not None and isinstance(mask := self._arguments.get("attention_mask"), Tensor):
            self._random = RandomState(mask.device)
        try:
            output = forward()
            if outer is not None:
                outer.asked |= self.asked
            elif not self.asked and may_have_padding(self._arguments.get("attention_mask"), self._exact):
                self.decline(True, Declined("the model does not make its masks with transformers' mask interface"))
            if batch.index is not None:
                self._pad_again(output, forward)
            elif self._is_on_trial():
                self._watch_readers(output)
            return output
        finally:
            masks.thread.maker = outer
            batch.close()

    def _asked_for(self, name: str) -> object:
        return (
            self._arguments.get(name)
            if self._arguments.get(name) is not None
            else getattr(self._swap.module.config, name, None)
        )

    def defer(self, mask: masks.Mask) -> Any:
        """What the model gets for a mask that it has asked for."""
        if masks.asking_module() is not self._swap.module:
            return mask.dense
        self.asked, mask.has_choice = True, supports_sdpa(self._swap.module)
        plain = mask.padding is None and not mask.cuts_rows and (mask.is_causal or not self._exact)
        if mask.backend == "eager" and mask.has_choice and plain:
            return mask.dense  # as the user has chosen
        if mask.padding is None and mask.is_causal and mask.backend != "eager":
            return mask.dense  # which is None
        try:
            if not self._config.attention:
                raise Declined('"attention" is off', "turn it on")
            mask.check()
            self._check_route()
            return self._batch.add(mask)
        except Declined as reason:
            if mask.dense is not None:  # else stock builds none either, as for a mask of all ones
                self.decline(may_have_padding(mask.padding, self._exact), reason)
            return mask.dense

    def meet(self, padded: bool) -> None:
        looked_at('"attention"')
        if padded:
            looked_at('"unpad"')

    def decline(self, padded: bool, reason: Declined) -> None:
        option, fusion = "unpad" if padded else "attention", self._swap.fusion
        if not getattr(self._config, option) or not self._trains or (padded and self._is_on_trial()):
            return
        fusion.fail(Failure(option, LOST[option], str(reason), reason.remedy), with_gradients=True)
        note(
            fusion.report,
            f'{LOST[option]}, so "{option}" has no effect: {reason}; {reason.remedy}.',
            topic=f'"{option}"',
        )

    def needed(self) -> Tensor | None:
        return None if self._call is None or not self._config.unpad else self._call.needed()

    def check(self, drop: bool, *call: Any) -> None:
        trunk, own = self._swap.module, self._guards[0]
        for name in ("output_attentions", "output_hidden_states")[: 1 + drop]:
            if (asked := self._asked_for(name)) is not None and asked is not False:
                raise Declined(f"the call has {name}, which shows every position", "leave that out")
        if not torch.backends.cuda.flash_sdp_enabled():
            raise Declined("you have chosen other kernels for SDPA than FlashAttention", "allow that one too")
        if drop:
            self._check_call()
        # With all tokens there, a layer that has changed since can go back to a dense mask by itself, and says so.
        key, guards = ("documents", *form_of(self._arguments)), list[Guard | None]()
        for path in self._paths[: None if drop or key not in own.verdicts or self._config.strict else 1]:
            layer = patch_of(unwrapped([*_along(trunk, path)][-1]), LayerPatch)
            guards.append(layer.check_documents(partial(weights_of, trunk), drop, not guards, *call))  # type: ignore[union-attr]
        if drop and self._batch.masks[0].documents is None:
            check_stock_attention(trunk.config)
            remembered(own, ("causal", *guards, *key), lambda: attends_causally(own, self._layers, self._arguments))
        own.verdicts[key], self._guards[1:] = (None, None), filter(None, guards)

    def _check_route(self) -> None:
        """Raises `Declined` unless nobody but our layers would see what stands in for a mask."""
        trunk, arguments = self._swap.module, self._arguments
        if obstacle := mode_obstacle():
            raise obstacle
        if not self._layers:
            raise Declined("no layers were found", "keep them in an nn.ModuleList")
        _check_forward(trunk)
        check_no_hook(self._layers[-1])  # first, or a hook on all modules would see the rehearsal
        self._guards = [guard := self._swap.guard()]
        self._paths = remembered(guard, form_of(arguments), lambda: passes_masks_on(guard, self._layers, arguments))
        for path in self._paths:
            *around, last = _along(trunk, path)
            layer = patch_of(last, LayerPatch)
            if layer is None or layer.removed or not layer.ensure_installed() or not only_moved(last):
                raise Declined("something has replaced a layer, or its forward", "undo that")
            for module in (*around, last):
                _check_uncompiled(module)
                check_no_hook(module)

    def _check_call(self) -> None:
        trunk, call = self._swap.module, self._call
        if not self._config.unpad:
            raise Declined('"unpad" is off')
        if call is None or call.head is None or call.needed() is None or call.guard is None or self._random is None:
            raise Declined("the call returns logits or hidden states, which show the padding", *self._way_to_a_loss())
        if has_foreign_experts(trunk.config):  # it may have a capacity, or talk to other ranks
            raise Declined("the experts run in a function that you chose", "drop experts_implementation")
        model, arguments, guard = call.patch.module, call.arguments(), call.guard
        self._check_readers(arguments)
        if not guard.holds():  # a rehearsal would start from another state than this call has
            raise Declined(f"of the model's own forward, {KEEPS_STATE}", "do that outside the forward")

        def dry_run() -> tuple[str, list[str]]:
            stacks = (w.shape[0] for own in weights_of(trunk).values() for w in own.values() if len(w.shape) == 3)
            experts = next(stacks, 0) if self._routed else 0
            return drops_padding(guard, trunk, self._layers, call.head, arguments, experts)

        place, after = remembered(guard, (id(trunk), self._routed, *form_of(arguments)), dry_run)
        around = [*_along(model, place)]
        if (around or [model])[-1] is not trunk or self._is_inside_itself():
            raise Declined("the model is called from inside another")
        _check_forward(model)
        for module in {*around, *(module for path in after for module in _along(model, path))}:
            _check_unobserved(module, self.fusion)

    def _way_to_a_loss(self) -> tuple[str, ...]:
        """The remedy for a call that builds logits, if the model has a language-model head."""
        if not self._config.loss:
            return ('set "loss": true',)
        has_head = any(patch is not None and patch.part == "loss" for patch in (it() for it in self.fusion.patches))
        return ("train with labels and the fused loss, or use `liger_dist.logprobs`",) * has_head

    def _is_inside_itself(self) -> bool:
        outer = self._outer
        while isinstance(outer, Trunk) and outer._swap is not self._swap:
            outer = outer._outer
        return isinstance(outer, Trunk)

    def _check_readers(self, arguments: dict[str, Any]) -> None:
        if arguments.get("use_cache"):
            raise Declined("the call asks for a key-value cache, which shows the padding", "pass use_cache=False")
        if CACHE in self._readers.read and arguments.get("use_cache") is None:
            remedy = "pass use_cache=False in the calls whose cache it does not read"
            raise Declined("the script reads the key-value cache at the padding", remedy)
        if self._routed and (ROUTER_LOGITS in self._readers.read or self._is_on_trial()):
            remedy = "read only `logits[attention_mask.flatten().bool()]` of each layer"
            raise Declined("the script reads `router_logits` at the padding", remedy)

    def _is_on_trial(self) -> bool:
        """A sharded model cannot run again, so its first step keeps the padding, to learn who reads router logits."""
        first = self._routed and not self._readers.watched and self._trains and self._call is not None
        return first and bool(self._paths) and is_sharded(self._layers[-1]) and self._random is not None

    def _watch_readers(self, output: Any) -> None:
        def whole(tensor: Tensor, read: set[str] = self._readers.read) -> Tensor:
            read.add(ROUTER_LOGITS)
            return tensor

        if isinstance(output, dict) and (routed := output.get(ROUTER_LOGITS)):
            real, readers = self._arguments["attention_mask"].bool(), self._readers
            if (states := output["last_hidden_state"]).requires_grad:
                states.register_hook(lambda _: setattr(readers, "watched", True))
            readers.watched |= not states.requires_grad
            self._call.wrap_router_logits(
                routed, lambda given: [Uncomputed.of(it, real, partial(whole, it)) for it in given]
            )

    def _pad_again(self, output: Any, forward: "partial[Any]") -> None:
        """The model's own forward gets zeros at the padding: its rehearsal has shown that it reads none of them."""
        batch, self._call.dropped = self._batch, True
        output["last_hidden_state"] = batch.padded(output["last_hidden_state"])
        if not (routed := output.get(ROUTER_LOGITS)) and not batch.updates:
            return
        assert self._random is not None
        again = SecondRun(forward, batch, self._random, self._guards, self._readers.read)
        again.fill_on_first_use(batch.updates)
        if routed:
            output[ROUTER_LOGITS] = tuple(batch.padded(it.reshape(1, -1, it.shape[-1])).flatten(0, 1) for it in routed)
            self._call.wrap_router_logits(output[ROUTER_LOGITS], again.router_logits)


def _along(module: nn.Module, path: str) -> Iterator[nn.Module]:
    """Each module on the way as it is now, with the wrappers of engines."""
    for name in filter(None, path.split(".")):
        yield (module := children(module)[name])
        while unwrapped(module) is not module:
            yield (module := next(iter(children(module).values())))


def _check_uncompiled(module: nn.Module) -> None:
    if vars(module).get(CALL.uses) is not None:
        raise Declined(f"a {type(module).__name__} is compiled", "drop torch.compile")


def _check_unobserved(module: nn.Module, fusion: Fusion) -> None:
    """Raises `Declined` unless a call of it runs only what its weightless clone has run in the rehearsal."""
    _check_uncompiled(module)
    if not hasattr(type(module), "config_class"):
        return check_own_code([module], fusion)
    check_no_hook(module)
    if "forward" in vars(module) and not any(vars(module)["forward"] == patch.entry for patch in patches(module)):
        raise Declined(f"something has replaced the forward of {type(module).__name__}", "undo that")
    return _check_forward(module)


def _check_forward(model: nn.Module) -> None:
    """Beneath our patches it must run the forward of its class, which is the one that is rehearsed."""
    ours = [patch for patch in patches(model) if patch.slot == "forward"]
    found = ours[0].previous if ours else None
    if found is not None and not (getattr(found, "calls_stock", False) or only_autocasts(model, found)):
        raise Declined(f"something had replaced the forward of {type(model).__name__} before `apply`", "undo that")


def may_have_padding(mask: object, exact: bool) -> bool:
    """Only if it must be `exact` is it asked of a GPU, which is one more wait for that."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_meta:
        return False
    return (mask.is_cuda and not exact) or not mask.all()
