"""Decide for each call of a model whether its layers attend within documents, and whether its padding is dropped."""

import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import foreign_hook, may_change_modules
from liger_dist._internals.transformers import has_foreign_experts, supports_sdpa
from liger_dist._types import Kwargs
from liger_dist.engines.live import weights_of
from liger_dist.fuse.callers import Anyone, Caller, Classifier, predicting
from liger_dist.fuse.dry_run import Dropping, drops_padding
from liger_dist.fuse.layer import LayerPatch, Layers
from liger_dist.fuse.observers import along, check_forward, check_unobserved
from liger_dist.fuse.prefixes import Embedding, check_no_dropout
from liger_dist.fuse.route import Route, takes_cache
from liger_dist.fuse.sample_batch import form_of, media_in
from liger_dist.fuse.second_run import CACHE, ROUTER_LOGITS, Modules, SecondRun, is_sharded
from liger_dist.graphs.call import GraphedCall
from liger_dist.graphs.stack import Graphs
from liger_dist.head.call import thread
from liger_dist.layers.attention.documents import FLASH_BOUNDS
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.call import CallForm, LayerCall
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Patch, own_forward
from liger_dist.patches.strict import Failure
from liger_dist.report import Declined, explain, looked_at, note
from liger_dist.state.guard import Guard, outcome_of
from liger_dist.state.saved import KEEPS_STATE, RandomState
from liger_dist.tokens import masks
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.layout import TokenLayout
from liger_dist.tokens.prefixes import TokenKeys
from liger_dist.tokens.uncomputed import KEEP_PADDING, Uncomputed

LOST = {"attention": "Attention takes a dense mask", "unpad": "Padding is not dropped"}
DOCUMENTS_MIX = "The documents of a packed row are not kept apart in the recurrent layers"
SHARED = "Rows or documents that begin alike run that beginning once."
NOT_SHARED = "Rows or documents begin alike, and each runs that beginning by itself"
_PUT_BACK = "The padding is put back for one part of a layer"
_CHANGED = "The padding has been dropped, and a layer that has changed in the meantime needs it"


@dataclass
class Readers:
    """What is known of the code that gets a trunk's outputs."""

    read: set[str] = field(default_factory=set)  # the outputs that it has read at the padding
    watched: bool = False  # whether it has had router logits with their padding, up to a backward


class Trunk(Layers):
    """One call of a model whose own forward may make masks."""

    def __init__(
        self, patch: Patch, layers: Sequence[Patch], readers: Readers, graphs: Graphs, arguments: Kwargs
    ) -> None:
        self._patch, self.fusion, self._readers, self._arguments = patch, patch.fusion, readers, arguments
        self._layers = cast("list[nn.Module]", [layer.reference() for layer in layers])
        self._config, self._layout = patch.fusion.config, TokenLayout(self)
        self._route: Route | None = None  # once it has been checked
        self._trains, self._outer = torch.is_grad_enabled(), masks.thread.maker
        self._exact = self._config.strict and self._trains  # whether to wait for the device, so that no error is false
        self._routed = bool(self._asked_for("output_router_logits"))
        self._random: RandomState | None = None
        self._masks: list[masks.Mask] = []  # all that it has asked for, deferred or not
        self._call: Any = thread.call or (self._outer._call if isinstance(self._outer, Trunk) else self._classifier())
        may_replay = self._trains and self._config.graphs and self._config.attention and layers
        # The layers belong to the call that has made their masks, which in Gemma's image-text models is the outer one.
        self._is_guest = (
            isinstance(self._outer, Trunk) and bool(self._outer._masks) and self._outer.fusion is self.fusion
        )
        self.graphed: GraphedCall | None = None
        if may_replay:
            passed_on = partial(Trunk._passed_on, weakref.proxy(self))
            self.graphed = self._outer.graphed if self._is_guest else GraphedCall(graphs, passed_on)
        if self.graphed is not None:
            self.graphed.last = layers[-1]
            if self._routed:
                self.graphed.obstacle = Declined("transformers collects its router logits with a hook")
        self.asked = False  # whether this model, or one inside it, has asked for a mask

    @property
    def _outermost(self) -> "Trunk":
        return self._outer._outermost if isinstance(self._outer, Trunk) else self

    def _classifier(self) -> Classifier | None:
        mask = self._arguments.get("attention_mask")
        may_drop = self._config.unpad is True and isinstance(mask, Tensor) and mask.ndim == 2
        return Classifier(self._patch, self._arguments) if may_drop and cast(Any, self._patch).is_classifier else None

    def _anyone(self, mask: Tensor) -> Anyone:
        outermost = self._outermost
        counted = None if thread.call is None else thread.call.needed()
        counted = predicting(outermost._patch.module, outermost._arguments) if counted is None else counted
        return Anyone(self._patch, self._arguments, counted, mask.shape)

    def run(self, forward: "partial[Any]") -> Any:
        masks.watch_masks()
        outer, masks.thread.maker, layout = self._outer, self, self._layout
        if isinstance(mask := self._arguments.get("attention_mask"), Tensor):
            of_text = getattr(self._outermost._arguments.get("attention_mask"), "shape", mask.shape) == mask.shape
            self._call = self._anyone(mask) if self._config.unpad == "always" and of_text else self._call
            self._random = None if self._call is None else RandomState(mask.device)
        elif self._call is not None and self._replays(1):
            given = (it for it in self._arguments.values() if isinstance(it, Tensor))
            self._random = next((RandomState(it.device) for it in given), None)
        try:
            output = forward()
            if self.graphed is not None and not self._is_guest:
                self.graphed.finish()
                self.fusion.replays |= self.graphed.graphs.pays(1)
            if outer is not None:
                outer.asked |= self.asked
            elif not self.asked and may_have_padding(self._arguments.get("attention_mask"), self._exact):
                self.decline(True, Declined("the model does not make its masks with transformers' mask interface"))
            if layout.index is not None:
                self._pad_again(output, forward)
            elif self._is_on_trial():
                self._watch_readers(output)
            return output
        finally:
            masks.thread.maker = outer
            layout.close()

    @property
    def as_called(self) -> Kwargs:
        """Its arguments, and those of its language model, which does not pass on what the trunk has no use for."""
        is_own = isinstance(self._outer, Trunk) and self._outer._patch.module.config is self._patch.module.config
        return self._outer._arguments | self._arguments if is_own else self._arguments

    @property
    def positions_without_attention(self) -> Tensor | None:
        """A model with nothing but recurrent layers has no use for them, and they still say where documents start."""
        positions = self.as_called.get("position_ids")
        is_plain = isinstance(positions, Tensor) and positions.ndim == 2
        return positions if is_plain and not any(map(calls_attention, self._patch.module.modules())) else None

    def _asked_for(self, name: str) -> object:
        given = self._arguments.get(name)
        return getattr(self._patch.module.config, name, None) if given is None else given

    def defer(self, mask: masks.Mask) -> Any:
        """What the model gets for a mask that it has asked for."""
        layout = self._layout
        if masks.asking_module() is not self._patch.module:
            return mask.dense
        self.asked, mask.has_choice = True, self._has_choice()
        self._masks.append(mask)
        plain = mask.padding is None and not mask.cuts_rows and (mask.is_causal or not self._exact)
        is_chosen = mask.backend == "eager" and mask.has_choice and plain  # by the user
        is_none = mask.padding is None and mask.is_causal and mask.backend != "eager"  # as `dense`
        embedding = None if is_chosen or (is_none and mask.shape[0] == 1) else self._embedding
        shares = is_none and embedding is not None and embedding.rows_share
        if is_chosen or (is_none and not (shares or self._may_join(mask.shape) or self.avoids_sdpa(mask))):
            layout.obstacle = Declined("its masks differ in their padding")
            if self.graphed is not None:
                self.graphed.has_plain_masks = True
            return mask.dense
        try:
            if not self._config.attention:
                raise Declined('"attention" is off', "turn it on")
            mask.check()
            self._checked_route()
            return layout.add(mask)
        except Declined as reason:
            layout.obstacle = reason.within()
            if shares:
                self.shared(reason)
            if mask.dense is not None:  # else stock builds none either, as for a mask of all ones
                self.decline(may_have_padding(mask.padding, self._exact), reason)
            elif mask.backend == masks.RECURRENT and mask.padding is None and not is_none:
                self.lets_documents_mix(reason)
            return mask.dense

    def _has_choice(self) -> bool:
        """Of attention. transformers loads the models inside one that has no SDPA without it too."""
        return supports_sdpa(self._patch.module) and (not isinstance(self._outer, Trunk) or self._outer._has_choice())

    def avoids_sdpa(self, mask: masks.Mask) -> bool:
        if not cast(Any, self._patch).has_large_heads or torch.device(mask.device).type != "cuda":
            return False
        return torch.is_autocast_enabled("cuda") or mask.dtype in (torch.bfloat16, torch.float16)

    def _replays(self, tokens: int) -> bool:
        return self.graphed is not None and self.graphed.obstacle is None and self.graphed.graphs.pays(tokens)

    def _may_join(self, shape: tuple[int, int]) -> bool:
        """Plain rows of a steady size are replayed as they are."""
        if self.graphed is None or not self._replays(shape[0] * shape[1]):
            return False
        self.graphed.begin(shape)
        return self.graphed.graphs.varies or not self.graphed.graphs.is_plain

    def fills(self, tokens: int, size: Hashable, plain: Sequence[bool]) -> bool:
        if self.graphed is None:
            return False
        self.graphed.begin(size)
        graphs = self.graphed.graphs
        graphs.is_plain = all(plain) and not takes_cache(self._first_form())
        self.graphed.has_plain_masks |= any(plain)
        # Within documents our dropout would replace SDPA's, so an eager call must have shown that there is none.
        if any(plain) and True not in graphs.draws_otherwise:
            return False
        return self._replays(tokens) and (graphs.varies or not graphs.is_plain)

    def filled(self, outcome: Declined | None) -> None:
        graphed = cast(GraphedCall, self.graphed)
        graphed.obstacle, graphed.has_plain_masks = outcome, graphed.has_plain_masks and outcome is not None
        graphed.make_room(self._layout.masks if outcome is None else ())

    @cached_property
    def _embedding(self) -> Embedding | None:
        """It is first read at the first mask, so that its keys reach the host within the layout's wait."""
        config, shape, trunk = self._config, self._masks[0].shape, cast(object, self)
        generates = self._arguments.get("use_cache") and not self._trains
        is_on = config.share_prefixes and config.unpad and config.attention and not generates
        if not is_on or not all(shape) or mode_obstacle():
            return None
        while isinstance(trunk, Trunk) and trunk.fusion is self.fusion:
            if (found := Embedding.of(trunk._patch, trunk._arguments, self._arguments, shape)) is not None:
                return found
            trunk = trunk._outer
        return None

    def keys(self) -> TokenKeys | None:
        return None if self._embedding is None else self._embedding.keys

    def check_sharing(self, layout: TokenLayout) -> None:
        embedding, is_flash = cast(Embedding, self._embedding), layout.masks[0].backend == "flash"
        if self._routed:
            raise Declined("the call has router logits, for a balancing loss", "pass output_router_logits=False")
        if is_flash and not layout.has_padding and any(self._arguments.get(it) is not None for it in FLASH_BOUNDS):
            raise Declined("FlashAttention is given documents of its own", "pass position_ids alone")
        route = cast(Route, self._route)
        guard = route.guard if embedding.patch is self._patch else embedding.patch.guard()
        for module in guard.modules():
            # The hook with which checkpointing asks for the embeddings' gradient reads nothing.
            if not foreign_hook(module) or may_change_modules(module) or own_forward(module, self.fusion):
                check_unobserved(module, self.fusion)
        embedding.check(guard, self._patch.module, self._layers)
        # A call with no mask has put this off. Nothing before the layers has drawn a random number.
        self._random = self._random or RandomState(layout.masks[0].device)
        call = self._call
        if not layout.has_padding and self._shows_every_position():  # each of which keeps its value
            self._call = Anyone(self._patch, self._arguments, None, layout.shape)
        try:
            self.check(layout)
            for layer, form in route.forms.items():
                check_no_dropout(layer, route.guards[layer], form, self._patch.module)
        except Declined:
            self._call = call
            raise

    def shared(self, outcome: Declined | None) -> None:
        if self._trains:
            looked_at("share_prefixes")
            sentence = SHARED if outcome is None else explain(NOT_SHARED, outcome, outcome.remedy)
            note(self.fusion.report, sentence, topic='"share_prefixes"')

    def lets_documents_mix(self, reason: Declined) -> None:
        self._report("attention", DOCUMENTS_MIX, reason)

    def decline(self, padded: bool, reason: Declined) -> None:
        if padded and self.graphed is not None:
            self.graphed.obstacle = self.graphed.obstacle or Declined("its padding is not dropped")
        if not (padded and (self._is_on_trial() or (self._call is not None and self._call.is_on_trial))):
            option = "unpad" if padded else "attention"
            self._report(option, LOST[option], reason)

    def _report(self, option: str, what: str, reason: Declined) -> None:
        if getattr(self._config, option) and self._trains:
            self.fusion.fail(Failure(option, what, str(reason), reason.remedy), with_gradients=True)
            what += "" if what in (_PUT_BACK, DOCUMENTS_MIX) else f', so "{option}" has no effect'
            note(self.fusion.report, explain(what, reason, reason.remedy), topic=f'"{option}"')

    def needed(self) -> Tensor | None:
        return None if self._call is None or not self._config.unpad else self._call.needed()

    def keeps_padding(self) -> bool:
        return self._call is not None and self._call.keeps_padding is not None and not self._call.is_on_trial

    def enter(self, call: LayerCall, hidden: Tensor) -> None:
        self._first_form = partial(call.form, hidden)
        self._layout.resolve()
        del self._first_form

    def check(self, layout: TokenLayout) -> None:
        route, hides_states = cast(Route, self._route), layout.joins and self._config.unpad != "always"
        for name in ("output_attentions", "output_hidden_states")[: 1 + hides_states]:
            if (asked := self._asked_for(name)) is not None and asked is not False:
                raise Declined(f"the call has {name}, which shows every position", "leave that out")
        if not torch.backends.cuda.flash_sdp_enabled():
            raise Declined("you have chosen other kernels for SDPA than FlashAttention", "allow that one too")
        shares_in_flash = layout.shares_prefixes and layout.masks[0].backend == "flash"
        if shares_in_flash or any(mask.documents is not None for mask in layout.skipped):
            told = self._arguments.get("is_causal")
            if not (route.is_causal() if told is None else told):
                raise Declined("attention is given no mask, and its `is_causal` is off")
        if layout.joins:
            layout.pads_between_layers = self._check_call().pads_between_layers
            if layout.index is None:
                raise Declined("the labels have another shape than the batch")
            needs = route.check_joined(layout, self._first_form())
            for reason, takes_mask, _ in {need.takes_mask: need for need in reversed(needs)}.values():
                self._report(*("attention", LOST["attention"]) if takes_mask else ("unpad", _PUT_BACK), reason)

    def check_recurrent(self, layout: TokenLayout) -> None:
        cast(Route, self._route).check_recurrent(self._first_form())

    def check_form(self, layer: LayerPatch, guard: Guard, form: CallForm) -> None:
        assert self._route is not None
        if form != self._route.forms[layer] or guard is not self._route.guards[layer]:
            found = outcome_of(layer.rows_needed, guard, form, layer.module)
            allowed = self._layout.with_rows[layer.name]
            if isinstance(found, Declined) or (any(found) and (*map(bool, found),) != allowed and not all(allowed)):
                reason = found if isinstance(found, Declined) else next(filter(None, found)).reason
                raise RuntimeError(explain(_CHANGED, reason, KEEP_PADDING))

    def _checked_route(self) -> Route:
        if obstacle := mode_obstacle():
            raise obstacle
        if self._route is None:
            self._route = route = Route(self._patch, self._layers, self._arguments, self._masks)
            self.guards, self.forms = route.guards if route.guards_last else {}, route.forms
        return self._route

    def _passed_on(self) -> Collection[Patch]:
        """The layers whose results go to the next layer, with no code on the way that could see them."""
        shows_more = media_in(self._arguments) or self._asked_for("output_hidden_states")
        if shows_more or self._layout.pads_between_layers or self._config.activations == "fit":
            return ()
        return () if isinstance(route := outcome_of(self._checked_route), Declined) else route.passed_on()

    def _check_call(self) -> Dropping:
        trunk, call = self._patch.module, self._call
        if not self._config.unpad:
            raise Declined('"unpad" is off')
        if call is not None and call.keeps_padding:
            raise call.keeps_padding.within()
        if self._shows_every_position() or self._random is None:
            raise Declined("the call returns logits or hidden states, which show the padding", *self._way_to_a_loss())
        if has_foreign_experts(trunk.config):  # it may have a capacity, or talk to other ranks
            raise Declined("the experts run in a function that you chose", "drop experts_implementation")
        model, arguments, guard = call.patch.module, call.arguments(), call.guard
        self._check_readers(arguments)
        if not guard.holds():  # a dry run would start from another state than this call has
            if guard.foreign:
                raise Declined(f"of the model's own forward, {KEEPS_STATE}", "do that outside the forward")
            guard = call.patch.guard()  # transformers keeps what it will need to generate after an image

        def dry_run() -> Dropping:
            weights = (w for own in weights_of(trunk).values() for w in own.values())
            stacks = (w.shape[0] * w.shares for w in weights if len(w.shape) == 3)
            return drops_padding(guard, trunk, self._layers, call, next(stacks, 0) if self._routed else 0, must_pad)

        must_pad = bool(self._asked_for("output_hidden_states"))
        key = id(trunk), type(call).__name__, self._routed, must_pad, *form_of(arguments)
        place, after, _ = dropping = guard.remember(key, dry_run)
        around = [*along(model, place)]
        if (around or [model])[-1] is not trunk or self._is_inside_itself():
            raise Declined("the model is called from inside another")
        check_forward(model)
        for module in {*around, *(module for path in after for module in along(model, path))}:
            check_unobserved(module, self.fusion)
        return dropping

    def _shows_every_position(self) -> bool:
        """Whether that must be assumed of the call round the trunk."""
        if (call := self._call) is None or call.guard is None:
            return True
        return not isinstance(call, Caller) and (call.head is None or call.needed() is None)

    def _way_to_a_loss(self) -> tuple[str, ...]:
        """The remedy for a call that shows the padding."""
        if not self._config.loss:
            return ('set "loss": true',)
        has_head = any(patch is not None and patch.part == "loss" for patch in (it() for it in self.fusion.patches))
        if has_head:
            return ("train with labels and the fused loss, or use `liger_dist.logprobs`",)
        return ('set "unpad": "always", if zeros there will do',)

    def _is_inside_itself(self) -> bool:
        outer = self._outer
        while isinstance(outer, Trunk) and outer._patch is not self._patch:
            outer = outer._outer
        return isinstance(outer, Trunk)

    def _check_readers(self, arguments: Kwargs) -> None:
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
        return first and self._route is not None and is_sharded(self._layers[-1]) and self._random is not None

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
        """The model's own forward gets zeros at the padding: its dry run has shown that it reads none of them."""
        layout, self._call.dropped = self._layout, self._layout.has_padding

        def with_zeros(states: Tensor) -> Tensor:
            return layout.padded(layout.unpadded(states) if layout.pads_between_layers else states)

        output["last_hidden_state"] = with_zeros(output["last_hidden_state"])
        if self._asked_for("output_hidden_states") and output.get("hidden_states"):
            output["hidden_states"] = tuple(it if it is None else with_zeros(it) for it in output["hidden_states"])
        assert self._random is not None and self._route is not None
        modules, read = Modules([self._route.guard, *self._route.guards.values()]), self._readers.read
        self._call.second_run = partial(SecondRun, layout=layout, random=self._random, modules=modules, read=read)
        if not (routed := output.get(ROUTER_LOGITS)) and not layout.updates and not layout.without_cache:
            return
        again = self._call.second_run(forward)
        again.fill_on_first_use(layout.updates)
        for key_values in [it for it in output.values() if layout.without_cache and is_cache(type(it))]:
            again.compute_on_first_use(key_values)
        if routed:
            output[ROUTER_LOGITS] = tuple(layout.padded(it.reshape(1, -1, it.shape[-1])).flatten(0, 1) for it in routed)
            self._call.wrap_router_logits(output[ROUTER_LOGITS], again.router_logits)


def may_have_padding(mask: object, exact: bool) -> bool:
    """Only if it must be `exact` is it asked of a GPU, which is one more wait for that."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_meta:
        return False
    return (mask.is_cuda and not exact) or not mask.all()
