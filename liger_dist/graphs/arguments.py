"""A layer's arguments and results as flat lists of tensors, and the templates that hold all the rest."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist.layers.call import Values
from liger_dist.layers.trial import Untouchable
from liger_dist.report import Declined
from liger_dist.tokens.cache import DeferredCache, Update, is_cache
from liger_dist.tokens.masks import Mask
from liger_dist.tokens.static import StaticMask

Template = Hashable
StaticOf = Callable[[Mask], tuple[StaticMask, Tensor]]
_CONSTANTS = frozenset((type(None), bool, int, float, str))


class _Tensor(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


class _Shared(NamedTuple):
    """A mapping in which layers leave keys and values for later ones."""

    kind: type
    items: Template


class _Cache(NamedTuple):
    kind: type


def flattened(
    values: Sequence[object], tensors: list[Tensor], static_of: StaticOf | None = None
) -> tuple[Template, ...]:
    """Their templates. Their tensors are added to the list."""
    templates: list[Template] = []
    for value in values:
        if (kind := type(value)) in _CONSTANTS or value is Untouchable:
            templates.append(value)
        elif type(value) is Tensor and value.numel() and (not tensors or value.device == tensors[0].device):
            tensors.append(value)
            templates.append(_Tensor(value.shape, value.dtype, value.requires_grad))
        elif type(value) is tuple:
            templates.append(flattened(value, tensors))
        elif type(value) is Mask and static_of is not None:
            static, buffer = static_of(value)
            tensors.append(buffer.to(tensors[0].device))
            templates.append(static)
        elif kind is DeferredCache:
            templates.append(_Cache(value.__class__))
        elif is_cache(kind):
            raise Declined("it is given a key-value cache", "pass use_cache=False")
        elif isinstance(value, Mapping):
            templates.append(_Shared(kind, flattened((*value.items(),), tensors)))
        else:
            raise Declined(f"it takes or gives a {kind.__name__} that a graph cannot hold")
    return (*templates,)


def without_sizes(template: Template) -> Template:
    if type(template) is _Tensor:
        return template[1:]
    if type(template) is StaticMask:  # a window that no document fills is none
        return template[:6], template.window is not None and template.window < template.longest
    return (*map(without_sizes, template),) if type(template) in (tuple, _Shared) else template  # type: ignore[call-overload]


def built(templates: Any, tensors: Iterator[Tensor], updates: list[Update] | None = None) -> Values:
    """The reverse. What a cache is given goes to `updates`."""
    values: list[object] = []
    for template in templates:
        if (kind := type(template)) is _Tensor:
            values.append(next(tensors))
        elif kind is tuple:
            values.append(built(template, tensors))
        elif kind is StaticMask:
            values.append(template.on(next(tensors)))
        elif kind is _Shared:
            values.append(template.kind(built(template.items, tensors)))
        elif kind is _Cache and updates is not None:
            values.append(DeferredCache(object.__new__(template.kind), updates))
        else:
            values.append(Untouchable() if template is Untouchable else template)
    return (*values,)


class Results(NamedTuple):
    """The templates of all that a call of a layer gives. The tensors for the cache come last."""

    returned: tuple[Template, ...]
    shared: tuple[Template, ...]  # a position among the arguments, a key, and what the layer has left there
    updates: tuple[Template, ...]
    for_cache: int  # how many tensors those have

    def deliver(self, tensors: Sequence[Tensor], values: Values) -> Any:
        """Do to the real arguments what the layer has done to their stand-ins, and give what it has returned."""
        given = iter(tensors)
        (returned,) = built(self.returned, given)
        for position, key, value in built(self.shared, given):
            values[position][key] = value
        for k, v, args, kwargs in built(self.updates, given):
            next(it for it in values if type(it) is DeferredCache).update(k, v, *args, **kwargs)
        return returned


def run_flat(
    run: Callable[[Values], object], templates: Template, inputs: Sequence[Tensor]
) -> tuple[Results, list[Tensor]]:
    """`run` on the arguments that these tensors make."""
    updates, tensors = list[Update](), list[Tensor]()
    values = built(templates, iter(inputs), updates)
    before = {at: dict(values[at]) for at, it in enumerate(templates) if type(it) is _Shared}  # type: ignore[arg-type, var-annotated]
    returned = flattened((run(values),), tensors)
    if any(old.keys() - values[at].keys() for at, old in before.items()):
        raise Declined("it takes an entry out of a mapping that it is given")
    left = [(at, key, it) for at, old in before.items() for key, it in values[at].items() if it is not old.get(key)]
    shared, count = flattened(left, tensors), len(tensors)
    of_updates = flattened([(*it[1:4], _plain(it.kwargs)) for it in updates], tensors)
    return Results(returned, shared, of_updates, len(tensors) - count), tensors


def _plain(keywords: dict[str, object]) -> dict[str, object]:
    """Attention passes on all its keywords to the cache. Those that nobody may touch are left out."""
    return {key: _plain(it) if type(it) is dict else it for key, it in keywords.items() if type(it) is not Untouchable}
