"""Run a trunk again with its padding, for somebody who reads an output there after the first run has dropped it."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from liger_dist._internals.autograd import version
from liger_dist.head.call import is_sharded as is_sharded
from liger_dist.head.call import thread
from liger_dist.state.guard import Guard
from liger_dist.state.saved import RandomState
from liger_dist.tokens import masks
from liger_dist.tokens.cache import Update, fill_on_first_use, is_cache, tensors_in
from liger_dist.tokens.layout import TokenLayout
from liger_dist.tokens.uncomputed import KEEP_PADDING, Uncomputed

ROUTER_LOGITS, CACHE = "router_logits", "past_key_values"


@cache
def _optimizer_steps() -> list[int]:
    """A count, in a list. DeepSpeed changes the weights through `.data`, which their versions do not show."""
    count = [0]
    register_optimizer_step_post_hook(lambda *_: count.__setitem__(0, count[0] + 1))
    return count


class Modules:
    """The modules of a trunk's first run, by the `guards` of the trunk and its layers.

    One call may prepare a second run for its cache and another for its logits. They share one walk over the weights.
    """

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.guards = guards

    @cached_property
    def are_sharded(self) -> bool:
        return is_sharded(self.guards[-1].modules()[0])

    @cached_property
    def first_versions(self) -> list[int]:
        return [] if self.are_sharded else self.versions()

    def versions(self) -> list[int]:
        return [*_optimizer_steps(), *_versions_of(chain(*map(Guard.weights, self.guards)))]


class SecondRun:
    """It is made at the end of the first run. `read` gets the name of each output that somebody turns out to read."""

    def __init__(
        self, forward: "partial[Any]", layout: TokenLayout, random: RandomState, modules: Modules, read: set[str]
    ) -> None:
        self._layout, self._random, self._modules, self._read = layout, random, modules, read
        args, kwargs = map(_own, forward.args), {key: _own(it) for key, it in forward.keywords.items()}
        self._forward = partial(forward.func, *args, **kwargs)
        self._autocast = (
            (kind := cast(Tensor, layout.index).device.type),
            torch.get_autocast_dtype(kind),
            torch.is_autocast_enabled(kind),
        )
        self._grad_mode, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._versions, self._outputs = (modules.first_versions, self._input_versions()), dict[bool, Any]()

    @cached_property
    def kept(self) -> Tensor:
        return self._layout.kept()

    def router_logits(self, padded: Sequence[Tensor]) -> list[Tensor]:
        def whole(index: int) -> Tensor:
            return self.output(ROUTER_LOGITS)[index]

        return [Uncomputed.of(it, self.kept, partial(whole, index)) for index, it in enumerate(padded)]

    def fill_on_first_use(self, updates: Sequence[Update]) -> None:
        for key_values in {id(update.cache): update.cache for update in updates}.values():
            fill_on_first_use(key_values, partial(self._fill, [it[1:] for it in updates if it.cache is key_values]))

    def compute_on_first_use(self, key_values: Any) -> None:
        """For a cache that the layers have gone without."""

        def fill(key_values: Any) -> None:
            vars(key_values).update(vars(next(it for it in self._whole(CACHE).values() if is_cache(type(it)))))

        fill_on_first_use(key_values, fill)

    def _fill(self, updates: Sequence[tuple[Any, ...]], key_values: Any) -> None:
        def whole(index: int) -> Tensor:
            return [*tensors_in(self.output(CACHE))][index][2]

        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad_mode):
            for k, v, args, kwargs in updates:
                if (len(k), k.shape[2]) != self._layout.shape:  # or else that attention has had its rows back
                    k, v = (self._layout.padded(x.transpose(1, 2)).transpose(1, 2) for x in (k, v))
                key_values.update(k, v, *args, **kwargs)
        for index, (layer, name, tensor) in enumerate(tensors_in(key_values) if self._layout.has_padding else ()):
            setattr(layer, name, Uncomputed.of(tensor, self.kept, partial(whole, index)))

    def output(self, name: str, with_gradients: bool = True) -> Any:
        return self._whole(name, with_gradients)[name]

    def _whole(self, name: str, with_gradients: bool = True) -> Any:
        """All the outputs, for a reader of that one. A reader who needs no gradient spares the run its graph."""
        self._read.add(name)
        grad_mode = self._grad_mode and (with_gradients or True in self._outputs)
        if grad_mode not in self._outputs:
            if reason := self._obstacle():
                remedy = "pass use_cache=True" if name == CACHE else KEEP_PADDING
                raise RuntimeError(
                    f"`{name}` is read at the padding, which the call has dropped, and {reason}; {remedy}. "
                    "Later calls keep their padding."
                )
            self._outputs[grad_mode] = self._as_in_first_run(grad_mode)
        return self._outputs[grad_mode]

    def _obstacle(self) -> str | None:
        if self._modules.are_sharded:
            return "a sharded model cannot run again unless all ranks do"
        if not all(map(Guard.holds, self._modules.guards)):
            return "the model's mode, adapters or settings have changed since"
        is_same = (self._modules.versions(), self._input_versions()) == self._versions
        return None if is_same else "the weights or the inputs have changed since"

    def _as_in_first_run(self, grad_mode: bool) -> Any:
        outer, thread.call, masks.thread.maker = (thread.call, masks.thread.maker), None, None
        try:
            with torch.inference_mode(self._inference), torch.set_grad_enabled(grad_mode):  # noqa: SIM117
                with torch.autocast(*self._autocast), self._random.applied():
                    return self._forward()
        finally:
            thread.call, masks.thread.maker = outer

    def _input_versions(self) -> list[int]:
        given = *self._forward.args, *self._forward.keywords.values()
        return _versions_of(it for it in given if isinstance(it, Tensor))


def _versions_of(tensors: Iterable[Tensor]) -> list[int]:
    try:
        return [*map(version, tensors)]
    except RuntimeError:  # a tensor that was made in inference mode has none
        return []


def _own(value: object) -> object:
    """A loop may write its next batch into the same tensors. Those of integers are small."""
    return value.clone() if isinstance(value, Tensor) and not value.is_floating_point() else value
