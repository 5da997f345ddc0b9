"""Decide for each call of a model whether its layers attend within documents, and whether its padding is dropped."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import CALL, children, foreign_hook, only_autocasts, only_moved, unwrapped
from liger_dist._internals.transformers import has_foreign_experts, supports_sdpa
from liger_dist.batches import masks
from liger_dist.batches.batch import Batch, Rules
from liger_dist.config import is_given
from liger_dist.engines.live import weights_of
from liger_dist.head.call import thread
from liger_dist.head.rehearsal import attends_causally, drops_padding, passes_masks_on
from liger_dist.modules.guard import transformed
from liger_dist.modules.swap import Swap, swap_of, swaps
from liger_dist.patch.layer import LayerAtLevel
from liger_dist.recognition.attend import check_stock_attention
from liger_dist.recognition.trace import Declined
from liger_dist.report import note

_LOST = {"attention": "Attention takes a dense mask", "unpad": "Padding is not dropped"}
_CHANGED = "the model has changed since its first call", "call `apply` again"


class Trunk(Rules):
    """One call of a model whose own forward may make masks. `verdicts` are what its rehearsals have shown."""

    def __init__(self, swap: Swap, layers: Sequence[Swap], verdicts: dict[Any, Any], arguments: dict[str, Any]) -> None:
        self._swap, self.fusion, self._verdicts, self._arguments = swap, swap.fusion, verdicts, arguments
        self._layers = [layer.module for layer in layers]
        self._config, self._call, self._batch = swap.fusion.config, thread.call, Batch(self)
        self._paths: list[str] = []  # of the layers that get the masks
        self._trains = torch.is_grad_enabled()
        self.asked = False  # whether this model, or one inside it, has asked for a mask

    def run(self, forward: Callable[[], Any]) -> Any:
        masks.watch_masks()
        outer, masks.thread.maker, batch = masks.thread.maker, self, self._batch
        try:
            output = forward()
            if outer is not None:
                outer.asked |= self.asked
            elif not self.asked and _may_have_padding(self._arguments.get("attention_mask")):
                self.decline(True, Declined("the model does not make its masks with transformers' mask interface"))
            return output if batch.index is None else self._padded_again(output)
        finally:
            masks.thread.maker = outer
            batch.close()

    def put_off(self, mask: masks.Mask) -> Any:
        """What the model gets for a mask that it has asked for."""
        self.asked, mask.has_choice = True, supports_sdpa(self._swap.module)
        if mask.backend == "eager" and mask.has_choice and mask.padding is None and not mask.cuts_rows:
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
                self.decline(_may_have_padding(mask.padding), reason)
            return mask.dense

    def decline(self, padded: bool, reason: Declined) -> None:
        option, fusion = "unpad" if padded else "attention", self._swap.fusion
        if not getattr(self._config, option) or not self._trains:
            return
        if self._config.strict and is_given(self._config, option):
            raise RuntimeError(f'"{option}" cannot be honoured: {reason}; set "{option}": false or "strict": false')
        note(fusion.report, f'{_LOST[option]}, so "{option}" has no effect: {reason}; {reason.remedy}.')

    def needed(self) -> Tensor | None:
        return None if self._call is None or not self._config.unpad else self._call.needed()

    def check(self, drop: bool, *call: Any) -> None:
        trunk = self._swap.module
        for name in ("output_attentions", "output_hidden_states")[: 1 + drop]:
            if (
                asked := self._arguments.get(name, getattr(trunk.config, name, None))
            ) is not None and asked is not False:
                raise Declined(f"the call has {name}, which shows every position", "leave that out")
        if not torch.backends.cuda.flash_sdp_enabled():
            raise Declined("you have chosen other kernels for SDPA than FlashAttention", "allow that one too")
        if drop:
            self._check_call()
        # With all tokens there, a layer that has changed since can go back to a dense mask by itself, and says so.
        key, states = ("documents", *_form(self._arguments)), []
        for path in self._paths[: None if drop or key not in self._verdicts or self._config.strict else 1]:
            layer = swap_of(unwrapped([*_along(trunk, path)][-1]), LayerAtLevel)
            states.append(layer.check_documents(partial(weights_of, trunk), drop, *call))  # type: ignore[union-attr]
        if drop and self._batch.masks[0].documents is None:
            check_stock_attention(trunk.config)
            causal = "causal", hash(tuple(map(tuple, states))), *key
            self._remembered(causal, lambda: attends_causally(trunk, self._layers, self._arguments))
        self._verdicts[key] = None

    def _check_route(self) -> None:
        """Raises `Declined` unless nobody but our layers would see what stands in for a mask."""
        trunk, arguments = self._swap.module, self._arguments
        if obstacle := transformed():
            raise obstacle
        if not self._layers:
            raise Declined("no layers were found", "keep them in an nn.ModuleList")
        _check_forward(trunk)
        _check_unobserved(self._layers[-1])  # first, or a hook on all modules would see the rehearsal
        self._paths = self._remembered(_form(arguments), lambda: passes_masks_on(trunk, self._layers, arguments))
        for path in self._paths:
            *around, last = _along(trunk, path)
            size = sum(len(children(it)) for it in around if isinstance(it, nn.ModuleList))
            if self._verdicts.setdefault(("size", path), size) != size:  # a new layer would not know the stand-in
                raise Declined(*_CHANGED)
            layer = swap_of(last, LayerAtLevel)
            if layer is None or layer.removed or not layer.stand() or not only_moved(last):
                raise Declined("something has replaced a layer, or its forward", "undo that")
            for module in (*around, last):
                _check_unobserved(module)

    def _check_call(self) -> None:
        trunk, call = self._swap.module, self._call
        if not self._config.unpad:
            raise Declined('"unpad" is off')
        if call is None or call.head is None or call.needed() is None:
            remedy = "train with labels and the fused loss, or use `liger_dist.logprobs`"
            raise Declined("the call returns logits or hidden states, which show the padding", remedy)
        if has_foreign_experts(trunk.config):  # it may have a capacity, or talk to other ranks
            raise Declined("the experts run in a function that you chose", "drop experts_implementation")
        model, arguments = call.swap.module, call.arguments()
        if arguments.get("use_cache"):
            raise Declined("the call asks for a key-value cache, which shows the padding", "pass use_cache=False")
        routed = self._arguments.get("output_router_logits", getattr(trunk.config, "output_router_logits", False))

        def rehearse() -> tuple[str, list[str]]:
            stacks = (w.shape[0] for own in weights_of(trunk).values() for w in own.values() if len(w.shape) == 3)
            return drops_padding(model, trunk, self._layers, call.head, arguments, next(stacks, 0) if routed else 0)

        place, after = self._remembered((type(model), bool(routed), *_form(arguments)), rehearse)
        around = [*_along(model, place)]
        if (around or [model])[-1] is not trunk:
            raise Declined("the model is called from inside another")
        _check_forward(model)
        for module in (*around, *(module for path in after for module in _along(trunk, path))):
            _check_unobserved(module)

    def _remembered(self, key: tuple[Any, ...], rehearse: Callable[[], Any]) -> Any:
        if key not in self._verdicts:
            try:
                self._verdicts[key] = rehearse(), None
            except Declined as reason:
                self._verdicts[key] = None, (str(reason), reason.remedy)
        result, refusal = self._verdicts[key]
        if refusal is not None:
            raise Declined(*refusal)
        return result

    def _padded_again(self, output: Any) -> Any:
        batch, self._call.dropped = self._batch, True
        output["last_hidden_state"] = batch.padded(output["last_hidden_state"])
        if routed := output.get("router_logits"):  # the balancing loss masks them with the padded mask
            output["router_logits"] = tuple(
                batch.padded(it.reshape(1, -1, it.shape[-1])).flatten(0, 1) for it in routed
            )
        batch.fill_caches_on_use()
        return output


def _along(module: nn.Module, path: str) -> Iterator[nn.Module]:
    """Each module on the way as it is now, with the wrappers of engines."""
    for name in filter(None, path.split(".")):
        if name not in children(module):
            raise Declined(*_CHANGED)
        yield (module := children(module)[name])
        while unwrapped(module) is not module:
            yield (module := next(iter(children(module).values())))


def _check_unobserved(module: nn.Module) -> None:
    if hook := foreign_hook(module, captures=False):
        raise Declined(f"a {type(module).__name__} has a hook ({hook})", "remove it while you train")
    if vars(module).get(CALL.uses) is not None:
        raise Declined(f"a {type(module).__name__} is compiled", "drop torch.compile")
    if "forward" in vars(module) and hasattr(type(module), "config_class"):
        if not any(vars(module)["forward"] == swap.entry for swap in swaps(module)):
            raise Declined(f"something has replaced the forward of {type(module).__name__}", "undo that")
        _check_forward(module)


def _check_forward(model: nn.Module) -> None:
    """Beneath our swaps it must run the forward of its class, which is the one that is rehearsed."""
    ours = [swap for swap in swaps(model) if swap.slot == "forward"]
    found = ours[0].previous if ours else None
    if found is not None and not (getattr(found, "calls_stock", False) or only_autocasts(model, found)):
        raise Declined(f"something had replaced the forward of {type(model).__name__} before `apply`", "undo that")


def _form(arguments: dict[str, Any]) -> tuple[Any, ...]:
    """All of a call that a rehearsal depends on."""
    kinds = (
        it.ndim if isinstance(it, Tensor) else it if type(it) in (bool, str) else (type(it), type(it) is int and it > 0)
        for it in arguments.values()
    )
    return tuple(zip(arguments, kinds, strict=True))


def _may_have_padding(mask: Any) -> bool:
    """It is not asked of a GPU, which would be one more wait for it."""
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.is_meta and (mask.is_cuda or not mask.all())
